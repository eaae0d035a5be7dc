"""Vectorised sampling of indices in proportion to their weights."""

import numpy as np
from numpy.typing import NDArray

_FAN_OUT = 32  # few levels, since each costs several NumPy calls
_MAX_TOP_LEVEL_SIZE = 4096


class SumTree:
    """A sum is always recomputed from its children, so rounding errors do not accumulate."""

    def __init__(self, size: int) -> None:
        self._levels = [np.zeros(-(-size // _FAN_OUT) * _FAN_OUT)]
        while len(self._levels[-1]) > _MAX_TOP_LEVEL_SIZE:
            self._levels.append(np.zeros(-(-len(self._levels[-1]) // _FAN_OUT**2) * _FAN_OUT))
        self.weights = self._levels[0]
        self._ones = np.ones(_FAN_OUT)  # a dot product sums short rows faster than `sum` does

    def set_weights(self, indices: NDArray[np.int64], weights: NDArray[np.floating] | float) -> None:
        self.weights[indices] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _FAN_OUT
            parents[indices] = children.reshape(-1, _FAN_OUT).take(indices, axis=0).dot(self._ones)

    def find_indices(self, quantiles: NDArray[np.float64]) -> NDArray[np.int64]:
        """Returns the index at each quantile (0 to 1) of the cumulative weight, never one of weight 0."""
        sums = self._levels[-1].cumsum()
        remainder = np.minimum(quantiles * sums[-1], np.nextafter(sums[-1], 0))
        indices = sums.searchsorted(remainder, side="right")
        remainder -= np.where(indices > 0, sums[indices - 1], 0)
        positions = np.arange(len(indices))
        for level in self._levels[-2::-1]:
            sums = level.reshape(-1, _FAN_OUT).take(indices, axis=0).cumsum(1)
            remainder = np.minimum(remainder, np.nextafter(sums[:, -1], 0))  # rounding depends on summation order
            child = (sums > remainder[:, None]).argmax(1)
            remainder -= np.where(child > 0, sums[positions, child - 1], 0)
            indices = indices * _FAN_OUT + child
        return indices
