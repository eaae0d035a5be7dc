"""A plugin whose environment populates `info` and whose loss returns a custom scalar."""

import numpy as np
from tiny_plugin import Walk

import noisyrl
from noisyrl.algos.dqn import NoisyDQN


class Reporter(Walk):
    """Every `info` value is a function of the episode length, so tests can compute the expected values."""

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        *result, terminated, truncated, _ = super().step(action)
        self._steps += 1
        info = {"cost": np.float32(0.5), "stats": {"steps": self._steps}, "mood": "calm"}
        if terminated:
            info["even"] = np.bool_(self._steps % 2 == 0)
            info |= {"long": True} if self._steps > 7 else {}
        return *result, terminated, truncated, info


@noisyrl.register("algorithm", "peaking_dqn")
class PeakingDQN(NoisyDQN):
    def loss(self, online, target, batch):
        """`peak` is highest half way through the run."""
        return super().loss(online, target, batch) | {"peak": -(batch.progress - 0.5).abs()}
