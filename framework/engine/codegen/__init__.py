"""Generates and compiles a CPU build. It imports Inductor, so loading a cached build must not import it."""
