"""A run directory: plain files that pandas can read."""

import csv
import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout

from noisyrl.errors import MissingMetricError, UsageError
from noisyrl.framework.config.layers import Layer, make_layer
from noisyrl.framework.config.parsing import read_yaml
from noisyrl.framework.config.view import ConfigView
from noisyrl.framework.runs.files import PARTIAL, report_read_errors

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
_TABLES = ("evals", "metrics", "episodes")  # in lookup order
_INDEX_COLUMNS = ("step", "env")
_SCORED_EPISODE_COUNT = 100
_DEFAULT_CRITERION = {"metric": "mean_return", "goal": "max"}


class Run:
    """Reads a run directory. It is path-like."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / "config.yaml").is_file():
            raise UsageError(f"{self.path} is not a run: {_describe_non_run(self.path)}.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def config(self) -> ConfigView:
        """The settings in config.yaml. Imports nothing that they name, and leaves references unresolved."""
        layer = self.stored_config()
        return ConfigView.from_dotted_keys({"plugins": []} | layer.values, layer.origin)

    @property
    def summary(self) -> dict[str, Any]:
        file = self.path / "summary.json"
        if not file.exists():
            raise UsageError(f"{self.path} has not finished, so it has no summary.")
        with report_read_errors(file):
            return json.loads(file.read_bytes())

    @property
    def episodes(self) -> "pd.DataFrame":
        return self._read_table("episodes")

    @property
    def evals(self) -> "pd.DataFrame":
        return self._read_table("evals")

    @property
    def metrics(self) -> "pd.DataFrame":
        return self._read_table("metrics")

    def curve(self, metric: str = "mean_return") -> "pd.DataFrame":
        """The `step`, training `seconds` and `value` of each row that has a value for `metric`.

        `metric` is a column of evals.csv, metrics.csv or episodes.csv. `episodes:NAME` also selects the file.
        """
        table, column = self._find_metric(metric)
        if table == "episodes":
            rows = self._read_numbers(table, "step", column)
            rows["train_seconds"] = self._interpolate_seconds(rows["step"])
            if missing_count := rows[column].isna().sum():
                log.warning(
                    "%s: %d of %d episodes have no %s, and are omitted.", self.path, missing_count, len(rows), column
                )
        else:
            rows = self._read_numbers(table, "step", "train_seconds", column)
        rows = rows.dropna(subset=["step", column]).reset_index(drop=True)
        return rows[["step"]].astype(int).assign(seconds=rows["train_seconds"], value=rows[column])

    def score(self, metric: str = "mean_return") -> float:
        """Returns a finished run's scalar score for `metric`.

        For a column of evals.csv it is the best checkpoint's value on fresh episodes, for one of metrics.csv the last
        value, and for one of episodes.csv the mean of the last 100.
        """
        summary = self.summary
        try:
            scores = {"mean_return": summary["best_return"], "train_seconds": summary["train_seconds"]}
            scores |= summary["best_score"]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{self.path / 'summary.json'} is not a run's summary ({error!r}).") from None
        table, column = ("evals", metric) if metric in scores else self._find_metric(metric)
        if table == "evals":
            value = scores.get(column)
            cause = "its best checkpoint was not scored on it" if column not in scores else "some episodes lack it"
            if scores["mean_return"] is None:
                cause = "evaluation was off"
        elif table == "metrics":
            value, cause = self._read_numbers(table, column)[column].dropna().tail(1).mean(), "no row has a value"
        else:
            value = self._read_numbers(table, column)[column].tail(_SCORED_EPISODE_COUNT).mean(skipna=False)
            cause = "no episode ended, or some lack it"
        if not isinstance(value, int | float) or math.isnan(value):
            raise MissingMetricError(self.path, f"has no score for {metric}: {cause}.")
        return float(value)

    def describe(self) -> str:
        """Returns a readable summary of a finished run."""
        summary = self.summary
        text = f"{summary['steps']:,} steps and {summary['updates']:,} updates in {summary['total_seconds']:.1f} s"
        text += f" ({summary['engine']} engine)."
        if summary["best_return"] is not None:
            text += f"\n{_describe_best(summary)}"
        for failure in summary.get("recorder_failures", ()):  # version 0.1.0 has no such key
            text += f"\nThe recorder {failure['recorder']} failed at step {failure['step']:,}: {failure['error']}"
        return f"{text}\n{_describe_time(summary)}\nRun directory: {self.path}"

    def stored_config(self) -> Layer:
        """Returns the config by dotted key. Nothing that it names is imported."""
        file = self.path / "config.yaml"
        return make_layer(str(file), read_yaml(file), self.path)

    def list_metrics(self) -> dict[str, tuple[str, str]]:
        """Maps every name that `curve` accepts to its table and column."""
        names: dict[str, tuple[str, str]] = {}
        for table in _TABLES:
            file = self.path / f"{table}.csv"
            if "step" not in (columns := read_column_names(file)):
                raise UsageError(f"{file} has no column 'step'. Was it saved by another program?")
            for column in columns:
                if column not in _INDEX_COLUMNS:
                    names.setdefault(column, (table, column))
                    names.setdefault(f"{table}:{column}", (table, column))
        return names

    def _find_metric(self, metric: str) -> tuple[str, str]:
        if metric not in (names := self.list_metrics()):
            known = dict.fromkeys(column for _, column in names.values())
            raise MissingMetricError(self.path, f"has no metric '{metric}'. Choose from: {', '.join(known)}.")
        return names[metric]

    def _read_numbers(self, name: str, *columns: str) -> "pd.DataFrame":
        return self._read_table(name, usecols=list(dict.fromkeys(columns)), dtype=float)

    def _interpolate_seconds(self, steps: "pd.Series") -> Any:
        """episodes.csv has no time column, so times are interpolated from metrics.csv."""
        timings = self._read_numbers("metrics", "step", "train_seconds").dropna()
        return np.interp(steps, [0, *timings["step"]], [0, *timings["train_seconds"]])

    def _read_table(self, name: str, **options: Any) -> "pd.DataFrame":
        import pandas as pd  # slow to import, and loading an agent does not need it

        file = self.path / f"{name}.csv"
        with report_read_errors(file):
            return pd.read_csv(file, **options)


def _describe_non_run(path: Path) -> str:
    if (path / "grid.json").is_file():
        example = min(path.glob("runs/*/seed-*/"), default=path / "runs/TASK-AGENT/seed-N")
        return f"it is a comparison. Pass the directory of one of its seeds, such as {example}"
    if (path / "study.json").is_file():
        return f"it is a study, whose trials keep no weights. Create a run with `noisyrl train {path / 'best.yaml'}`"
    return "it has no config.yaml" if path.is_dir() else "it is not a directory"


def _describe_best(summary: dict[str, Any]) -> str:
    if (criterion := summary["best_by"]) is None:
        reason = ", the last, as no evaluation had a value for eval.metric"
    else:
        reason = "" if criterion == _DEFAULT_CRITERION else f", by {criterion['goal']} {criterion['metric']}"
    means = {name: value for name, value in summary["best_score"].items() if name.startswith("mean_")}
    info = {name: value for name, value in means.items() if name not in ("mean_return", "mean_length")}
    values = [f"mean return {summary['best_return']:.6g}"]
    values += [f"{name} {'unknown' if value is None else format(value, '.6g')}" for name, value in info.items()]
    return f"Best checkpoint (step {summary['best_step']:,}{reason}): {', '.join(values)} on fresh episodes."


def _describe_time(summary: dict[str, Any]) -> str:
    collection = ("waiting for workers", "wait") if summary["workers"] else ("collecting", "collect")
    parts = dict([collection, ("learning", "learn"), ("evaluating", "eval"), ("saving", "checkpoint")])
    seconds = {label: summary[f"{key}_seconds"] for label, key in parts.items()}
    if summary.get("build_seconds"):  # absent from older runs, and 0 on the eager engine
        seconds["building graphs"] = summary["build_seconds"]
    text = "Time: " + ", ".join(f"{label} {duration:.1f} s" for label, duration in seconds.items()) + "."
    if summary["workers"] and summary["worker_seconds"]:
        text += f" Workers were busy {min(1, summary['collect_seconds'] / summary['worker_seconds']):.0%} of the time."
    return text


def read_column_names(file: Path) -> list[str]:
    with report_read_errors(file), file.open(encoding="utf-8-sig", newline="") as text:
        return next(filter(None, csv.reader(text)), [])


def is_run_config(file: Path) -> bool:
    """Also tests for a run's files, since many projects have a config.yaml and a checkpoints directory."""
    run_files = ("checkpoints/last.json", "checkpoints/best.json", "episodes.csv")
    return file.name == "config.yaml" and any((file.parent / name).exists() for name in run_files)


def check_output_directory(path: Path, kind: str = "run") -> None:
    """Requires `path` to be a new or empty directory. `kind` names the result in error messages."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. A {kind} needs a new or empty directory.")
    if any(entry.name != _LOCK_FILE and not entry.name.startswith(PARTIAL) for entry in path.glob("*")):
        problem = "is not empty" if kind == "run" else f"is not empty and contains no {kind}"
        is_resumable = kind == "run" and (path / "config.yaml").exists()
        advice = f", or continue with `noisyrl resume {path}`" if is_resumable else ""
        raise UsageError(f"{path} {problem}, and nothing is ever overwritten. Choose another --out{advice}.")


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Makes this process the directory's only writer. The OS releases the lock when the process exits."""
    lock = FileLock(path / _LOCK_FILE, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another process is training in {path}.") from None
    except OSError as error:
        raise UsageError(f"Cannot write in {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
