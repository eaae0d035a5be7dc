"""Starts, validates, checkpoints and resumes one run."""
