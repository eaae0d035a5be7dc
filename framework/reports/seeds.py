"""The per-seed table: one row per run, and the only input of a comparison's statistics."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd

from noisyrl.errors import MissingMetricError, UsageError, suggest_name
from noisyrl.framework.reports.tables import read_csv
from noisyrl.framework.runs.entries import Entry
from noisyrl.framework.runs.run import Run

Threshold = float | Mapping[str, float] | None

DEFAULT_METRIC = "mean_return"
COLUMNS = [
    *("agent", "task", "seed", "status", "metric", "goal", "score", "steps", "seconds"),
    *("threshold", "steps_to_threshold", "seconds_to_threshold", "bound_low", "bound_high", "error"),
]
_KEY_COLUMNS = ["agent", "task", "seed"]
_TEXT_COLUMNS = ["agent", "task", "status", "metric", "goal", "error"]
_DEFAULT_ORIGIN = "The table of runs"
_STATUSES = ("finished", "failed", "unfinished", "no score", "repeat")


def build_run_table(entries: Sequence[Entry], metric: str, goal: str | None, threshold: Threshold) -> pd.DataFrame:
    """Read the run directories without importing any code that they refer to."""
    started = [entry for entry in entries if entry.status == "finished" or (entry.path / "config.yaml").is_file()]
    runs = {entry: Run(entry.path) for entry in started}
    configs = {entry: run.stored_config().values for entry, run in runs.items()}
    goal = goal or _get_stored_goal(list(configs.values()), metric)
    thresholds = _parse_thresholds(threshold, {entry.task for entry in entries})
    if (metric, goal) == (DEFAULT_METRIC, "max"):
        thresholds = {entry.task: _get_reward_threshold(config) for entry, config in configs.items()} | thresholds
    rows, score_errors = [], []
    for entry in entries:
        row = {name: getattr(entry, name) for name in (*_KEY_COLUMNS, "status", "error")}
        row |= {"metric": metric, "goal": goal, "threshold": thresholds.get(entry.task, math.nan)}
        if entry.status == "finished":
            summary = runs[entry].summary
            row |= {"steps": summary.get("steps"), "seconds": summary.get("train_seconds")}
            try:
                row["score"] = runs[entry].score(metric)
            except UsageError as error:  # other runs may have this metric
                score_errors.append(error)
                row["error"] = error.reason if isinstance(error, MissingMetricError) else str(error)
        if entry in runs and not math.isnan(row["threshold"]):
            try:
                row |= _find_first_crossing(runs[entry].curve(metric), row["threshold"], goal)
            except UsageError:
                if "score" in row:  # a run without a score may have stopped before it logged the column
                    raise
        rows.append(row)
    if score_errors and not any("score" in row for row in rows):
        raise score_errors[0]
    return _clean_table(pd.DataFrame(rows, columns=COLUMNS))


def load_run_table(
    source: pd.DataFrame | str | os.PathLike[str], metric: str | None, goal: str | None, threshold: Threshold
) -> pd.DataFrame:
    """Only the columns `agent`, `seed` and `score` are required."""
    origin = _DEFAULT_ORIGIN if isinstance(source, pd.DataFrame) else str(source)
    table = source if isinstance(source, pd.DataFrame) else read_csv(Path(source).expanduser())
    table = table.rename(columns=lambda name: "_".join(str(name).lower().split()))
    if table.columns.has_duplicates:
        raise UsageError(f"{origin} has the column '{table.columns[table.columns.duplicated()][0]}' twice.")
    defaults = {"task": "the task", "status": "finished", "metric": metric or "score", "goal": goal or "max"}
    runs = _clean_table(table.assign(**{name: value for name, value in defaults.items() if name not in table}), origin)
    if threshold is not None or metric not in (None, runs["metric"][0]) or goal not in (None, runs["goal"][0]):
        raise UsageError(f"{origin} has no curves; a different metric, goal or threshold requires the run directories.")
    return runs


def _clean_table(table: pd.DataFrame, origin: str = _DEFAULT_ORIGIN) -> pd.DataFrame:
    for name in ("agent", "seed", "score"):
        if name not in table:
            raise UsageError(f"{origin} has no column '{name}'. Its columns are: {', '.join(map(str, table))}.")
    if table.empty:
        raise UsageError(f"{origin} is empty, so there is nothing to compare.")
    runs = table.reindex(columns=COLUMNS).reset_index(drop=True)
    for name in COLUMNS:
        if name in _TEXT_COLUMNS:
            runs[name] = runs[name].astype(object).fillna("").astype(str)
        else:
            runs[name] = _parse_numbers(runs[name], origin)
    _validate_table(runs, origin)
    runs["score"] = runs["score"].where(np.isfinite(runs["score"]) & runs["status"].isin(["finished", "repeat"]))
    runs.loc[runs["score"].isna() & (runs["status"] == "finished"), "status"] = "no score"
    # A repeated seed is not an independent sample.
    candidates = runs[runs["status"] != "repeat"].sort_values("score", key=pd.isna, kind="stable")
    runs.loc[candidates.index[candidates.duplicated(_KEY_COLUMNS)], "status"] = "repeat"
    return runs.astype({"seed": int})


def _parse_numbers(cells: pd.Series, origin: str) -> pd.Series:
    try:
        return cells.astype(object).mask(cells.isna() | (cells == ""), np.nan).astype(float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{origin}: the column '{cells.name}' must be numeric: {error}.") from None


def _validate_table(runs: pd.DataFrame, origin: str) -> None:
    rules = {
        "agent": (runs["agent"] != "", "non-empty"),
        "task": (runs["task"] != "", "non-empty"),
        "seed": (runs["seed"] % 1 == 0, "an integer"),
        "status": (runs["status"].isin(_STATUSES), f"one of: {', '.join(_STATUSES)}"),
        "goal": (runs["goal"].isin(["max", "min"]), "max or min"),
    }
    for name, (valid, expected) in rules.items():
        if not valid.all():
            row = int(valid.argmin())
            raise UsageError(f"{origin}: {name} is '{runs[name][row]}' in row {row + 1}, but must be {expected}.")
    for name in ("metric", "goal"):
        if runs[name].nunique() > 1:
            raise UsageError(f"{origin} has more than one {name}: {', '.join(runs[name].unique())}.")
    for name in ("threshold", "bound_low", "bound_high"):
        if (counts := runs.groupby("task")[name].nunique(dropna=False)).max() > 1:
            raise UsageError(f"{origin} has more than one {name} for {counts.idxmax()}.")


def _find_first_crossing(curve: pd.DataFrame, threshold: float, goal: str) -> dict[str, float]:
    reached = curve[curve["value"] >= threshold if goal == "max" else curve["value"] <= threshold]
    return {"steps_to_threshold": reached["step"].min(), "seconds_to_threshold": reached["seconds"].min()}


def _get_stored_goal(configs: list[dict[str, Any]], metric: str) -> str:
    matching_configs = [config for config in configs if config.get("eval.metric", DEFAULT_METRIC) == metric]
    goals = {config.get("eval.goal", "max") for config in matching_configs}
    if len(goals) > 1:
        raise UsageError(f"The runs differ in eval.goal for {metric}. Set goal to max or min.")
    return goals.pop() if goals else "max"


def _parse_thresholds(threshold: Threshold, tasks: set[str]) -> dict[str, float]:
    if threshold is None:
        return {}
    by_task = dict(threshold) if isinstance(threshold, Mapping) else dict.fromkeys(tasks, threshold)
    for task, value in by_task.items():
        if task not in tasks:
            raise UsageError(f"threshold names the unknown task '{task}'. {suggest_name(task, tasks)}")
        if not is_finite_number(value):
            raise UsageError(f"threshold must be a finite number, not {value!r}.")
    return by_task


def is_finite_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool) and math.isfinite(value)


def _get_reward_threshold(config: dict[str, Any]) -> float:
    """Return Gymnasium's `reward_threshold`, or NaN if `env.kwargs` is set, since it may change the returns."""
    spec = gymnasium.registry.get(str(config.get("env.id")))
    has_kwargs = config.get("env.kwargs") or any(key.startswith("env.kwargs.") for key in config)
    return math.nan if spec is None or spec.reward_threshold is None or has_kwargs else float(spec.reward_threshold)
