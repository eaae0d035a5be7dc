"""Proximal policy optimisation."""

from noisyrl.algos.ppo.algorithm import PPO, PPOSettings

__all__ = ["PPO", "PPOSettings"]
