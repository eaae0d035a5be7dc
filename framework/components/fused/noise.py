"""Resamples the acting noise inside a graph."""

import torch
from torch import Tensor

from noisyrl.framework.components.acting_noise import ActingNoise
from noisyrl.framework.seeding import Seed, make_generator

_OFFSET_COUNT = 2**20


class NoiseTable:
    """A graph cannot draw noise for only the environments that need it, and drawing for all would dominate a step.

    So a sample is a window at a random offset into one table of Gaussian values (Salimans et al., 2017).
    """

    def __init__(self, noise: ActingNoise, seed: Seed) -> None:
        self._noise = noise
        device, size = noise.samples.device, noise.samples.shape[1]
        values = torch.randn(_OFFSET_COUNT + size, generator=make_generator(seed, device), device=device)
        self._windows = values.unfold(0, size, 1)
        self.step_count = torch.zeros((), dtype=torch.int64, device=device)

    @staticmethod
    def is_needed(noise: ActingNoise) -> bool:
        return noise.hold in ("step", "episode") or noise.max_hold_steps is not None

    def begin_step(self, is_first: Tensor) -> None:
        """The counterpart of `ActingNoise.begin_step`."""
        noise = self._noise
        is_due = is_first if noise.hold == "episode" else torch.full_like(is_first, noise.hold == "step")
        if noise.max_hold_steps:
            is_due = is_due | (self.step_count.add_(1) % noise.max_hold_steps == 0)
        offsets = torch.randint(_OFFSET_COUNT, is_first.shape, device=is_first.device)
        samples = noise.network_noise.transform_gaussian(self._windows[offsets])
        noise.samples.copy_(torch.where(is_due[:, None], samples, noise.samples))
