"""The checks that every algorithm should pass, built in or not."""
