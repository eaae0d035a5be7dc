"""The data of a figure: each agent's per-seed curves, aligned and aggregated."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from noisyrl.errors import UsageError
from noisyrl.framework.console import make_progress_bar
from noisyrl.framework.reports.curves import format_run_name
from noisyrl.framework.reports.series import (
    POINT_COUNT,
    RETURN_METRICS,
    SIGMA_PREFIX,
    Curve,
    SeedSeries,
    align_curves,
    downsample_curve,
    list_noise_columns,
    make_run_curve,
)
from noisyrl.framework.runs.entries import Entry, read_entries
from noisyrl.framework.runs.run import Run

log = logging.getLogger(__name__)

_AXIS_COLUMNS = {"steps": "step", "step": "step", "seconds": "seconds"}
_KEY_COLUMNS = ["task", "agent", "metric"]
_VALUE_COLUMNS = ["value", "low", "high", "seeds"]


def curve_table(
    *paths: str | os.PathLike[str], metric: str | Sequence[str] = (), by: str = "steps", points: int = POINT_COUNT
) -> pd.DataFrame:
    """Return the table that `plot` draws, and accepts instead of runs. The arguments are those of `plot`.

    Each row is a point: `task`, `agent`, `metric`, `step` or `seconds`, the interquartile mean `value`, its interval
    from `low` to `high`, and the number of `seeds`.
    """
    x = get_axis_column(by)
    return curves_to_table(read_curves(paths, metric, x, points), x)


def read_curves(
    paths: Sequence[str | os.PathLike[str]], metric: str | Sequence[str], x: str, points: int
) -> list[Curve]:
    if not paths:
        raise UsageError("No paths were given; expected a run, a directory of runs or a comparison.")
    entries = read_entries(*paths)
    for entry in entries:
        if entry.status == "failed":
            log.warning("%s failed; its curve is included only up to the failure.", entry.path)
    if len(entries) == 1:
        entries = [replace(entries[0], agent=format_run_name(entries[0].agent, entries[0].seed))]
    return RunLogs(entries).read_curves(metric, x, points)


def get_axis_column(by: str) -> str:
    if by not in _AXIS_COLUMNS:
        raise UsageError(f"by must be steps or seconds, not '{by}'.")
    return _AXIS_COLUMNS[by]


class RunLogs:
    """The CSV logs of a set of runs. Failed and unfinished runs are included up to their last step."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._groups: dict[tuple[str, str], list[Run]] = {}
        for entry in entries:
            if (entry.path / "episodes.csv").is_file():
                self._groups.setdefault((entry.task, entry.agent), []).append(Run(entry.path))
        self._metrics = {run: run.list_metrics() for runs in self._groups.values() for run in runs}
        self._run_ends: dict[tuple[Run, str], float] = {}
        self.tasks = list(dict.fromkeys(task for task, _ in self._groups))
        self.metrics = list(dict.fromkeys(name for names in self._metrics.values() for name in names))

    def list_overview_metrics(self) -> list[str]:
        return [name for name in RETURN_METRICS if name in self.metrics] + list_noise_columns(self.metrics)

    def read_curves(self, metric: str | Sequence[str], x: str, points: int = POINT_COUNT) -> list[Curve]:
        """Keeps only one run's rows in memory at a time."""
        if points < 2:
            raise UsageError(f"points must be at least 2, not {points}.")
        if not self._groups:
            raise UsageError("No curves to plot: no run has started training.")
        metrics = resolve_metrics(metric, self.metrics) or self._list_default_metrics()
        items = [
            (*group, name) for task in self.tasks for name in metrics for group in self._groups if group[0] == task
        ]
        curves = []
        for task, agent, name in track_progress(items, "Reading curves"):
            runs = [run for run in self._groups[task, agent] if name in self._metrics[run]]
            if runs and len(self._metrics) == 1:
                curves.append(_read_run_curve(task, agent, name, runs[0], x, points))
            elif runs:
                seed_series = [self._read_series(run, name, x, points) for run in runs]
                curves.append(_aggregate_seeds(task, agent, name, seed_series, points))
        return curves

    def _list_default_metrics(self) -> list[str]:
        if len(self.tasks) == 1:
            return self.list_overview_metrics()
        is_evaluated = all(any(len(run.evals) for run in runs) for runs in self._groups.values())
        return ["mean_return" if is_evaluated else "return"]

    def _read_series(self, run: Run, metric: str, x: str, points: int) -> SeedSeries:
        if (run, x) not in self._run_ends:
            self._run_ends[run, x] = run.curve("metrics:train_seconds")[x].to_numpy().max(initial=0)
        rows = run.curve(metric)
        x_values = rows[x].to_numpy(float)
        end = x_values.max(initial=self._run_ends[run, x])
        return SeedSeries(*downsample_curve(x_values, rows["value"].to_numpy(), points), end)


