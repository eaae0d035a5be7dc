import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from noisyrl.framework.reports.statistics import (
    compute_censored_median,
    compute_iqm,
    compute_iqm_interval,
    estimate_iqm,
    estimate_probability_of_improvement,
)

pytestmark = pytest.mark.filterwarnings("error")

RLIABLE_CHECK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/rliable_check.py"))
# The IQM and probability of improvement with their intervals, from rliable 1.2.0 (benchmarks/rliable_check.py).
RLIABLE = {
    "10 seeds, 1 task": [(1.956651, 1.3518, 2.8773), (0.73, 0.48, 0.93)],
    "5 seeds, 4 tasks": [(2.364491, 1.9852, 2.7691), (0.69, 0.51, 0.86)],
    "7 and 12 seeds, 3 tasks": [(1.963903, 1.6307, 2.6362), (0.75, 0.6111, 0.8770)],
    "10 seeds, 3 tasks, ties": [(1.5, 1.4467, 1.5), (0.776667, 0.6633, 0.8850)],
}


@pytest.mark.parametrize("case", RLIABLE)
def test_estimates_and_intervals_match_rliable(case):
    first, second = RLIABLE_CHECK["generate_scores"](case)
    estimates = [
        estimate_iqm(first.T, RLIABLE_CHECK["RESAMPLES"]["IQM"]),
        estimate_probability_of_improvement(first.T, second.T),
    ]
    for estimate, (value, low, high) in zip(estimates, RLIABLE[case], strict=True):
        assert estimate.value == pytest.approx(value, abs=1e-6)
        assert estimate[1:] == pytest.approx((low, high), abs=RLIABLE_CHECK["END_TOLERANCE"] * (high - low))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 1, 3, 2], 2.5), ([0, 0, 1, 2, 3, 6, 50, 90], 3), ([1, math.nan, 3], 2)],
)
def test_the_iqm_is_the_mean_of_the_middle_half(values, expected):
    assert compute_iqm(values) == expected


def test_curves_of_unequal_length_use_the_seeds_that_each_point_has():
    curves = np.random.default_rng(0).normal(size=(9, 10))
    curves[np.arange(9)[:, None] < np.arange(10)] = np.nan
    centre, (low, high) = compute_iqm(curves), compute_iqm_interval(curves.T, axis=1)
    for point in range(9):
        seeds = curves[point:, point]
        assert centre[point] == pytest.approx(stats.trim_mean(seeds, 0.25))
        assert (centre[point], low[point], high[point]) == pytest.approx(estimate_iqm([seeds], 2000), nan_ok=True)
    assert np.isnan([low[8], centre[9], high[9]]).all()


def test_seeds_are_resampled_within_their_task():
    assert estimate_iqm([[0, 0, 0, 0], [1, 1, 1, 1]]) == (0.5, 0.5, 0.5)
    assert estimate_iqm([[0, 10]]) == (5, 0, 10)


def test_tasks_have_equal_weight_regardless_of_seed_count():
    assert estimate_iqm([[0, 0], [1] * 10]) == pytest.approx((0.5, 0.5, 0.5))
    # The weights are 2, 2 and six of 2/3. Cutting 2 from each end leaves the 1, and 10, 20 and 30.
    assert estimate_iqm([[0, 1], [10, 20, 30, 40, 50, 60]]).value == pytest.approx((2 * 1 + 60 * 2 / 3) / 4)


def test_the_probability_of_improvement_counts_a_tie_as_half():
    assert estimate_probability_of_improvement([[1, 3]], [[1, 2, 5]]).value == pytest.approx(2.5 / 6)
    assert estimate_probability_of_improvement([[500] * 3], [[500] * 4]) == (0.5, 0.5, 0.5)
    assert estimate_probability_of_improvement([[1, 1], [0] * 9], [[0, 0], [1] * 9]).value == 0.5


def test_one_seed_has_no_interval_and_zero_seeds_have_no_estimate():
    assert estimate_iqm([[1], [3, 3]]) == pytest.approx((2, math.nan, math.nan), nan_ok=True)
    assert np.isnan([estimate_iqm([[], [1, 2]]), estimate_probability_of_improvement([[1]], [[]])]).all()


def test_estimates_are_independent_of_seed_order():
    scores = np.random.default_rng(0).normal(size=9)
    assert estimate_iqm([scores]) == estimate_iqm([scores[::-1]])


@pytest.mark.parametrize(
    ("times", "median"),
    [([1, 5, 9], 5), ([1, math.nan, 9], 9), ([1, 3, 5, math.nan], 4), ([1, math.nan], math.inf)],
)
def test_censored_median_treats_nan_as_infinity(times, median):
    assert compute_censored_median(times) == median
