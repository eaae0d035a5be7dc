"""Supports noisy layers that users define."""
