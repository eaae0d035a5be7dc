"""A custom environment: move a basket under a falling apple. Train with:

noisyrl train dqn env.id=custom_env.py:Orchard train.total_steps=10000
"""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

Observation = NDArray[np.float32]


class Orchard(gym.Env[Observation, int]):
    """The reward is 1 for a catch and -1 for a miss. `env.kwargs.size=9` makes the field larger."""

    def __init__(self, size: int = 7) -> None:
        self.size = size
        self.observation_space = gym.spaces.Box(0, size - 1, (3,))  # the basket's column, the apple's, and its height
        self.action_space = gym.spaces.Discrete(3)  # left, stay, right

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)  # seeds self.np_random, so that runs are reproducible
        self.basket, self.apple = self.np_random.integers(self.size, size=2).tolist()
        self.height = self.size - 1
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self.basket = min(max(self.basket + action - 1, 0), self.size - 1)
        self.height -= 1
        has_landed = self.height == 0
        reward = (1.0 if self.basket == self.apple else -1.0) if has_landed else 0.0
        return self._observe(), reward, has_landed, False, {}

    def _observe(self) -> Observation:
        return np.array([self.basket, self.apple, self.height], np.float32)
