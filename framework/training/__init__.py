"""The training loop, and the run that surrounds it."""
