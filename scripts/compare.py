import os
from pathlib import Path
from typing import Literal

import noisyrl
from noisyrl.errors import RunError, UsageError
from noisyrl.scripts.cli import run_command


def command(
    source: str,
    /,
    *more: str,
    seeds: int = 10,
    first_seed: int = 0,
    sweep: list[str] | None = None,
    out: Path | None = None,
    jobs: int | None = None,
    address: str | None = None,
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
    threshold: list[str] | None = None,
    bounds: Path | None = None,
    clips: int = 0,
    trust: bool = False,
) -> None:
    """Train agents over several seeds, and test which is better.

    Run it again to resume after an interruption, or to add seeds or agents. The stored metric, goal, threshold
    and bounds apply unless they are given. The exit status is 1 if a run has failed.

    Example: `noisyrl compare cartpole/dqn cartpole/noisy_dqn --seeds 10 --out runs/noise`

    Args:
        source: A preset, an algorithm's name or a YAML file to train, a directory of runs, or a saved runs.csv.
        more: More sources, and settings for every agent as key=value.
        seeds: The number of runs per agent and task.
        first_seed: The first of the consecutive seeds.
        sweep: Values to try, as `algo.lr=1e-3,3e-4` or `'algo.hidden=[64],[64,64]'`. Repeat it for every combination.
        out: A new or empty directory, or a comparison to extend. The default is named after the sources, under runs/.
            If it is omitted and no run needs training, nothing is written.
        jobs: The maximum number of concurrent runs. The default depends on the available cores and memory.
        address: The host:port of a Ray cluster to train on.
        metric: The column to compare. The default is mean_return.
        goal: Whether a higher or a lower metric is better. The default is max, or the runs' eval.goal for their
            eval.metric.
        threshold: Steps and seconds are counted until the metric reaches this: a number, or TASK=NUMBER for each task.
            The default is Gymnasium's reward threshold.
        bounds: A YAML file with `TASK: [low, high]` lines, to normalise scores by. The default is each task's extremes.
        clips: The maximum number of video clips to record for the report.
        trust: Allow an untrusted run to import code and read environment variables, if a source is or extends its
            config.yaml.
    """
    arguments = source, *more
    # A directory can be named lr=0.1, and an override can exceed the maximum path length.
    overrides = [argument for argument in arguments if "=" in argument and not os.path.exists(argument)]  # noqa: PTH110
    comparison = noisyrl.compare(
        *(argument for argument in arguments if argument not in overrides),
        overrides=overrides,
        sweep=sweep,
        seeds=seeds,
        first_seed=first_seed,
        out=out,
        jobs=jobs,
        address=address,
        metric=metric,
        goal=goal,
        threshold=_parse_thresholds(threshold) if threshold else None,
        bounds=bounds,
        clips=clips,
        trust=trust,
    )
    print(comparison.describe())
    if failed_count := (comparison.runs["status"] == "failed").sum():
        raise RunError(f"{failed_count} of {len(comparison.runs)} runs failed.")


def _parse_thresholds(arguments: list[str]) -> float | dict[str, float]:
    try:
        by_task = {task: float(number) for task, _, number in (argument.rpartition("=") for argument in arguments)}
        if len(by_task) < len(arguments) or ("" in by_task and len(by_task) > 1):
            raise ValueError
    except ValueError:
        raise UsageError(
            f"--threshold takes one number, or TASK=NUMBER for each task, not {' '.join(arguments)}."
        ) from None
    return by_task.get("", by_task)


if __name__ == "__main__":
    run_command("compare")
