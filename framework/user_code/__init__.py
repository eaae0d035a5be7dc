"""Classifies, finds, imports and transfers the user's modules."""
