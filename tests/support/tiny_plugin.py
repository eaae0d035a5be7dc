"""A plugin with hooks for fault injection."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch

import noisyrl
from noisyrl.algos.dqn import NoisyDQN
from noisyrl.framework.recorders.recorder import Recorder

# Callbacks under "step", "loss" and "event". A return value overrides the step result or scales the loss.
hooks = {}


class Walk(gym.Env):
    """Episodes last 3 to 12 steps. If `reward` is set, it is constant and episodes never terminate."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2, start=5)

    def __init__(self, reward=None):
        self._reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._remaining_steps = self.np_random.integers(3, 13)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self._remaining_steps -= 1
        if self._reward is not None:
            return self._observe(), self._reward, False, False, {}
        result = {"observation": self._observe(), "reward": self.np_random.random() + action - 5}
        result |= hooks.get("step", dict)() or {}
        return result["observation"], result["reward"], self._remaining_steps == 0, False, {}

    def _observe(self):
        return self.np_random.normal(size=2).astype(np.float32)


@noisyrl.register("algorithm", "hooked_dqn")
class HookedDQN(NoisyDQN):
    def loss(self, online, target, batch):
        factor = hooks.get("loss", lambda: None)() or 1.0
        return super().loss(online, target, batch)["loss"] * torch.tensor(factor)


@noisyrl.register("algorithm", "warmup_dqn")
class WarmupDQN(NoisyDQN):
    @dataclass
    class Settings(NoisyDQN.Settings):
        lr_warmup: int = 0


@noisyrl.register("recorder", "hooked")
class HookedRecorder(Recorder):
    is_required = True

    def record(self, event):
        hooks.get("event", lambda event: None)(event)
