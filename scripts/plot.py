from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from noisyrl.errors import UsageError
from noisyrl.scripts.cli import run_command


def command(
    path: Path,
    /,
    *more_paths: Path,
    out: Path | None = None,
    metric: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    by: Literal["steps", "seconds"] | None = None,
    points: int | None = None,
    width: float | None = None,
    height: float | None = None,
    title: str | None = None,
    table: Path | None = None,
) -> None:
    """Plot learning curves: each agent's interquartile mean over its seeds, with a 95% band.

    Example: `noisyrl plot runs/plain runs/noisy --metric mean_return --width 3.25 --out curves.pdf`

    Args:
        path: A run, a directory of runs or a comparison. Or a CSV file that --table wrote.
        more_paths: More paths to plot in the same figure.
        out: A .png, .svg or .pdf file. The default is curves.png, inside PATH if it is the only path.
        metric: A column of the runs' CSV files, sigma (each layer's noise scale) or noise (all noise metrics). Repeat
            it for more. The default is returns and noise on one task, and the evaluation return on several.
        by: The horizontal axis. The default is steps.
        points: The maximum points per line, 50 by default. Denser values are averaged.
        width: The figure's width in inches, such as 3.25 for a column of a paper. Text stays at 8 points.
        height: The figure's height in inches.
        title: The figure's title. An empty string omits it.
        table: A .csv file to write the plotted values to, from which the figure can be reproduced.
    """
    from noisyrl.framework.reports.plotting import is_table, plot

    base_path = Path() if more_paths else path.expanduser()
    file = out or (base_path.with_suffix(".png") if is_table(base_path) else base_path / "curves.png")
    if out is None and not file.parent.is_dir():
        raise UsageError(f"{path} is not a run: it is not a directory.")
    plot(
        path,
        *more_paths,
        metric=metric,
        by=by,
        points=points,
        width=width,
        height=height,
        title=title,
        out=file,
        table=table,
    )
    print(file)


if __name__ == "__main__":
    run_command("plot")
