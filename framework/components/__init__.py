"""The pluggable components of the training loop."""
