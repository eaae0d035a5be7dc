"""A table of action values, and the policy that reads it."""

import math

import torch
from torch import Tensor

from noisyrl.algos.tabular.settings import TabularSettings
from noisyrl.envs.observations import Leaf
from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError
from noisyrl.framework.components.policies import GreedyPolicy
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import Model, masked
from noisyrl.framework.registry import register

MAX_TABLE_ENTRIES = 10**8


@register("network", "table")
class Table(Model):
    """`q` has a row for each combination of the observation's values."""

    reads = TabularSettings
    q: Tensor

    def __init__(self, settings: TabularSettings, spaces: Spaces) -> None:
        super().__init__()
        leaves, frame_count = spaces.observations.leaves, spaces.observations.frame_stack
        self._ranges = {name: _get_value_ranges(leaf, settings.name) * frame_count for name, leaf in leaves.items()}
        self._ranks = {name: len(leaf.shape) + (frame_count > 1) for name, leaf in leaves.items()}
        entry_count = math.prod(count for ranges in self._ranges.values() for _, count in ranges) * spaces.actions.count
        if entry_count > MAX_TABLE_ENTRIES:
            raise UsageError(f"This environment's Q-table would have over {MAX_TABLE_ENTRIES:,} entries. Use dqn.")
        self.register_buffer("q", torch.full([entry_count], settings.first_value).view(-1, spaces.actions.count))

    def compute_row_index(self, observation: Observation) -> Tensor:
        row: Tensor | int = 0
        for name, ranges in self._ranges.items():
            values = observation[name].long().unsqueeze(-1).flatten(-1 - self._ranks[name])
            for value, (start, count) in zip(values.unbind(-1), ranges, strict=True):
                row = row * count + (value - start)
        return torch.as_tensor(row)

    def forward(self, observation: Observation) -> Tensor:
        return masked(self.q[self.compute_row_index(observation)], observation)


def _get_value_ranges(leaf: Leaf, algorithm: str) -> list[tuple[int, int]]:
    """The (start, count) of the values of each element of `leaf`."""
    if leaf.kind == "categories":
        return list(zip(leaf.starts, leaf.counts, strict=True))
    if leaf.dtype == "uint8":
        return [(0, int(leaf.max_value) + 1)] * math.prod(leaf.shape)
    raise UsageError(
        f"{algorithm} needs discrete observations. Use dqn, or, if their space has finite bounds, add "
        "'env.wrappers=[{name: gymnasium.wrappers:DiscretizeObservation, kwargs: {bins: 10}}]'."
    )


@register("policy", "greedy_random_ties")
class RandomTiesPolicy(GreedyPolicy):
    """Breaks ties at random: all initial Q-values are equal, so argmax would always select action 0."""

    def scores(self, observation: Observation) -> Tensor:
        q = super().scores(observation)
        return torch.where(q == q.amax(-1, keepdim=True), torch.rand_like(q), -1.0) if self.exploring else q
