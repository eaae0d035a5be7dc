from pathlib import Path
from typing import Literal

from noisyrl.scripts.cli import run_command


def command(
    directory: Path,
    /,
    *,
    out: Path | None = None,
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
    threshold: float | None = None,
    clips: int = 4,
    trust: bool = False,
) -> None:
    """Write a self-contained HTML report on a run or a comparison.

    Example: `noisyrl report runs/first`

    Args:
        directory: A run, a directory of runs or a comparison.
        out: An .html file. The default is report.html in DIRECTORY.
        metric: The column to report. The default is the comparison's metric, or else mean_return.
        goal: Whether a higher or a lower value of the metric is better.
        threshold: Steps and seconds are counted until the metric reaches this value.
        clips: The maximum number of video clips to record. 0 disables them.
        trust: Allow an untrusted run to import code, which recording its clips requires.
    """
    from noisyrl.framework.reports.page import report

    print(report(directory, out=out, metric=metric, goal=goal, threshold=threshold, clips=clips, trust=trust))


if __name__ == "__main__":
    run_command("report")
