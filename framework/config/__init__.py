"""Typed settings, and their resolution from files and overrides."""
