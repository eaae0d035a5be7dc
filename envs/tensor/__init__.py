"""Environments written as pure torch functions of a batch. The only part of `noisyrl.envs` that imports torch."""
