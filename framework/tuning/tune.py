"""`noisyrl.tune`: searches hyperparameters, confirms the best trial, and writes its config."""

import logging
import math
import os
from collections import Counter
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from noisyrl.errors import RunError, UsageError, require_count
from noisyrl.extras import require_extra
from noisyrl.framework.config.columns import list_evaluation_columns
from noisyrl.framework.config.layers import Overrides, make_override_layer, make_source_layers
from noisyrl.framework.config.resolve import resolve_config
from noisyrl.framework.config.schema import Config
from noisyrl.framework.experiments.cells import Cell
from noisyrl.framework.experiments.plans import make_plan
from noisyrl.framework.processes.pool import count_parallel_jobs
from noisyrl.framework.reports.comparison import Comparison
from noisyrl.framework.runs.run import lock_directory
from noisyrl.framework.runs.trust import require_trusted_sources
from noisyrl.framework.tuning import confirmation
from noisyrl.framework.tuning.budget import Budget, BudgetTimeout
from noisyrl.framework.tuning.objective import Objective
from noisyrl.framework.tuning.plan import TrialPlan
from noisyrl.framework.tuning.result import Tuning, write_best_config, write_figure, write_trials
from noisyrl.framework.tuning.space import Space, build_space, read_searches
from noisyrl.framework.tuning.study import Study, Trial, check_study_directory

log = logging.getLogger(__name__)

_DEFAULT_TRIAL_COUNT = 40
_MAX_COUNT = 100_000
_MAX_LISTED_ERRORS = 5


def tune(
    source: str | os.PathLike[str],
    overrides: Overrides | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    seeds: int = 2,
    confirm: int = 6,
    search: Overrides = (),
    space: str | os.PathLike[str] | None = None,
    only: bool = False,
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
    objective: Literal["area", "score"] = "area",
    pruning: bool = True,
    jobs: int | None = None,
    progress: bool = True,
    trust: bool = False,
    start_time: float | None = None,
) -> Tuning:
    """Runs the remaining trials of the study in `out`, and returns its result.

    Args:
        source: a preset, an algorithm's name, or a YAML file. Trial 0 uses its settings unchanged.
        overrides: settings to fix, as for `train`. These keys are not searched.
        out: a new or empty directory, or an existing study to resume.
        trials: the study's total trial count. The default is 40, or no limit with `minutes`.
        minutes: the time limit of this call, including the confirmation.
        seeds: runs per trial, with consecutive seeds from `train.seed`.
        confirm: the number of held-out seeds on which the best trial is compared with the source. 0 disables this.
        search: `{"algo.lr": "log:1e-4..1e-2", "algo.n_step": [1, 3], "algo.hidden": None}`, or `["KEY=RANGE"]`.
        space: a YAML file of such ranges.
        only: search only the keys of `search` and `space`.
        metric, goal: a CSV column of the run, and max or min. The defaults are `eval.metric` and `eval.goal`.
        objective: `area` is the metric's mean over the whole run, and `score` is `Run.score`.
        pruning: stop trials with poor intermediate values.
        jobs: the number of parallel trials. The default depends on the available cores and memory.
        progress: log each trial as it ends.
        trust: allow importing the code of another user's run, if `source` is or extends that run's config.yaml.
        start_time: the `time.monotonic()` from which `minutes` counts. The default is now.
    """
    start_time = monotonic() if start_time is None else start_time
    require_extra("Tuning", "tune", "optuna")
    from noisyrl.framework.tuning.search import Search  # it imports Optuna

    require_count("seeds", seeds, 1, _MAX_COUNT)
    require_count("confirm", confirm, 0, _MAX_COUNT)
    for option, count in {"trials": trials, "jobs": jobs}.items():
        if count is not None:
            require_count(option, count, 1, _MAX_COUNT)
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise UsageError(f"--minutes must be a number above 0, not {minutes!r}.")
    if out is None:
        raise UsageError("tune requires `out`, the study's output directory.")
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"source must be a preset, an algorithm name or a YAML file, not {type(source).__name__}.")
    directory = Path(out).expanduser()
    check_study_directory(directory)
    layers = [*make_source_layers(source), make_override_layer(overrides or ())]
    if not trust:
        require_trusted_sources(layers)
    search_space = build_space(layers, read_searches(search, space), only)
    config = resolve_config(layers)
    first_seed = config.train.seed
    trial_objective = _make_objective(config, metric, goal, objective)
    run_plan = make_plan(Cell("", os.fspath(source), {}, layers), first_seed)
    plan = TrialPlan(layers, trial_objective, list(range(first_seed, first_seed + seeds)), run_plan.columns)
    held_out_seeds = range(first_seed + seeds, first_seed + seeds + confirm)
    identity = run_plan.settings | vars(plan.objective) | {"seeds": plan.seeds}
    identity |= {f"the range of {key}": str(key_range) for key, key_range in search_space.ranges.items()}
    budget = Budget(
        trials or (math.inf if minutes else _DEFAULT_TRIAL_COUNT),
        60 * minutes if minutes else math.inf,
        jobs or count_parallel_jobs(run_plan.core_count, run_plan.required_bytes),
        2 * confirm,
        start_time,
    )
    with lock_directory(directory):
        study = Study.open(directory, identity, run_plan.sources)
        study.write()
        if progress:
            _log_study_start(study, plan, search_space, budget, config)
        try:
            Search(study, plan, search_space, budget, progress).run(pruning)
        except (KeyboardInterrupt, SystemExit):
            log.warning("Stopped after %d trials. Repeat the command to resume.", len(study.trials))
            raise
        finally:
            frame = write_trials(study, search_space)
        best = _require_best_trial(study, plan.objective)
        figure = write_figure(study, search_space, plan.objective, frame, best)
        write_best_config(study, plan, best, "Not confirmed.")  # in case the confirmation is interrupted
        comparison, verdict = _run_confirmation(study, plan, best, held_out_seeds, budget, progress)
        file = write_best_config(study, plan, best, verdict)
    return Tuning(frame, file, best.number, best.values, comparison, verdict, figure, plan.objective)


