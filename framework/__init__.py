"""The machinery that every algorithm shares."""
