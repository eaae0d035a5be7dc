"""A stratified permutation rank test that is valid for any number of seeds and with ties."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from noisyrl.framework.reports.series import FloatArray
from noisyrl.framework.reports.statistics import Strata

ALPHA = 0.05
_TOLERANCE = 1e-9


def compute_one_sided_p_value(first: Strata, second: Strata, test_count: int = 1) -> float:
    """Return the p-value for `first` > `second`, permuting labels within each task.

    The statistic is the probability of improvement, so for one task this is the Mann-Whitney U test.
    """
    resample_count = max(19_999, 400 * test_count)  # resolves a p-value of ALPHA / test_count
    statistic, nulls = 0.0, []
    for x, y in zip(map(np.asarray, first), map(np.asarray, second), strict=True):
        ranks = stats.rankdata(np.concatenate([x, y]))
        statistic += ranks[: len(x)].mean() / len(y)
        nulls.append(_compute_null_mean_ranks(tuple(np.sort(ranks)), len(x), resample_count) / len(y))
    if math.prod(map(len, nulls)) < resample_count:  # all permutations are enumerated: exact p-value
        return float(np.mean(sum(np.ix_(*nulls)) >= statistic - _TOLERANCE))
    generator = np.random.default_rng(0)
    null = nulls[0] if len(nulls) == 1 else sum(generator.choice(null, resample_count) for null in nulls)
    return float(np.sum(null >= statistic - _TOLERANCE) + 1) / (resample_count + 1)


@lru_cache(maxsize=128)
def _compute_null_mean_ranks(ranks: tuple[float, ...], count: int, resample_count: int) -> FloatArray:
    if 1 in (count, len(ranks) - count):  # scipy requires two values per sample; enumerate the single value
        return np.array(ranks) if count == 1 else (sum(ranks) - np.array(ranks)) / count
    samples = (ranks[:count], ranks[count:])
    result = stats.permutation_test(samples, lambda x, y, axis: x.mean(axis), n_resamples=resample_count, rng=0)
    return result.null_distribution


def apply_holm_correction(p_values: ArrayLike) -> FloatArray:
    """Return p-values adjusted to control the family-wise error rate."""
    raw = np.asarray(p_values, float)
    order, adjusted = np.argsort(raw), np.empty_like(raw)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return np.minimum(adjusted, 1)


def can_reach_significance(seed_counts: list[tuple[int, int]], test_count: int) -> bool:
    """Return whether the smallest p-value attainable with these per-task seed counts is significant."""
    return math.prod(math.comb(m + n, m) for m, n in seed_counts) >= 2 * test_count / ALPHA


def count_required_seeds(task_count: int, test_count: int) -> int:
    count = 1
    while not can_reach_significance([(count, count)] * task_count, test_count):
        count += 1
    return count
