"""The outlier filter of the running statistics: a magnitude counts only once it has recurred."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]

_RECURRENCE_COUNT = 3
_MIN_CHUNK_COUNT = 2 * _RECURRENCE_COUNT - 1  # with fewer, the lower bound can exceed the upper bound


class OutlierFilter(NamedTuple):
    """For each feature, the range of values that three separate chunks of its history have reached.

    A burst within one chunk, such as one corrupt step in all environments, is one occurrence. A quantile filter
    would always reject a sparse reward.
    """

    extremes: FloatArray  # [2, features, _RECURRENCE_COUNT], ascending: the top chunk maxima, and negated minima
    chunk_count: int

    @classmethod
    def create_empty(cls, feature_count: int) -> "OutlierFilter":
        # Finite, so that a checkpoint contains no infinity.
        return cls(np.full((2, feature_count, _RECURRENCE_COUNT), np.finfo(float).min), 0)

    def filter_values(self, values: FloatArray, chunk_size: int, margin: float) -> tuple["OutlierFilter", FloatArray]:
        """Returns the filter updated with `values` [features, samples], and `values` with outliers replaced.

        An outlier is over `margin` widths outside the range, and becomes the nearest bound. A width of 0 counts as 1.
        """
        starts = np.arange(0, values.shape[1], chunk_size)
        peaks = np.array([np.maximum.reduceat(values, starts, 1), -np.minimum.reduceat(values, starts, 1)])
        extremes = np.sort(np.concatenate([self.extremes, peaks], 2))[..., -_RECURRENCE_COUNT:]
        updated = OutlierFilter(extremes, self.chunk_count + len(starts))
        if updated.chunk_count < _MIN_CHUNK_COUNT:
            return updated, values
        bounds = extremes[..., :1]
        width = bounds[0] + bounds[1]
        limits = bounds + margin * (width + (width == 0))
        if (peaks > limits).any():
            values = np.where(values > limits[0], bounds[0], np.where(values < -limits[1], -bounds[1], values))
        return updated, values
