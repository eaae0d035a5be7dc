"""The running mean and standard deviation of one observation part, excluding outliers."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.framework.components.outliers import FloatArray, OutlierFilter

_OUTLIER_MARGIN = 10.0  # wide, so that the ordinary growth of a feature's range is not filtered
_CHUNKS_PER_BLOCK = 16
_MIN_BLOCK_STEPS, _MAX_BLOCK_STEPS = 64, 2048
_BLOCK_ELEMENTS = 2**18  # within the limits above, so that a block of images stays small
_WIDE_FEATURE_COUNT = 64


class ObservationMoments:
    """Steps are summed in blocks of a fixed size, so fragment boundaries have no effect.

    The incomplete block is filtered again for each result, so even an outlier in the first step is excluded.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of the statistics, and broadcasts against an observation's."""
        self._shape, self._feature_count = shape, math.prod(shape)
        # Rows: the shift (the first observation), then the sums of shifted values and of their squares. Shifting avoids
        # cancellation for a feature with a large mean and a small variance.
        self._sums = np.zeros((3, self._feature_count))
        self._filter = OutlierFilter.create_empty(self._feature_count)
        self._summed_steps = self._pending_steps = 0
        self._pending: list[NDArray[Any]] = []

    def add_observations(self, observations: NDArray[Any]) -> None:
        """`observations` is [time, env, ...]."""
        step_count, shape = observations.shape[0] * observations.shape[1], observations.shape[2:]
        self._pending.append(observations.reshape(step_count, *shape).copy())
        self._pending_steps += step_count
        block_steps = min(max(_BLOCK_ELEMENTS // (math.prod(shape) or 1), _MIN_BLOCK_STEPS), _MAX_BLOCK_STEPS)
        while self._pending_steps >= block_steps:
            pending = self._join_pending()
            self._sums, self._filter = self._sum_block(pending[:block_steps])
            self._summed_steps += block_steps
            self._pending_steps -= block_steps
            self._pending = [pending[block_steps:]] if self._pending_steps else []

    def compute_mean_and_std(self) -> tuple[FloatArray, FloatArray]:
        shift, total, squares = self._sum_block(self._join_pending())[0] if self._pending else self._sums
        step_count = self._summed_steps + self._pending_steps
        offset = total / step_count
        std = np.sqrt(np.maximum(squares / step_count - offset**2, 0))
        return (shift + offset).reshape(self._shape), std.reshape(self._shape)

    def state_dict(self) -> dict[str, Any]:
        return {
            "sums": self._sums,
            "summed_steps": self._summed_steps,
            "filter": self._filter,
            "pending": [self._join_pending()] if self._pending else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._summed_steps = np.array(state["sums"]), state["summed_steps"]
        self._filter = OutlierFilter(np.array(state["filter"][0]), state["filter"][1])
        self._pending = [np.array(observations) for observations in state["pending"]]
        self._pending_steps = sum(map(len, self._pending))

    def _join_pending(self) -> NDArray[Any]:
        if len(self._pending) > 1:
            self._pending = [np.concatenate(self._pending)]
        return self._pending[0]

    def _sum_block(self, observations: NDArray[Any]) -> tuple[FloatArray, OutlierFilter]:
        """Returns the sums and the filter with `observations` [steps, ...] included. It changes no state."""
        if not observations.size:
            return self._sums, self._filter
        values, outlier_filter = self._group_by_feature(observations), self._filter
        samples_per_step = values.shape[1] // len(observations)
        if observations.itemsize > 1:  # the range of a byte is too narrow for an outlier
            chunk_steps = min(self._summed_steps + len(observations), _MAX_BLOCK_STEPS) // _CHUNKS_PER_BLOCK
            chunk_size = max(1, chunk_steps) * samples_per_step
            outlier_filter, values = outlier_filter.filter_values(values, chunk_size, _OUTLIER_MARGIN)
        shift = self._sums[0] if self._summed_steps else values[:, 0].copy()
        values -= shift[:, None]
        total = self._sums[1] + values.sum(1) / samples_per_step
        squares = self._sums[2] + np.einsum("ij,ij->i", values, values) / samples_per_step
        return np.array([shift, total, squares]), outlier_filter

    def _group_by_feature(self, observations: NDArray[Any]) -> FloatArray:
        """Copies [steps, ...] to [features, samples], in time order. The pixels of a channel are its samples."""
        padded_shape = (1,) * (observations.ndim - len(self._shape)) + self._shape
        axes = sorted(range(observations.ndim), key=lambda axis: padded_shape[axis] == 1)
        values = observations.transpose(axes).reshape(self._feature_count, -1)
        # NumPy reduces fastest with the long axis contiguous.
        return values.astype(float, order="C" if self._feature_count < _WIDE_FEATURE_COUNT else "K")
