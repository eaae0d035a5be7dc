"""Hyperparameter search with Optuna, and confirmation of the best trial."""
