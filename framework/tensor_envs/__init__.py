"""Creates and validates tensor environments, and steps them on the CPU behind the `EnvBatch` interface."""
