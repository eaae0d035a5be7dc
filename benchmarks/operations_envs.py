"""Tasks with composite actions, and one that needs memory. A random policy scores 0, and the best one 1."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EPISODE_STEPS = 20


class MatchDemands(gym.Env[Any, Any]):
    """The reward is minus the total error between the observed demands and the orders, shifted and scaled."""

    def __init__(self, item_count: int = 4) -> None:
        self.observation_space, self.action_space = (
            spaces.Box(0, 7, (item_count,)),
            spaces.MultiDiscrete([8] * item_count),
        )
        self.random_error = item_count * 63 / 24  # the mean distance of two uniform values below n is (n^2 - 1) / 3n

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        return self.sample_demands(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time += 1
        reward = (1 - np.abs(action - self.demands).sum() / self.random_error) / EPISODE_STEPS
        return self.sample_demands(), reward, False, self.time == EPISODE_STEPS, {}

    def sample_demands(self) -> Any:
        self.demands = self.np_random.integers(8, size=self.observation_space.shape)
        return self.demands.astype(np.float32)


class ChooseSupplier(gym.Env[Any, Any]):
    """One of three suppliers has a discount. Each has its own pack size, so the best quantity depends on the choice."""

    observation_space = spaces.Box(0, 4, (4,))  # the demand, and a flag for each supplier's discount
    action_space = spaces.Dict(supplier=spaces.Discrete(3), quantity=spaces.Box(0, 4, (1,)))
    PACK_SIZES = (1, 2, 4)
    RANDOM_COST = 1.5  # to two digits, by sampling

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        return self.sample_offer(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time += 1
        error = abs(action["quantity"][0] - self.demand / self.PACK_SIZES[action["supplier"]])
        reward = (1 - (error + 0.3 * (action["supplier"] != self.discounted)) / self.RANDOM_COST) / EPISODE_STEPS
        return self.sample_offer(), reward, False, self.time == EPISODE_STEPS, {}

    def sample_offer(self) -> Any:
        self.demand, self.discounted = self.np_random.uniform(1, 4), self.np_random.integers(3)
        return np.float32([self.demand, *(np.arange(3) == self.discounted)])


class RecallCue(gym.Env[Any, Any]):
    """Shows one of two cues, and `delay` steps later pays 1 for the matching action and -1 for the other."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay: int = 20) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.integers(2)
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time += 1
        is_over = self.time > self.delay
        return (
            np.float32([0, self.time == self.delay]),
            is_over * (1.0 if action == self.cue else -1.0),
            is_over,
            False,
            {},
        )
