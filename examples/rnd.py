"""Random network distillation (Burda et al., 2019). Add it to any run with: plugins=rnd.py explorer.name=rnd

A predictor is fitted to a fixed random network on the visited states. Its prediction error is the bonus.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import noisyrl
from noisyrl.envs.spaces import Spaces


@dataclass
class RNDSettings(noisyrl.ExplorerSettings):
    width: int = noisyrl.setting(64, "The hidden and output size of both networks.", at_least=1)
    scale_rate: float = noisyrl.setting(
        0.01, "The update rate of the mean error that scales the bonus.", above=0, at_most=1
    )


@noisyrl.register("explorer", "rnd")
class RND(noisyrl.Explorer):
    Settings = RNDSettings
    action_kinds = frozenset({"discrete", "continuous", "factorised", "mixed"})  # it reads no action

    def __init__(self, settings: RNDSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.target = build_network(spaces, settings.width).requires_grad_(False)
        self.predictor = build_network(spaces, settings.width)
        # Two moving averages from zero, whose ratio is the recent mean error.
        self.register_buffer("error_sum", torch.tensor(0.0))
        self.register_buffer("error_count", torch.tensor(0.0))

    def compute_error(self, steps: noisyrl.Batch) -> Tensor:
        return (self.predictor(steps.next_obs) - self.target(steps.next_obs)).square().mean(-1)

    def bonus(self, step: noisyrl.Batch, memory: dict[str, Tensor]) -> Tensor:
        """About 1 in a typical state, however small the error has become. It is 0 until the first update."""
        return self.compute_error(step) * self.error_count / (self.error_sum + 1e-12)

    def loss(self, steps: noisyrl.Batch) -> Tensor:
        error = self.compute_error(steps).mean()
        self.error_sum.lerp_(error.detach(), self.settings.scale_rate)
        self.error_count.lerp_(torch.ones_like(error), self.settings.scale_rate)
        return error


def build_network(spaces: Spaces, width: int) -> nn.Module:
    encoder = noisyrl.Encoder(spaces.observations, normalise=True)
    return nn.Sequential(encoder, nn.Linear(encoder.size, width), nn.ReLU(), nn.Linear(width, width))
