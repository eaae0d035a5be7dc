import numpy as np
import pandas as pd
import pytest
from scipy import stats

from noisyrl.framework.reports import pairs
from noisyrl.framework.reports.significance import (
    apply_holm_correction,
    can_reach_significance,
    compute_one_sided_p_value,
    count_required_seeds,
)
from noisyrl.framework.reports.statistics import Estimate


@pytest.mark.parametrize(
    ("first", "second", "p"),
    [
        ([[4, 5, 6]], [[1, 2, 3]], 1 / 20),
        ([[1, 2, 3]], [[4, 5, 6]], 1),
        ([[3, 5, 6]], [[1, 2, 4]], 2 / 20),
        ([[500, 500]], [[500, 500, 500]], 1),
        ([[500, 500]], [[500, 9]], 3 / 6),  # the 9 is in either sample
        ([[9]], [[1, 2, 3]], 1 / 4),
        ([[4, 5, 1]], [[2]], 2 / 4),
        ([[3, 4], [30, 40]], [[1, 2], [10, 20]], 1 / 36),
        ([[np.inf, np.inf]], [[-np.inf, 0]], 1 / 6),
    ],
)
def test_the_p_value_is_the_fraction_of_permutations_at_least_as_extreme(first, second, p):
    assert compute_one_sided_p_value(first, second) == pytest.approx(p)


@pytest.mark.parametrize(("counts", "tolerance"), [((4, 7), 1e-12), ((12, 10), 0.01)])
def test_one_task_matches_the_mann_whitney_test(counts, tolerance):
    generator = np.random.default_rng(0)
    for _ in range(5):
        first, second = generator.normal(0.5, size=counts[0]), generator.normal(size=counts[1])
        expected = stats.mannwhitneyu(first, second, alternative="greater", method="exact").pvalue
        assert compute_one_sided_p_value([first], [second]) == pytest.approx(expected, abs=tolerance)


def test_one_seed_per_task_matches_the_sign_test():
    first = [[1]] * 14 + [[-1]] * 6
    assert compute_one_sided_p_value(first, [[0]] * 20) == pytest.approx(stats.binom.sf(13, 20, 0.5), abs=0.006)


def test_holm_correction():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert list(apply_holm_correction([0.7, 0.9])) == [1, 1]


def test_required_seed_counts():
    assert [count_required_seeds(1, test_count) for test_count in (1, 3, 10, 45)] == [4, 5, 6, 7]
    assert (
        can_reach_significance([(3, 4)], 1),
        can_reach_significance([(3, 5)], 1),
        can_reach_significance([(3, 3)] * 2, 3),
    ) == (False, True, True)


@pytest.fixture
def count_significant(monkeypatch):
    """Counts the simulated comparisons with a significant pair. Stubs the slow and irrelevant bootstrap."""
    monkeypatch.setattr(pairs, "estimate_probability_of_improvement", lambda first, second: Estimate(0.5, 0, 1))

    def count(trial_count, seed_counts, tasks, transform):
        generator = np.random.default_rng(0)
        rows = [
            (agent, task) for agent, n in zip("abcd", seed_counts, strict=False) for task in tasks for _ in range(n)
        ]
        runs = pd.DataFrame(rows, columns=["agent", "task"]).assign(goal="max", status="finished")
        scores = (transform(generator.normal(size=len(runs)), runs["agent"] == "a") for _ in range(trial_count))
        return sum((pairs.compare_pairs(runs.assign(score=score))["better"] != "").any() for score in scores)

    return count


@pytest.mark.parametrize(
    ("seed_counts", "tasks", "transform"),
    [
        ((7, 7, 7, 7), "X", lambda scores, is_a: scores),
        ((4, 6), "XY", lambda scores, is_a: scores),
        ((4, 8), "X", lambda scores, is_a: np.minimum(scores, 0)),
        ((8, 8), "X", lambda scores, is_a: np.where(is_a & (scores < 0), np.nan, scores)),
    ],
    ids=["many pairs", "two tasks", "ties", "one agent's bad seeds crash"],
)
def test_the_false_positive_rate_is_at_most_alpha(count_significant, seed_counts, tasks, transform):
    assert 0 < count_significant(300, seed_counts, tasks, transform) <= stats.binom.ppf(0.95, 300, 0.05)


def test_power_exceeds_80_percent_at_two_standard_deviations(count_significant):
    assert count_significant(100, (7, 7), "X", lambda scores, is_a: scores + 2 * is_a) > 80
