"""Small environments with composite actions, with a need for memory, or with a level to change."""

import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ORDER_SPACE = spaces.Dict(
    amount=spaces.Box(np.float32([2, -8]), np.float32([3, -4])),
    route=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 4], start=[0, -1])]),
)
ITEM_SPACE = spaces.MultiDiscrete([9] * 5)


class Strict(gym.Env):
    """Raises for an action outside its space or its mask. The masks are random, and a final one allows nothing."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space=ORDER_SPACE, is_masked=True):
        self.action_space, self.is_masked = action_space, is_masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.sample_observation()

    def step(self, action):
        assert self.action_space.contains(action)
        entries = [action["route"][0] - 1, *(action["route"][1] - (0, -1))] if isinstance(action, dict) else action
        assert not self.is_masked or all(flags[entry] for flags, entry in zip(self.flags, entries, strict=True))
        self.time += 1
        observation, info = self.sample_observation()
        return observation, float(entries[0]), self.time == 7, False, info

    def sample_observation(self):
        is_nested = isinstance(self.action_space, spaces.Dict)
        counts = (3, 2, 4) if is_nested else self.action_space.nvec
        self.flags = [(self.np_random.permutation(count) <= count // 3) & (self.time < 7) for count in counts]
        mask = {"route": (self.flags[0], tuple(self.flags[1:]))} if is_nested else tuple(self.flags)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {"action_mask": mask} if self.is_masked else {}


class Recall(gym.Env):
    """Shows a cue of -1 or 1, and rewards the matching action `delay` steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        is_over = self.time > self.delay
        return np.float32([0, self.time == self.delay]), float(is_over and action == self.cue), is_over, False, {}


class Levels(gym.Env):
    """Each step pays `level`. Its episodes last 7 steps, so changes fall inside them."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, level=0):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.np_random.random()]), self.level, self.time == 7, False, {}

    def raise_level(self, by):
        self.level += by
        return self.level

    def kill_process_once(self, marker):
        if not Path(marker).exists():
            Path(marker).touch()
            signal.raise_signal(signal.SIGKILL)
