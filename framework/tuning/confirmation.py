"""Compares the best trial with the source config on held-out seeds."""

import logging
import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.config.resolve import to_yaml
from noisyrl.framework.config.schema import Config
from noisyrl.framework.experiments.compare import compare
from noisyrl.framework.processes.jobs import Job
from noisyrl.framework.processes.pool import ProcessPool
from noisyrl.framework.reports.comparison import Comparison
from noisyrl.framework.runs import manifest
from noisyrl.framework.runs.entries import Entry, read_entries
from noisyrl.framework.runs.run import Run
from noisyrl.framework.tuning.budget import Budget, BudgetTimeout
from noisyrl.framework.tuning.objective import Objective
from noisyrl.framework.tuning.plan import TrialPlan
from noisyrl.framework.tuning.study import Trial

log = logging.getLogger(__name__)

SOURCE, TUNED = "source", "tuned"


def confirm_trial(
    plan: TrialPlan, best_trial: Trial, seeds: range, directory: Path, budget: Budget, progress: bool
) -> Comparison:
    """Raises `BudgetTimeout` at the deadline. A later call resumes the comparison."""
    budget.check_deadline()
    configs = {SOURCE: plan.resolve_config(Trial(0, {})), TUNED: plan.resolve_config(best_trial)}
    try:
        _train_until_deadline(budget, configs, plan, seeds, directory, progress)
    except BudgetTimeout:
        # Ignore the timeout if all runs have ended and only the report is missing.
        entries = _read_seed_entries(directory, seeds) if (directory / manifest.FILE).exists() else []
        if sum(entry.status != "unfinished" for entry in entries) < 2 * len(seeds):
            raise
    total_steps = configs[SOURCE].train.total_steps
    rows = [_make_row(entry, plan.objective, total_steps) for entry in _read_seed_entries(directory, seeds)]
    comparison = Comparison(pd.DataFrame(rows), str(plan.objective), plan.objective.goal)
    comparison.save(directory / "objective")
    return comparison


def format_verdict(comparison: Comparison, seeds: range) -> str:
    seeds_text = f"on {len(seeds)} fresh seed{'s' * (len(seeds) > 1)}"
    return {
        TUNED: f"Tuning helped: the winner is better than the source's settings {seeds_text}.",
        SOURCE: f"Tuning did not help: the winner is worse than the source's settings {seeds_text}. Keep the source's.",
        "": f"Tuning did not demonstrably help: the winner cannot be told from the source's settings {seeds_text}.",
    }[comparison.pairs["better"].iloc[0]]


def _train_until_deadline(
    budget: Budget, configs: dict[str, Config], plan: TrialPlan, seeds: range, directory: Path, progress: bool
) -> None:
    """Runs `compare` as a pool job, so that closing the pool stops it."""
    metric = plan.objective.metric
    with tempfile.TemporaryDirectory(prefix="noisyrl-") as temporary_directory, ProcessPool(1) as pool:
        files = [Path(temporary_directory, f"{name}.yaml") for name in configs]
        for file, config in zip(files, configs.values(), strict=True):
            file.write_text(to_yaml(config), encoding="utf-8")
        train = partial(
            compare,
            seeds=len(seeds),
            first_seed=seeds[0],
            out=directory,
            jobs=budget.job_count,
            metric=metric if metric in plan.columns or ":" in metric else f"metrics:{metric}",  # skips the typo check
            goal=plan.objective.goal,
            progress=progress,
        )
        pool.submit(Job(None, train, tuple(files), uses_ray=configs[SOURCE].runtime.workers > 0))
        (result,) = pool.iterate_results(budget.check_deadline)
    for warning in result.warnings:
        log.warning("%s", warning)
    if result.error:
        raise (UsageError if result.is_usage_error else RunError)(f"The confirmation failed: {result.error}")


def _read_seed_entries(directory: Path, seeds: range) -> list[Entry]:
    return [entry for entry in read_entries(directory) if entry.seed in seeds]


def _make_row(entry: Entry, objective: Objective, total_steps: int) -> dict[str, object]:
    score = math.nan
    if entry.status == "finished":
        try:
            score = objective.evaluate_run(Run(entry.path), total_steps)
        except UsageError as error:
            entry = replace(entry, error=str(error))
    # Use one task name, even if the search changed `env.kwargs`.
    row = {"task": entry.settings["env.id"], "score": score}
    return row | {name: getattr(entry, name) for name in ("agent", "seed", "status", "error")}
