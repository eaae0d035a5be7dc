"""Stored data: run directories, checkpoints and comparison manifests."""
