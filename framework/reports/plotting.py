"""`noisyrl.plot`: a figure of runs, or of a saved table of their curves."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from noisyrl.errors import UsageError
from noisyrl.framework.reports.curve_table import (
    curves_to_table,
    get_axis_column,
    read_curves,
    resolve_metrics,
    table_to_curves,
)
from noisyrl.framework.reports.drawing import draw_curves
from noisyrl.framework.reports.series import POINT_COUNT, Curve
from noisyrl.framework.reports.style import IMAGE_SUFFIXES, save_figure
from noisyrl.framework.reports.tables import format_csv, read_csv
from noisyrl.framework.runs.files import write_text
from noisyrl.framework.runs.output_file import require_output_file
from noisyrl.framework.runs.run import read_column_names

StrPath = str | os.PathLike[str]

_INCH_LIMITS = (1.5, 40)
_DPI = 200


def plot(
    *paths: StrPath | pd.DataFrame,
    metric: str | Sequence[str] = (),
    by: str | None = None,
    points: int | None = None,
    width: float | None = None,
    height: float | None = None,
    title: str | None = None,
    out: StrPath | None = None,
    table: StrPath | None = None,
) -> Figure:
    """Plot each agent's interquartile mean over seeds with a 95% band, in one panel per task and metric.

    Args:
        paths: runs, directories of runs or comparisons; or curve tables: DataFrames from `curve_table`, or CSV files.
        metric: columns of the runs' CSV files, `sigma` for each layer's noise scale, or `noise` for all noise metrics.
        by: steps (the default) or seconds.
        points: the maximum number of points per line, 50 by default. Denser values are averaged.
        width, height: of the whole figure, in inches. The font size stays at 8 points.
        title: an empty string omits the title.
        out: a .png, .svg or .pdf file to write.
        table: a .csv file to write the plotted numbers to.
    """
    for name, inches in (("width", width), ("height", height)):
        if inches is not None and not _INCH_LIMITS[0] <= inches <= _INCH_LIMITS[1]:
            raise UsageError(f"{name} must be from {_INCH_LIMITS[0]} to {_INCH_LIMITS[1]} inches, not {inches:g}.")
    image_file, table_file = (None if file is None else Path(file).expanduser() for file in (out, table))
    if image_file:
        require_output_file(image_file, IMAGE_SUFFIXES)
    if table_file:
        require_output_file(table_file, (".csv",))
        if table_file.exists() and read_column_names(table_file)[:3] != ["task", "agent", "metric"]:
            raise UsageError(f"{table_file} is not a table of curves and would be lost. Choose another --table.")
    input_paths = [Path(path).expanduser() for path in paths if not isinstance(path, pd.DataFrame)]
    directories = [path for path in input_paths if not is_table(path)]
    if len(directories) == len(paths):
        x = get_axis_column(by or "steps")
        curves = read_curves(directories, metric, x, POINT_COUNT if points is None else points)
    elif directories:
        raise UsageError("paths must be either runs or tables of curves, not both. --table saves runs as a table.")
    elif points is not None:
        raise UsageError(f"points={points} requires runs: a table of curves cannot be resampled.")
    elif table_file and table_file.resolve() in [path.resolve() for path in input_paths]:
        raise UsageError(f"{table_file} is both an input and an output. Choose another --table.")
    else:
        curves, x = _load_table_curves(paths, metric, by)
    figure = draw_curves(curves, x, width, height, title)
    if image_file:
        save_figure(figure, image_file, _DPI)
    if table_file:
        rows = curves_to_table(curves, x)
        rounded = rows[["value", "low", "high"]].map(lambda number: float(f"{number:.6g}"))
        write_text(table_file, format_csv(rows.assign(**rounded)))
    return figure


def is_table(path: Path) -> bool:
    return path.suffix.lower() == ".csv" and not path.is_dir()


def _load_table_curves(
    sources: Sequence[StrPath | pd.DataFrame], metric: str | Sequence[str], by: str | None
) -> tuple[list[Curve], str]:
    tables = [
        table_to_curves(source)
        if isinstance(source, pd.DataFrame)
        else table_to_curves(read_csv(Path(source).expanduser()), os.fspath(source))
        for source in sources
    ]
    curves, x = [curve for table_curves, _ in tables for curve in table_curves], get_axis_column(by or tables[0][1])
    if any(axis != x for _, axis in tables):
        raise UsageError(f"A table has no column '{x}'. by must match the table's x axis: steps or seconds.")
    if len({(curve.task, curve.agent, curve.metric) for curve in curves}) < len(curves):
        raise UsageError("Two tables have the same curve (task, agent, metric). Give each agent a unique name.")
    if metrics := resolve_metrics(metric, list(dict.fromkeys(curve.metric for curve in curves))):
        curves = [curve for curve in curves if curve.metric in metrics]
    return curves, x
