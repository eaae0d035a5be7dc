"""Where collection runs: in this process, or on Ray actors."""
