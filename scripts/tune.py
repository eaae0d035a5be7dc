from pathlib import Path
from time import monotonic
from typing import Annotated, Literal

from cyclopts import Parameter

import noisyrl
from noisyrl.scripts.cli import run_command


def command(
    source: str,
    /,
    *overrides: str,
    out: Path,
    trials: int | None = None,
    minutes: float | None = None,
    seeds: int = 2,
    confirm: int = 6,
    search: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    space: Path | None = None,
    only: bool = False,
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
    objective: Literal["area", "score"] = "area",
    no_pruning: bool = False,
    jobs: int | None = None,
    trust: bool = False,
) -> None:
    """Search for better settings, and confirm the best on held-out seeds.

    Example: `noisyrl tune cartpole/dqn --minutes 10 --search algo.lr=log:1e-4..1e-2 --out runs/tuned`

    Args:
        source: A preset, an algorithm's name, or a YAML file. Its settings are trial 0.
        overrides: Settings to fix, each as key=value. These keys are not searched.
        out: The study directory, where best.yaml is written. Repeating the command resumes the study.
        trials: The total number of trials in the study. The default is 40, or no limit with --minutes.
        minutes: The time limit of this command, including confirmation.
        seeds: The number of runs per trial.
        confirm: The number of held-out seeds on which the best trial is compared with SOURCE. 0 skips confirmation.
        search: KEY=RANGE, where RANGE is 1..5, log:1e-4..1e-2, choices such as 1,3,5, or null. May be repeated.
        space: A YAML file of KEY: RANGE lines.
        only: Search only the keys of --search and --space, and not the algorithm's default search space.
        metric: A column of the run's CSV files. The default is eval.metric.
        goal: Whether a higher or a lower metric is better. The default is eval.goal for eval.metric, and else max.
        objective: area is the metric's mean over the whole run, and score is its value for the finished run.
        no_pruning: Run every trial to completion.
        jobs: The maximum number of concurrent trials. The default depends on the available cores and memory.
        trust: Allow an untrusted run to import code and read environment variables, if SOURCE is or extends its
            config.yaml.
    """
    start_time = monotonic()  # before torch is imported
    tuning = noisyrl.tune(
        source,
        overrides,
        out,
        trials=trials,
        minutes=minutes,
        seeds=seeds,
        confirm=confirm,
        search=search or (),
        space=space,
        only=only,
        metric=metric,
        goal=goal,
        objective=objective,
        pruning=not no_pruning,
        jobs=jobs,
        trust=trust,
        start_time=start_time,
    )
    print(tuning.describe())


if __name__ == "__main__":
    run_command("tune")
