import pandas as pd
import pytest

from noisyrl.framework.tuning.budget import Budget
from noisyrl.framework.tuning.objective import Objective, compute_normalised_area
from noisyrl.framework.tuning.optuna_adapter import propose_values, should_prune
from noisyrl.framework.tuning.ranges import Choices, Interval
from noisyrl.framework.tuning.space import Space
from noisyrl.framework.tuning.study import Trial

MAXIMISE, MINIMISE = Objective("mean_return", "max", "area"), Objective("loss", "min", "area")


def make_curve(points):
    return pd.DataFrame(points, columns=["step", "value"])


def test_area_distinguishes_curves_with_equal_final_values():
    fast, slow = make_curve([(10, 100), (20, 500), (40, 500)]), make_curve([(10, 100), (20, 100), (40, 500)])
    assert compute_normalised_area(fast, 40) == (10 * 100 + 10 * 300 + 20 * 500) / 40
    assert compute_normalised_area(slow, 40) == (20 * 100 + 20 * 300) / 40


def test_area_is_truncated_or_extrapolated_to_the_end_step():
    points = make_curve([(10, 0), (20, 10), (20, 30)])
    assert compute_normalised_area(points, 15) == pytest.approx(5 * 5 / 15)
    assert compute_normalised_area(points, 40) == (10 * 10 + 20 * 20) / 40


def run_search(space, objective, evaluate, trial_count):
    trials = []
    for number in range(trial_count):
        values = propose_values(space, objective, trials, seed=number)
        value = evaluate(values)
        trials.append(Trial(number, values, "failed" if value is None else "complete", value))
    return trials


@pytest.mark.parametrize(("objective", "sign"), [(MAXIMISE, 1), (MINIMISE, -1)])
def test_the_sampler_follows_the_goal(objective, sign):
    trials = run_search(Space({"x": Interval(-1.0, 1.0)}, {}), objective, lambda values: values["x"], 20)
    assert sum(sign * trial.values["x"] for trial in trials[10:]) / 10 > 0.5


def test_the_sampler_avoids_regions_that_fail():
    trials = run_search(
        Space({"x": Interval(0.0, 1.0)}, {}), MAXIMISE, lambda values: None if values["x"] > 0.4 else 1.0, 36
    )
    assert sum(trial.status == "failed" for trial in trials[16:]) <= 4  # 12 by chance


def test_no_values_are_tried_twice():
    space = Space({"a": Choices([[1], [2, 2]]), "b": Interval(1, 3)}, {})
    trials = run_search(space, MAXIMISE, lambda values: float(values["b"]), 6)
    assert len({str(trial.values) for trial in trials}) == 6
    assert propose_values(space, MAXIMISE, trials, seed=0) is None


def test_a_trial_is_pruned_if_its_latest_value_is_in_the_worst_quartile():
    reference_trials = [Trial(number, {}, "complete", 1.0, progress=[10.0 * number] * 4) for number in range(5)]
    assert should_prune(MAXIMISE, reference_trials, [99, 99, 9])
    assert not should_prune(MAXIMISE, reference_trials, [0, 0, 11])
    assert should_prune(MINIMISE, reference_trials, [0, 0, 31])
    assert not should_prune(MINIMISE, reference_trials, [0, 0, 29])
    assert not should_prune(MAXIMISE, reference_trials, [0, 0])
    assert not should_prune(MAXIMISE, reference_trials[:3], [0, 0, 0])


def test_the_budget_reserves_at_most_half_for_confirmation(monkeypatch):
    monkeypatch.setattr("noisyrl.framework.tuning.budget.monotonic", lambda: 100.0)
    budget = Budget(max_trials=9, max_seconds=600, job_count=5, confirmation_run_count=12, start_time=0.0)
    assert budget.get_remaining_search_seconds(seconds_per_run=18.5) == 498 - 1.5 * 3 * 20 - 4
    assert budget.get_remaining_search_seconds(seconds_per_run=1000) == 498 - 300
