"""Plans and trains grids of runs, and compares them."""