def _make_objective(config: Config, metric: str | None, goal: Any, kind: Any) -> Objective:
    metric = metric or config.eval.metric
    goal = goal or (config.eval.goal if metric == config.eval.metric else "max")
    if goal not in ("max", "min"):
        raise UsageError(f"--goal must be max or min, not {goal!r}.")
    if kind not in ("area", "score"):
        raise UsageError(f"--objective must be area or score, not {kind!r}.")
    if metric in list_evaluation_columns(config) and not config.eval.episodes:
        raise UsageError(f"With eval.episodes=0 there is no {metric} to tune for. Try --metric return.")
    return Objective(metric, goal, kind)


def _log_study_start(study: Study, plan: TrialPlan, space: Space, budget: Budget, config: Config) -> None:
    log.info(
        "Tuning %s on %s for the %s %s, in %s (seeds per trial: %d, parallel trials: %d)",
        *(config.algo.name, config.env.id, "highest" if plan.objective.goal == "max" else "lowest", plan.objective),
        *(study.directory, len(plan.seeds), budget.job_count),
    )
    for key, key_range in space.ranges.items():
        log.info("  %s=%s", key, key_range)
    if study.trials:
        log.info("Trials so far: %d.", len(study.trials))


def _require_best_trial(study: Study, objective: Objective) -> Trial:
    if best := study.find_best_trial(objective):
        return best
    if not study.trials:
        raise RunError("No trial ended within the time limit. Increase --minutes or reduce train.total_steps.")
    errors = Counter(trial.error for trial in study.trials).most_common(_MAX_LISTED_ERRORS)
    lines = "".join(f"\n  {count} x {error}" for error, count in errors)
    raise RunError(
        f"All {len(study.trials)} trials failed. {study.directory / 'trials.csv'} has their settings.{lines}"
    )


def _run_confirmation(
    study: Study, plan: TrialPlan, best: Trial, seeds: range, budget: Budget, progress: bool
) -> tuple[Comparison | None, str]:
    if best.number == 0:
        return None, "Tuning did not help: no trial beat the source's own settings."
    if not seeds:
        return None, "Not confirmed, so the best trial's improvement may be noise."
    if progress:
        log.info("Confirming trial %d against the source, on seeds %d to %d.", best.number, seeds[0], seeds[-1])
    directory = study.directory / "confirmation" / f"trial-{best.number}"
    try:
        comparison = confirmation.confirm_trial(plan, best, seeds, directory, budget, progress)
    except BudgetTimeout:
        return None, (
            "Not confirmed within the time limit, so the best trial's improvement may be noise. "
            f"To finish, repeat the command with --trials {len(study.trials)} and no --minutes."
        )
    return comparison, confirmation.format_verdict(comparison, seeds)
