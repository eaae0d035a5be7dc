"""Formats a comparison's DataFrames for display: rounded estimates with intervals, and caveats."""

import math

import pandas as pd

from noisyrl.framework.reports.tables import Table

MAX_LISTED_PAIRS = 10  # with more pairs, verdicts are summarised
_MISSING = "n/a"
_MIN_RELIABLE_SEEDS = 10
_STATUS_LABELS = {"failed": "failed", "unfinished": "unfinished", "no score": "finished with no score"}


def format_scores_table(table: pd.DataFrame, metric: str, goal: str) -> Table:
    cells = {"Task": table["task"], "Agent": table["agent"], "Seeds": _format_seed_counts(table)}
    scales = table[["iqm", "low", "high"]].abs().max(axis="columns").groupby(table["task"]).transform("max")
    cells["IQM [95% interval]"] = _format_estimates(table, "iqm", [_get_format_spec(scale) for scale in scales])
    has_threshold = table["threshold"].notna()
    if has_threshold.any():
        threshold_cells = {
            "Threshold": table["threshold"].map("{:g}".format),
            "Reached": table["reached"].astype(str) + " of " + table["seeds"].astype(str),
            "Median steps": [_format_median(steps, ",.0f") for steps in table["steps_to_threshold"]],
            "Median seconds": [
                _format_median(seconds, ",.1f" if seconds >= 1 else ".2g") for seconds in table["seconds_to_threshold"]
            ],
        }
        cells |= {name: pd.Series(column).where(has_threshold, _MISSING) for name, column in threshold_cells.items()}
    return Table(f"{metric} ({'higher' if goal == 'max' else 'lower'} is better)", pd.DataFrame(cells), label_count=2)


def format_pairs_table(pairs: pd.DataFrame) -> Table:
    p_values = pairs["p_adjusted"]
    cells = {
        "Task": pairs["task"],
        "A": pairs["agent"],
        "B": pairs["other"],
        "P(A beats B) [95% interval]": _format_estimates(pairs, "probability", [".2f"] * len(pairs)),
        "Adjusted p": [_MISSING if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}" for p in p_values],
        "Better": pairs["better"].replace("", "cannot tell"),
    }
    return Table("Probability of improvement", pd.DataFrame(cells), label_count=3)


def format_aggregate_table(aggregate: pd.DataFrame) -> Table:
    cells = {
        "Agent": aggregate["agent"],
        "Tasks": aggregate["tasks"].astype(str),
        "Runs": _format_seed_counts(aggregate),
        "IQM [95% interval]": _format_estimates(aggregate, "iqm", [".3f"] * len(aggregate)),
    }
    return Table("Normalised score across tasks (higher is better)", pd.DataFrame(cells), label_count=1)


def summarise_verdicts(pairs: pd.DataFrame) -> list[str]:
    """Return the most significant verdicts, followed by a count of the significant pairs."""
    significant = pairs[pairs["better"] != ""]
    most_significant = significant.nsmallest(MAX_LISTED_PAIRS, "p_adjusted").sort_index()
    summary = f"These seeds name a better agent in {len(significant)} of {len(pairs)} pairs"
    suffix = ", and cannot tell the others apart" if len(significant) < len(pairs) else ""
    return [*most_significant["verdict"], f"{summary}{suffix}."]


def list_notes(runs: pd.DataFrame, table: pd.DataFrame) -> list[str]:
    notes = []
    for _, group in runs[runs["status"] != "finished"].groupby(["task", "agent", "status", "error"], sort=False):
        task, agent, status, error = (str(group[name].iloc[0]) for name in ("task", "agent", "status", "error"))
        seeds = f"seed{'s' * (len(group) > 1)} {', '.join(map(str, group['seed']))}"
        cause = error.strip().rpartition("\n")[2].removesuffix(".")
        label = _STATUS_LABELS.get(status, "given again, and counted once")
        notes.append(f"{agent} on {task}, {seeds}: {label}{f' ({cause})' if cause else ''}.")
    if (table["scored"] < table["seeds"]).any():
        notes.append(
            "IQMs and probabilities cover only the runs with a score, which may overrate an agent. "
            "A verdict counts the leader's other runs as its worst."
        )
    if table["scored"].between(2, _MIN_RELIABLE_SEEDS - 1).any():
        notes.append(
            f"With fewer than {_MIN_RELIABLE_SEEDS} seeds the intervals are too narrow. The verdicts do not use them."
        )
    tasks = list(table["task"].unique())
    if len(tasks) > 1:
        for name, agent_rows in table.groupby("agent", sort=False):
            scored_tasks = set(agent_rows["task"][agent_rows["scored"] > 0])
            if missing_tasks := [task for task in tasks if task not in scored_tasks]:
                notes.append(f"{name!s} has no score across tasks, because it has none on {', '.join(missing_tasks)}.")
        if runs["bound_low"].isna().any():
            notes.append(
                "With no bounds given, each task is scaled from its worst run here (0) to its best (1), "
                "so normalised scores change when runs are added."
            )
    return notes


def _format_seed_counts(frame: pd.DataFrame) -> pd.Series:
    seeds = frame["seeds"].astype(str)
    return seeds.where(frame["scored"] == frame["seeds"], frame["scored"].astype(str) + " of " + seeds)


def _format_estimates(frame: pd.DataFrame, column: str, specs: list[str]) -> pd.Series:
    def format_estimate(value: float, low: float, high: float, spec: str) -> str:
        interval = "" if math.isnan(low) else f" [{low:z{spec}}, {high:z{spec}}]"
        return _MISSING if math.isnan(value) else f"{value:z{spec}}{interval}"

    return pd.Series(list(map(format_estimate, frame[column], frame["low"], frame["high"], specs)), dtype=str)


def _get_format_spec(scale: float) -> str:
    """Return a format that gives `scale`, a task's largest absolute score, four significant digits."""
    if not 1e-3 <= scale < 1e9:
        return ".4g"
    return f".{max(0, 3 - math.floor(math.log10(scale)))}f"


def _format_median(median: float, spec: str) -> str:
    return "not reached" if math.isinf(median) else _MISSING if math.isnan(median) else format(median, spec)
