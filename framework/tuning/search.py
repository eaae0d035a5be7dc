"""Submits trials to a process pool until the budget is exhausted."""

import itertools
import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from time import monotonic

import numpy as np

from noisyrl.errors import UsageError
from noisyrl.framework.processes.jobs import Job, JobResult
from noisyrl.framework.processes.pool import ProcessPool
from noisyrl.framework.reports.text import replace_unprintable
from noisyrl.framework.runs.identity import format_qualified_name
from noisyrl.framework.tuning.budget import Budget, BudgetTimeout
from noisyrl.framework.tuning.optuna_adapter import propose_values
from noisyrl.framework.tuning.plan import TrialPlan
from noisyrl.framework.tuning.space import Space
from noisyrl.framework.tuning.study import Study, Trial
from noisyrl.framework.tuning.trial import REPORTS_PER_RUN, run_trial

log = logging.getLogger(__name__)

_MAX_INITIAL_FAILURES = 20  # the search stops if this many trials have ended and all failed


class Search:
    """Records only trials that ended. The next call proposes a cancelled trial again."""

    def __init__(self, study: Study, plan: TrialPlan, space: Space, budget: Budget, progress: bool) -> None:
        self._study, self._plan, self._space, self._budget = study, plan, space, budget
        self._log_progress = log.info if progress else log.debug
        self._source = plan.resolve_config(Trial(0, {}))
        self._trials_directory = study.directory / ".trials"
        self._running: dict[int, tuple[Trial, float]] = {}  # trial number -> (trial, start time)
        self._logged_warnings: set[str] = set()
        self._is_exhausted = False

    def run(self, prune: bool) -> None:
        shutil.rmtree(self._trials_directory, ignore_errors=True)  # left by a killed call
        try:
            with suppress(BudgetTimeout), ProcessPool(self._budget.job_count) as pool:
                self._submit_trials(pool, prune)
                for result in pool.iterate_results(self._check_deadline):
                    self._record_result(result)
                    self._submit_trials(pool, prune)
        finally:
            shutil.rmtree(self._trials_directory, ignore_errors=True)
        if self._running:
            self._log_progress(f"The search reached its time limit. Cancelled trials: {len(self._running)}.")
        elif self._is_exhausted:
            self._log_progress("Every combination in the space has been tried.")

    def _submit_trials(self, pool: ProcessPool, prune: bool) -> None:
        while len(self._running) < pool.max_job_count and (trial := self._create_next_trial()):
            self._running[trial.number] = trial, monotonic()
            reference_trials = self._study.trials if prune and trial.number else []
            arguments = self._plan, trial, reference_trials, self._trials_directory / str(trial.number)
            pool.submit(Job(trial.number, run_trial, arguments, uses_ray=self._source.runtime.workers > 0))

    def _create_next_trial(self) -> Trial | None:
        ended = self._study.trials
        all_trials = [*ended, *(trial for trial, _ in self._running.values())]
        have_all_failed = len(ended) >= _MAX_INITIAL_FAILURES and all(trial.status == "failed" for trial in ended)
        is_at_limit = len(all_trials) >= self._budget.max_trials
        if is_at_limit or have_all_failed or self._is_exhausted or self._get_remaining_seconds() <= 0:
            return None
        used_numbers = {trial.number for trial in all_trials}
        number = next(number for number in itertools.count() if number not in used_numbers)
        if number == 0:
            return Trial(0, self._space.get_values(self._source))
        seed = int(np.random.SeedSequence([self._plan.seeds[0], number]).generate_state(1)[0])
        values = propose_values(self._space, self._plan.objective, all_trials, seed)
        self._is_exhausted = values is None
        return None if values is None else Trial(number, values)

    def _get_remaining_seconds(self) -> float:
        compared_trials = [self._study.source_trial, self._study.find_best_trial(self._plan.objective)]
        seconds = [trial.seconds for trial in compared_trials if trial and trial.status == "complete"]
        return self._budget.get_remaining_search_seconds(fmean(seconds or [0.0]) / len(self._plan.seeds))

    def _check_deadline(self) -> None:
        if self._get_remaining_seconds() <= 0:
            raise BudgetTimeout

    def _record_result(self, result: JobResult) -> None:
        submitted, start_time = self._running.pop(result.key)
        if result.is_usage_error and submitted.number == 0:  # trial 0 has only the user's own values
            raise UsageError(result.error.replace(str(self._trials_directory / "0"), "The run"))
        cause = result.error.replace(str(self._trials_directory / str(submitted.number)), "The run")
        trial = replace(submitted, status="failed", error=cause) if cause else result.value
        self._study.add_trial(replace(trial, seconds=round(monotonic() - start_time, 2)))
        for warning in result.warnings if trial.status == "complete" else ():
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                log.warning("Trial %d: %s", trial.number, warning)
        self._log_progress("%s", replace_unprintable(self._format_progress(trial)))

    def _format_progress(self, trial: Trial) -> str:
        count, best = len(self._study.trials), self._study.find_best_trial(self._plan.objective)
        counter = f"[{count}/{self._budget.max_trials}]" if np.isfinite(self._budget.max_trials) else f"[{count}]"
        if trial.status == "complete":
            result = f"{trial.value:.4g}"
        elif trial.status == "pruned":
            result = f"pruned at {len(trial.progress) / (REPORTS_PER_RUN * len(self._plan.seeds)):.0%}"
        else:
            result = f"failed ({trial.error})"
        best_text = f", best {best.value:.4g} (trial {best.number})" if best else ""
        values_text = format_qualified_name("", trial.values) if trial.number else " the source's own settings"
        return f"{counter} trial {trial.number}: {result}{best_text}:{values_text}"
