"""Tests each pair of agents, per task and across tasks, and formats the verdicts."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from noisyrl.framework.reports.series import FloatArray
from noisyrl.framework.reports.significance import (
    ALPHA,
    apply_holm_correction,
    can_reach_significance,
    compute_one_sided_p_value,
    count_required_seeds,
)
from noisyrl.framework.reports.statistics import estimate_probability_of_improvement

COLUMNS = ["task", "agent", "other", "probability", "low", "high", "p_value", "p_adjusted", "better", "verdict"]


class _Sample:
    """One agent's runs on one task. Scores are signed, so that higher is better."""

    def __init__(self, runs: pd.DataFrame) -> None:
        self.scores = runs["score"].dropna().to_numpy() * (1 if runs["goal"].iloc[0] == "max" else -1)
        self.missing_count = len(runs) - len(self.scores)
        self.unfinished_count = int((runs["status"] == "unfinished").sum())

    def impute_as_winner(self) -> FloatArray:
        """Impute the worst score for runs without one, because the crashed seeds may be the poor ones."""
        return np.append(self.scores, [-np.inf] * self.missing_count)

    def impute_as_loser(self) -> FloatArray:
        """Omit failed runs, whose cause may be external (a full disk). Impute the best score for unfinished runs."""
        return np.append(self.scores, [np.inf] * self.unfinished_count)


class _Pair:
    def __init__(self, names: tuple[str, str], tasks: list[str], label: str, samples: dict[Any, _Sample]) -> None:
        self.names, self.tasks, self.label = names, tasks, label
        self.samples = [[samples[name, task] for task in tasks] for name in names]
        self.scores = [[sample.scores for sample in samples] for samples in self.samples]
        self.unscored = [(name, task) for name in names for task in tasks if not len(samples[name, task].scores)]
        self.estimate = estimate_probability_of_improvement(self.scores[0], self.scores[1])

    def compute_p_value(self, test_count: int) -> tuple[float, int]:
        """Return the two-sided p-value and the index of the better agent."""
        one_sided = []
        for winner, loser in (self.samples, self.samples[::-1]):
            winner_scores = [sample.impute_as_winner() for sample in winner]
            loser_scores = [sample.impute_as_loser() for sample in loser]
            one_sided.append(compute_one_sided_p_value(winner_scores, loser_scores, test_count))
        return min(1, 2 * min(one_sided)), int(np.argmin(one_sided))

    def format_verdict(self, winner: int, p_adjusted: float, test_count: int) -> str:
        first, second = self.names
        scope = f"On {self.label}" if len(self.tasks) == 1 else f"Across {self.label}"
        if self.unscored:
            name, task = self.unscored[0]
            task_text = f" on {task}" if len(self.tasks) > 1 else ""
            return f"{scope}, {first} and {second} cannot be compared: {name} has no run with a score{task_text}."
        p = "p < 0.001" if p_adjusted < 0.001 else f"p = {p_adjusted:.2g}"
        if p_adjusted <= ALPHA:
            probability = 1 - self.estimate.value if winner else self.estimate.value
            text = f"{scope}, {self.names[winner]} is better than {self.names[1 - winner]}"
            return f"{text} (probability of improvement {probability:.2f}, {p})."
        text = f"{scope}, these seeds cannot tell {first} and {second} apart ({p})."
        tasks = list(zip(*self.scores, strict=True))
        if all(np.ptp(np.concatenate(task)) == 0 and min(map(len, task)) > 1 for task in tasks):
            text += " Their scores are all the same."
        elif not can_reach_significance([(len(x), len(y)) for x, y in tasks], test_count):
            text += f" That takes at least {count_required_seeds(len(tasks), test_count)} seeds of each."
        if missing_count := sum(sample.missing_count for samples in self.samples for sample in samples):
            text += f" {missing_count} of their runs {'has' if missing_count == 1 else 'have'} no score."
        return text


def compare_pairs(runs: pd.DataFrame) -> pd.DataFrame:
    """Holm's correction covers all rows, so the family-wise error rate is at most `ALPHA`."""
    samples: dict[Any, _Sample] = {key: _Sample(group) for key, group in runs.groupby(["agent", "task"])}
    tasks = list(runs["task"].unique())
    shared = {
        names: [task for task in tasks if all((name, task) in samples for name in names)]
        for names in itertools.combinations(runs["agent"].unique(), 2)
    }
    pairs = [_Pair(names, [task], task, samples) for task in tasks for names in shared if task in shared[names]]
    for names, common in shared.items():
        if len(common) > 1:
            label = f"{len(common)} tasks" + ("" if common == tasks else f" ({', '.join(common)})")
            pairs.append(_Pair(names, common, label, samples))
    testable = [pair for pair in pairs if not pair.unscored]
    results = {pair: pair.compute_p_value(len(testable)) for pair in testable}
    adjusted = dict(zip(testable, apply_holm_correction([p_value for p_value, _ in results.values()]), strict=True))
    rows = []
    for pair in pairs:
        (p_value, winner), p_adjusted = results.get(pair, (math.nan, 0)), adjusted.get(pair, math.nan)
        better = pair.names[winner] if p_adjusted <= ALPHA else ""
        verdict = pair.format_verdict(winner, p_adjusted, len(testable))
        rows.append([pair.label, *pair.names, *pair.estimate, p_value, p_adjusted, better, verdict])
    return pd.DataFrame(rows, columns=COLUMNS)
