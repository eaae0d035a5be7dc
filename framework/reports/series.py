"""Curves as arrays, with downsampling and alignment. Depends only on NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

POINT_COUNT = 50
RETURN_METRICS = ("mean_return", "return")
SIGMA_PREFIX = "sigma/"
CHANGED_ACTIONS = "noise_changes_action"


@dataclass(frozen=True)
class Curve:
    """One line of a figure. `low` and `high` are NaN where it has no band."""

    task: str
    agent: str
    metric: str
    x: FloatArray
    value: FloatArray
    low: FloatArray
    high: FloatArray
    seeds: NDArray[Any]


class SeedSeries(NamedTuple):
    """One seed's values. `end` is the x at which the run ended, which may exceed `x[-1]`."""

    x: FloatArray
    value: FloatArray
    end: float


def list_noise_columns(columns: Sequence[str]) -> list[str]:
    sigma_columns = [name for name in columns if name.startswith(SIGMA_PREFIX)]
    return sigma_columns + [CHANGED_ACTIONS] * (CHANGED_ACTIONS in columns)


def downsample_curve(x: FloatArray, value: FloatArray, points: int = POINT_COUNT) -> tuple[FloatArray, FloatArray]:
    """Average the finite values per distinct x, or in `points` equal-width bins if there are more distinct x."""
    finite = np.isfinite(x) & np.isfinite(value)
    x, value = x[finite], value[finite]
    unique_x, bins = np.unique(x, return_inverse=True)
    if len(unique_x) <= points:
        return unique_x, np.bincount(bins, value) / np.bincount(bins)
    bins = np.minimum((x - unique_x[0]) * points // (unique_x[-1] - unique_x[0]), points - 1).astype(int)
    counts = np.bincount(bins)
    is_nonempty = counts > 0
    counts = counts[is_nonempty]
    return np.bincount(bins, x)[is_nonempty] / counts, np.bincount(bins, value)[is_nonempty] / counts


def make_run_curve(
    task: str,
    agent: str,
    metric: str,
    x: FloatArray,
    value: FloatArray,
    band: tuple[FloatArray, FloatArray] | None = None,
    points: int = POINT_COUNT,
) -> Curve:
    is_valid = np.isfinite(x) & np.isfinite(value)
    bin_x, means = downsample_curve(x, value, points)
    low, high = np.full((2, len(bin_x)), np.nan)
    if band is not None and all(np.isfinite(edge[is_valid]).all() for edge in band):
        low, high = (downsample_curve(x[is_valid], edge[is_valid], points)[1] for edge in band)
    return Curve(task, agent, metric, bin_x, means, low, high, np.ones(len(bin_x)))


def align_curves(seed_series: Sequence[SeedSeries], points: int = POINT_COUNT) -> tuple[FloatArray, FloatArray]:
    """Return a common x [point] and interpolated values [seed, point], which are NaN outside a run's range."""
    x = np.unique(np.concatenate([series.x for series in seed_series]))
    tolerance = 0.0
    if len(x) > points:
        x = np.linspace(x[0], x[-1], points)
        tolerance = (x[1] - x[0]) / 2  # half of the bin width
    values = np.array([np.interp(x, series.x, series.value) for series in seed_series])
    for row, series in zip(values, seed_series, strict=True):
        row[(x < series.x[0] - tolerance) | (x > series.end + tolerance)] = np.nan
    is_valid = ~np.isnan(values).all(axis=0)
    return x[is_valid], values[:, is_valid]
