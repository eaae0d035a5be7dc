"""Normalises scores per task and aggregates each agent's scores across tasks."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from noisyrl.errors import UsageError
from noisyrl.framework.config.parsing import read_yaml
from noisyrl.framework.reports.seeds import is_finite_number
from noisyrl.framework.reports.statistics import estimate_iqm

Bounds = Mapping[str, Sequence[float]] | str | os.PathLike[str]

COLUMNS = ["agent", "tasks", "seeds", "scored", "iqm", "low", "high"]


def read_bounds(bounds: Bounds, tasks: Collection[str]) -> dict[str, tuple[float, float]]:
    """`bounds` is a mapping or YAML file of task to [low, high]. It may include tasks that are not in `tasks`."""
    prefix = "" if isinstance(bounds, Mapping) else f"{bounds}: "
    by_task = bounds if isinstance(bounds, Mapping) else read_yaml(Path(bounds).expanduser())
    for task in tasks:
        if task not in by_task:
            known_tasks = ", ".join(map(str, by_task)) or "none"
            raise UsageError(f"{prefix}There are no bounds for the task '{task}'. Tasks with bounds: {known_tasks}.")
        pair = by_task[task]
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(map(is_finite_number, pair))
        if not is_pair or pair[0] >= pair[1]:
            raise UsageError(f"{prefix}The bounds of '{task}' must be two numbers, [low, high], not {pair!r}.")
    return {task: (float(by_task[task][0]), float(by_task[task][1])) for task in tasks}


def normalise_scores(runs: pd.DataFrame) -> pd.Series:
    """Map the worse bound to 0 and the better to 1. Bounds default to the task's extrema; equal bounds give 0.5."""
    scores = runs.groupby("task")["score"]
    low, high = runs["bound_low"].fillna(scores.transform("min")), runs["bound_high"].fillna(scores.transform("max"))
    fraction = ((runs["score"] - low) / (high - low)).mask((low == high) & runs["score"].notna(), 0.5)
    return fraction.where(runs["goal"] == "max", 1 - fraction)


def aggregate_scores(runs: pd.DataFrame) -> pd.DataFrame:
    """Return no rows for a single task. The IQM is NaN for an agent without a score on every task."""
    tasks, rows = runs["task"].unique(), []
    if len(tasks) > 1:
        for agent, agent_runs in runs.assign(score=normalise_scores(runs)).groupby("agent", sort=False):
            scored = agent_runs.dropna(subset="score")
            strata = [scored["score"][scored["task"] == task] for task in sorted(tasks)]
            rows.append([agent, scored["task"].nunique(), len(agent_runs), len(scored), *estimate_iqm(strata)])
    return pd.DataFrame(rows, columns=COLUMNS)
