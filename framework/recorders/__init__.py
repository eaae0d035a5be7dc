"""Event listeners for the trainer."""
