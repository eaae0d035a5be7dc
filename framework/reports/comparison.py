"""Compares runs: scores with confidence intervals, time to a threshold, and pairwise significance tests."""

import html
import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from noisyrl.errors import UsageError
from noisyrl.framework.reports import formatting, normalising, seeds
from noisyrl.framework.reports.pairs import compare_pairs
from noisyrl.framework.reports.statistics import compute_censored_median, estimate_iqm
from noisyrl.framework.reports.tables import Table, escape_markdown, format_csv
from noisyrl.framework.reports.text import replace_unprintable
from noisyrl.framework.runs.entries import Entry, describe_code_differences, read_entries
from noisyrl.framework.runs.files import report_write_errors, write_text

_TABLES = ("table", "aggregate", "pairs")
_FILE_NAMES = ("runs.csv", "comparison.md", *(f"{name}.{kind}" for name in _TABLES for kind in ("csv", "tex")))


class Comparison:
    """Compares `entries`, a directory of runs, or a per-seed table (a DataFrame like `.runs`, or a `runs.csv`).

    `metric` is mean_return by default. `goal` is max or min: by default the runs' `eval.goal` if `metric` is their
    `eval.metric`, otherwise max. `threshold` is a number, or one per task: by default Gymnasium's reward threshold.
    `bounds` gives each task's low and high score for normalising, as a mapping or a YAML file.
    """

    def __init__(
        self,
        entries: Iterable[Entry] | pd.DataFrame | str | os.PathLike[str],
        metric: str | None = None,
        goal: str | None = None,
        threshold: seeds.Threshold = None,
        bounds: normalising.Bounds | None = None,
    ) -> None:
        if goal not in (None, "max", "min"):
            raise UsageError(f"goal must be max or min, not {goal!r}.")
        if isinstance(entries, str | os.PathLike) and Path(entries).expanduser().is_dir():
            entries = read_entries(entries)
        if isinstance(entries, pd.DataFrame | str | os.PathLike):
            self.entries: list[Entry] = []
            self.runs = seeds.load_run_table(entries, metric, goal, threshold)
        else:
            self.entries = list(entries)
            self.runs = seeds.build_run_table(self.entries, metric or seeds.DEFAULT_METRIC, goal, threshold)
        if bounds is not None:
            task_bounds = normalising.read_bounds(bounds, list(self.runs["task"].unique()))
            self.runs[["bound_low", "bound_high"]] = [task_bounds[task] for task in self.runs["task"]]
        self.metric: str = self.runs["metric"].iloc[0]
        self.goal: str = self.runs["goal"].iloc[0]
        self._unique_runs = self.runs[self.runs["status"] != "repeat"]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per task and agent."""
        tasks = self._unique_runs.groupby("task", sort=False)
        rows = [_summarise_runs(runs) for _, task in tasks for _, runs in task.groupby("agent", sort=False)]
        return pd.DataFrame(rows)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """A row per task and pair of agents, then one per pair across the tasks that both have."""
        return compare_pairs(self._unique_runs)

    @cached_property
    def aggregate(self) -> pd.DataFrame:
        """A row per agent, with its normalised score across tasks. Empty for a single task."""
        return normalising.aggregate_scores(self._unique_runs)

    @property
    def verdicts(self) -> list[str]:
        """One conclusion per row of `pairs`, significant results first."""
        return list(self.pairs.sort_values("better", key=lambda better: better == "", kind="stable")["verdict"])

    @property
    def notes(self) -> list[str]:
        """Caveats on the tables, such as runs without a score."""
        return [*describe_code_differences(self.entries), *formatting.list_notes(self.runs, self.table)]

    def format_tables(self) -> dict[str, Table]:
        """Return the non-empty DataFrames as display tables."""
        tables = {
            "table": formatting.format_scores_table(self.table, self.metric, self.goal),
            "aggregate": formatting.format_aggregate_table(self.aggregate),
            "pairs": formatting.format_pairs_table(self.pairs),
        }
        return {name: table for name, table in tables.items() if not table.cells.empty}

    def describe(self) -> str:
        """Return plain text. Pairs are summarised if there are more than `MAX_LISTED_PAIRS`."""
        tables, verdicts = self.format_tables(), self.verdicts
        if len(verdicts) > formatting.MAX_LISTED_PAIRS:
            del tables["pairs"]
            verdicts = formatting.summarise_verdicts(self.pairs)
            verdicts[-1] += " A comparison that is saved (--out) lists them all."
        parts = [table.to_text() for table in tables.values()]
        parts += ["\n".join(map(replace_unprintable, lines)) for lines in (verdicts, self.notes) if lines]
        return "\n\n".join(parts)

    def save(self, directory: str | os.PathLike[str]) -> list[Path]:
        """Write CSV, Markdown and LaTeX tables and return their paths. Only a saved comparison is overwritten."""
        path = Path(directory).expanduser()
        check_output_path(path)
        tables = self.format_tables()
        markdown = [table.to_markdown() for table in tables.values()]
        for title, lines in self._get_text_sections().items():
            markdown.append("\n".join([f"## {title}\n", *(f"- {escape_markdown(line)}" for line in lines)]))
        texts = {"runs.csv": format_csv(self.runs), "comparison.md": "\n\n".join(markdown) + "\n"}
        for name, table in tables.items():
            texts |= {f"{name}.csv": format_csv(getattr(self, name)), f"{name}.tex": table.to_latex()}
        with report_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            for name in _FILE_NAMES:
                if name in texts:
                    write_text(path / name, texts[name])
                else:
                    (path / name).unlink(missing_ok=True)  # stale output of an earlier comparison
        return [path / name for name in texts]

    def __repr__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        parts = [table.to_html() for table in self.format_tables().values()]
        for lines in self._get_text_sections().values():
            parts.append("<ul>" + "".join(f"<li>{html.escape(line)}</li>" for line in lines) + "</ul>")
        return "\n".join(parts)

    def _get_text_sections(self) -> dict[str, list[str]]:
        return {title: lines for title, lines in {"Verdicts": self.verdicts, "Notes": self.notes}.items() if lines}


def load_saved_comparison(directory: Path) -> Comparison | None:
    return Comparison(directory / "runs.csv") if has_saved_comparison(directory) else None


def compare_with_saved_options(
    saved: Comparison | None,
    entries: Sequence[Entry],
    metric: str | None = None,
    goal: str | None = None,
    threshold: seeds.Threshold = None,
    bounds: normalising.Bounds | None = None,
) -> Comparison:
    """Default each option to that of `saved`; its thresholds and bounds apply only with its metric and goal."""
    if saved is None or metric not in (None, saved.metric) or goal not in (None, saved.goal):
        return Comparison(entries, metric or (saved.metric if saved else None), goal, threshold, bounds)
    tasks = {entry.task for entry in entries}
    rows = saved.runs[saved.runs["task"].isin(tasks)].groupby("task").first()
    if threshold is None:
        threshold = {str(task): value for task, value in rows["threshold"].dropna().items()}
    if bounds is None and set(rows["bound_low"].dropna().index) == tasks:
        bounds = {str(task): (row["bound_low"], row["bound_high"]) for task, row in rows.iterrows()}
    return Comparison(entries, saved.metric, saved.goal, threshold, bounds)


def has_saved_comparison(directory: Path) -> bool:
    runs = directory / "runs.csv"
    return runs.is_file() and runs.read_bytes().startswith(",".join(seeds.COLUMNS).encode())


def check_output_path(directory: Path) -> None:
    """Reject a `directory` in which `save` would overwrite files other than a saved comparison."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file; expected an output directory for the comparison.")
    existing_names = [name for name in _FILE_NAMES if (directory / name).exists()]
    if existing_names and not has_saved_comparison(directory):
        raise UsageError(
            f"{directory / existing_names[0]} is not from a comparison and would be lost. Choose another directory."
        )


def _summarise_runs(runs: pd.DataFrame) -> dict[str, object]:
    scores, threshold = runs["score"].dropna(), runs["threshold"].iloc[0]
    estimate, has_threshold = estimate_iqm([scores]), not math.isnan(threshold)
    reached = runs["steps_to_threshold"].notna()
    row = {"task": runs["task"].iloc[0], "agent": runs["agent"].iloc[0], "seeds": len(runs), "scored": len(scores)}
    row |= {status: int((runs["status"] == status).sum()) for status in ("failed", "unfinished")}
    row |= {"iqm": estimate.value, "low": estimate.low, "high": estimate.high}
    row |= {"mean": scores.mean(), "median": scores.median(), "min": scores.min(), "max": scores.max()}
    row |= {"threshold": threshold, "reached": int(reached.sum())}
    for name in ("steps_to_threshold", "seconds_to_threshold"):
        is_known = has_threshold and runs[name][reached].notna().all()
        row[name] = compute_censored_median(runs[name]) if is_known else math.nan
    return row
