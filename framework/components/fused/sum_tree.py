"""Samples indices in proportion to their weights, inside a graph."""

import torch
from torch import Tensor

_FAN_OUT = 32


class TensorSumTree:
    """Each level has its own random number, so no remainder carries a rounding error down the tree."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.levels: list[Tensor] = []  # each [nodes, _FAN_OUT], leaves first
        while not self.levels or size > 1:
            size = -(-size // _FAN_OUT)
            self.levels.append(torch.zeros(size, _FAN_OUT, device=device))
        self.weights = self.levels[0].view(-1)

    def set_weights(self, indices: Tensor, weights: Tensor) -> None:
        self.weights.index_put_((indices,), weights)
        for children, parents in zip(self.levels, self.levels[1:], strict=False):
            indices = indices // _FAN_OUT
            parents.view(-1).index_put_((indices,), children[indices].sum(1))

    def sample_indices(self, count: int) -> Tensor:
        """Never returns an index of weight 0: a quantile below 1 of a float32 total rounds to below that total."""
        indices = None
        for level in reversed(self.levels):
            sums = (level if indices is None else level[indices]).cumsum(1)
            threshold = torch.rand(count, 1, device=level.device) * sums[:, -1:]
            child = (sums[:, :-1] <= threshold).sum(1)
            indices = child if indices is None else (indices * _FAN_OUT + child)
        assert indices is not None
        return indices
