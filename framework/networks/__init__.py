"""Layers, encoders and heads, and the storage of their weights."""
