"""Nothing is imported here: noisyrl imports each module when a config selects its component."""
