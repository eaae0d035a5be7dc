"""Iteration strategies: how collection and learning alternate. One is selected when a run starts."""
