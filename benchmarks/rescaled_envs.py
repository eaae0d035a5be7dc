"""Pendulum with rescaled rewards or observations. An algorithm's defaults must not depend on these scales."""

import gymnasium as gym
import numpy as np


def make_pendulum() -> gym.Env:
    return gym.wrappers.DiscretizeAction(gym.make("Pendulum-v1"), bins=5)


def make_large_reward_pendulum() -> gym.Env:
    return _ScaledReward(make_pendulum())


def make_shifted_pendulum() -> gym.Env:
    scale, shift = np.array([1e-3, 1e4, 1.0]), np.array([0.0, 1e5, -300.0])
    space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    return gym.wrappers.TransformObservation(make_pendulum(), lambda observation: observation * scale + shift, space)


class _ScaledReward(gym.Wrapper):
    """Multiplies rewards by 10,000. Not a RewardWrapper, which noisyrl excludes from reported returns."""

    def step(self, action: int) -> tuple:
        observation, reward, *rest = super().step(action)
        return observation, 10_000 * float(reward), *rest
