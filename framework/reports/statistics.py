"""Estimators of Agarwal et al. (2021), with seeded 95% percentile bootstrap intervals.

`Strata` is one array of scores per task. Tasks have equal weight, regardless of their seed counts.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from noisyrl.framework.reports.series import FloatArray

Strata = Sequence[ArrayLike]

RESAMPLES = 10_000
_BATCH_SIZE = 500  # resamples held in memory at once


class Estimate(NamedTuple):
    """`low` and `high` are NaN if a task has only one seed; all fields are NaN if a task has none."""

    value: float
    low: float
    high: float


def compute_iqm(values: ArrayLike, axis: int = 0) -> FloatArray:
    """Return the interquartile mean along `axis`, ignoring NaN. `count // 4` values are trimmed from each end."""
    ordered = np.sort(np.moveaxis(np.asarray(values, float), axis, -1))
    count = np.sum(~np.isnan(ordered), axis=-1, keepdims=True)
    index = np.arange(ordered.shape[-1])
    kept = (index >= count // 4) & (index < count - count // 4)
    with np.errstate(invalid="ignore"):
        return ordered.sum(axis=-1, where=kept) / kept.sum(axis=-1)


def compute_iqm_interval(values: ArrayLike, axis: int = 0, resample_count: int = 2000) -> tuple[FloatArray, FloatArray]:
    """Return the IQM's interval over the seeds on `axis`, ignoring NaN. It is NaN with fewer than two seeds."""
    ordered = np.sort(np.moveaxis(np.asarray(values, float), axis, -1))
    counts = np.asarray(np.sum(~np.isnan(ordered), axis=-1))
    low, high = np.full(counts.shape, np.nan), np.full(counts.shape, np.nan)
    for count in np.unique(counts[counts > 1]):
        points = counts == count
        low[points], high[points] = _bootstrap_interval(
            [ordered[points][:, :count]], _compute_pooled_iqm, resample_count
        )
    return low, high


def estimate_iqm(strata: Strata, resample_count: int = RESAMPLES) -> Estimate:
    """The interquartile mean of all tasks' scores. Seeds are resampled within each task."""
    return _compute_estimate(strata, _compute_pooled_iqm, resample_count)


def estimate_probability_of_improvement(first: Strata, second: Strata, resample_count: int = RESAMPLES) -> Estimate:
    """The probability that a seed of `first` outscores one of `second` on a random task. A tie counts as half."""

    def compute_probability(*samples: FloatArray, axis: int = -1) -> FloatArray:
        tasks = zip(samples[: len(first)], samples[len(first) :], strict=True)
        signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in tasks]
        return (1 + np.mean(signs, axis=0)) / 2

    return _compute_estimate([*first, *second], compute_probability, resample_count)


def compute_censored_median(times: ArrayLike) -> float:
    """Treat NaN (threshold not reached) as infinity. The median is finite only if over half of `times` are."""
    values = np.asarray(times, float)
    return float(np.median(np.where(np.isnan(values), np.inf, values)))


def _compute_pooled_iqm(*strata: FloatArray, axis: int = -1) -> FloatArray:
    scores = np.concatenate(strata, axis=-1)
    sizes = np.array([stratum.shape[-1] for stratum in strata])
    if np.all(sizes == sizes[0]):
        return compute_iqm(scores, axis=-1)
    # Weighted trimmed mean: each score is an interval as wide as its weight, clipped to the quartile cuts.
    total, order = sizes.sum(), np.argsort(scores)
    widths = np.repeat(total / len(sizes) / sizes, sizes)[order]
    ends, cuts = widths.cumsum(axis=-1), (total // 4, total - total // 4)
    inside = np.clip(ends, *cuts) - np.clip(ends - widths, *cuts)
    return np.average(np.take_along_axis(scores, order, axis=-1), axis=-1, weights=inside)


def _compute_estimate(strata: Strata, statistic: Callable[..., FloatArray], resample_count: int) -> Estimate:
    samples = [np.sort(np.asarray(stratum, float)) for stratum in strata]  # invariant to seed order
    min_size = min(map(len, samples))
    value = statistic(*samples) if min_size else math.nan
    low, high = _bootstrap_interval(samples, statistic, resample_count) if min_size > 1 else (math.nan, math.nan)
    return Estimate(float(value), float(low), float(high))


def _bootstrap_interval(
    samples: list[FloatArray], statistic: Callable[..., FloatArray], resample_count: int
) -> tuple[FloatArray, FloatArray]:
    """scipy resamples each of `samples` independently, which stratifies the bootstrap."""
    result = stats.bootstrap(
        samples, statistic, n_resamples=resample_count, batch=_BATCH_SIZE, axis=-1, method="percentile", rng=0
    )
    return result.confidence_interval
