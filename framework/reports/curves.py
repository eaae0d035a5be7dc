"""Writes a run's curves.png. Imports neither pandas nor scipy, which would noticeably slow a short run."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from noisyrl.errors import UsageError
from noisyrl.framework.reports.drawing import draw_curves
from noisyrl.framework.reports.series import Curve, FloatArray, list_noise_columns, make_run_curve
from noisyrl.framework.reports.style import IMAGE_SUFFIXES, save_figure
from noisyrl.framework.runs.output_file import require_output_file
from noisyrl.framework.runs.run import Run, read_column_names


def save_curves(run: Run, file: Path) -> None:
    require_output_file(file, IMAGE_SUFFIXES)
    figure = draw_curves(_read_curves(run))
    width, height = figure.get_size_inches()
    figure.set_layout_engine(None)  # one row of panels: fixed margins avoid a layout pass
    figure.subplots_adjust(0.8 / width, 0.45 / height, 1 - 0.15 / width, 1 - 0.3 / height, wspace=0.3)
    save_figure(figure, file, dpi=120)


def format_run_name(agent: object, seed: object) -> str:
    return f"{agent} (seed {seed})"


def _read_curves(run: Run) -> list[Curve]:
    config = run.stored_config().values
    names = str(config.get("env.id")), format_run_name(config.get("algo.name"), config.get("train.seed"))
    step, mean, low, high = _read_columns(run.path / "evals.csv", ["mean_return", "min_return", "max_return"])
    episode_steps, returns = _read_columns(run.path / "episodes.csv", ["return"], allow_empty_cells=False)
    curves = [
        make_run_curve(*names, "mean_return", step, mean, (low, high)),
        make_run_curve(*names, "return", episode_steps, returns),
    ]
    noise = list_noise_columns(read_column_names(run.path / "metrics.csv"))
    step, *values = _read_columns(run.path / "metrics.csv", noise)
    return curves + [make_run_curve(*names, name, step, value) for name, value in zip(noise, values, strict=True)]


def _read_columns(file: Path, columns: Sequence[str], allow_empty_cells: bool = True) -> list[FloatArray]:
    """Return the `step` column, then `columns`. `allow_empty_cells` is several times slower."""
    try:
        indices = list(map(read_column_names(file).index, ["step", *columns]))
        converter = (lambda text: float(text or "nan")) if allow_empty_cells else None
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # NumPy warns if there are no rows
            table = np.loadtxt(
                file, delimiter=",", skiprows=1, usecols=indices, converters=converter, ndmin=2, encoding="utf-8"
            )
    except ValueError as error:
        raise UsageError(f"Cannot parse {file}; another program may have modified it: {error}") from None
    return list(table.T)