def track_progress[Item](items: Sequence[Item], description: str) -> Iterable[Item]:
    """Yield `items`, with a progress bar if stderr is a terminal."""
    with make_progress_bar(transient=True) as bar:
        yield from bar.track(items, description=description)


def resolve_metrics(metric: str | Sequence[str], available: Sequence[str]) -> list[str]:
    """Validate metric names and expand the groups `sigma` and `noise` to their columns."""
    noise = list_noise_columns(available)
    families = {"sigma": [name for name in noise if name.startswith(SIGMA_PREFIX)], "noise": noise}
    resolved = []
    for name in [metric] if isinstance(metric, str) else metric:
        if name not in available and name not in families:
            unqualified = [column for column in available if column.partition(":")[2] not in available]
            raise UsageError(f"There is no metric '{name}'. Choose from: {', '.join(unqualified)}.")
        if name not in available and not families[name]:
            raise UsageError(f"There is no metric '{name}': no run logged parameter noise.")
        resolved += [name] if name in available else families[name]
    return list(dict.fromkeys(resolved))


def _read_run_curve(task: str, agent: str, metric: str, run: Run, x: str, points: int) -> Curve:
    """A single run has no confidence interval, so its band is the range of the evaluation returns."""
    rows, band = run.curve(metric), None
    if metric == "mean_return":
        low, high = (run.curve(f"{edge}_return")["value"].reindex(rows.index).to_numpy() for edge in ("min", "max"))
        band = low, high
    return make_run_curve(task, agent, metric, rows[x].to_numpy(float), rows["value"].to_numpy(), band, points)


def _aggregate_seeds(task: str, agent: str, metric: str, seed_series: Sequence[SeedSeries], points: int) -> Curve:
    from noisyrl.framework.reports.statistics import compute_iqm, compute_iqm_interval  # scipy is slow to import

    seed_series = [series for series in seed_series if len(series.x)]
    if not seed_series:
        return make_run_curve(task, agent, metric, np.empty(0), np.empty(0))
    x, values = align_curves(seed_series, points)
    seed_counts = np.sum(~np.isnan(values), axis=0)
    return Curve(task, agent, metric, x, compute_iqm(values), *compute_iqm_interval(values), seed_counts)


def curves_to_table(curves: Sequence[Curve], x: str) -> pd.DataFrame:
    table = pd.concat([pd.DataFrame(vars(curve)) for curve in curves], ignore_index=True)
    table = table.rename(columns={"x": x}).astype({"seeds": int})
    table = table.round({"step": 0, "seconds": 4}).drop_duplicates([*_KEY_COLUMNS, x], ignore_index=True)
    return table.astype({"step": int}) if x == "step" else table


def table_to_curves(table: pd.DataFrame, origin: str = "The table") -> tuple[list[Curve], str]:
    """Return the curves and the name of their x column."""
    x = "seconds" if "seconds" in table and "step" not in table else "step"
    if missing := [name for name in (*_KEY_COLUMNS, x, *_VALUE_COLUMNS) if name not in table]:
        raise UsageError(
            f"{origin} is not a table of curves: it has no column {', '.join(missing)}. Its header is {list(table)}."
        )
    table = table.astype(object).mask(table.isin([""])).dropna(how="all")
    if table.empty or table[[*_KEY_COLUMNS, x, "seeds"]].isna().any(axis=None):
        raise UsageError(f"{origin} must have at least one row, and no empty task, agent, metric, {x} or seeds.")
    try:
        table = table.astype(dict.fromkeys(_KEY_COLUMNS, str) | dict.fromkeys((x, *_VALUE_COLUMNS), float))
    except ValueError as error:
        raise UsageError(f"{origin} has a non-numeric value in a numeric column: {error}.") from None
    if table.duplicated([*_KEY_COLUMNS, x]).any():
        raise UsageError(f"{origin} has duplicate (task, agent, metric, {x}) rows. Give each agent a unique name.")
    if not np.isfinite(table[[x, "value", "seeds"]].to_numpy()).all():
        raise UsageError(f"{origin} has a point whose {x}, value or seeds is not a finite number.")
    return [
        Curve(str(task), str(agent), str(metric), *rows.sort_values(x)[[x, *_VALUE_COLUMNS]].to_numpy().T)
        for (task, agent, metric), rows in table.groupby(_KEY_COLUMNS, sort=False)
    ], x
