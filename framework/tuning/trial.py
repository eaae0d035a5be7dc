"""Trains one trial's seeds in a worker process, and stops early if the trial is pruned."""

import math
import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.config.schema import Config
from noisyrl.framework.launch.launch import start_run
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.registry import register
from noisyrl.framework.runs.run import Run
from noisyrl.framework.training.events import Evaluated, Event, Measured, Tick
from noisyrl.framework.tuning.objective import compute_normalised_area
from noisyrl.framework.tuning.optuna_adapter import should_prune
from noisyrl.framework.tuning.plan import TrialPlan
from noisyrl.framework.tuning.study import Trial

REPORTS_PER_RUN = 10  # intermediate values, at evenly spaced steps
_RECORDER_NAME = "tuning_trial"
_NEVER_SECONDS = 1e12


class _TrialStopped(BaseException):
    """Derives from BaseException, because an Exception would make the session write a checkpoint."""


def run_trial(plan: TrialPlan, trial: Trial, reference_trials: Sequence[Trial], directory: Path) -> Trial:
    """Prunes against `reference_trials`. Each run is written to `directory` and then deleted."""
    for seed in plan.seeds:
        overrides = {"train.seed": seed, "recorders": [_RECORDER_NAME], "checkpoint.every_seconds": _NEVER_SECONDS}
        overrides["checkpoint.keep_replay"] = False  # the run is deleted
        config = plan.resolve_config(trial, **overrides)
        monitor = _TrialMonitor(plan, trial, reference_trials, config.train.total_steps, directory)
        _register_recorder(monitor)
        try:
            with suppress(_TrialStopped):
                start_run(config, directory, progress=False, may_compile=False)
            if monitor.metric_error:
                raise monitor.metric_error
            if trial.status != "pruned":
                monitor.finish_run()
        finally:
            shutil.rmtree(directory, ignore_errors=True)
        if trial.status == "pruned":
            return trial
    trial.status, trial.value = "complete", fmean(trial.by_seed)
    return trial


def _register_recorder(monitor: "_TrialMonitor") -> None:
    @register("recorder", _RECORDER_NAME)
    class TrialRecorder(Recorder):
        is_required = True

        def __init__(self, config: Config, directory: Path, state: Any = None) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # no checkpoint is needed, so exit immediately

        def record(self, event: Event) -> None:
            monitor.handle_event(event)


class _TrialMonitor:
    """Monitors one seed's run through its CSV files, which are up to date at each `Tick`."""

    def __init__(
        self, plan: TrialPlan, trial: Trial, reference_trials: Sequence[Trial], total_steps: int, directory: Path
    ) -> None:
        self._plan, self._objective, self._trial, self._reference_trials = plan, plan.objective, trial, reference_trials
        self._total_steps, self._directory = total_steps, directory
        self._report_steps = [total_steps * (index + 1) / REPORTS_PER_RUN for index in range(REPORTS_PER_RUN)]
        self._previous_seed_values = trial.progress[-1:] * len(trial.by_seed)  # their mean, repeated per seed
        self._has_new_rows = self._has_updated = self._has_metric = False
        self.metric_error: UsageError | None = None

    def handle_event(self, event: Event) -> None:
        self._has_new_rows |= isinstance(event, Evaluated | Measured)
        self._has_updated |= isinstance(event, Measured) and event.updates > 0
        if not isinstance(event, Tick):
            return
        if event.step >= self._total_steps:
            if self._objective.kind == "area":
                raise _TrialStopped  # skips the final checkpoint, evaluation and plot
        elif self._has_new_rows and (event.step >= self._report_steps[0] or not self._has_metric):
            self._has_new_rows = False
            self._read_progress()

    def finish_run(self) -> None:
        run = Run(self._directory)
        value = self._objective.evaluate_run(run, self._total_steps)
        if not math.isfinite(value):
            raise RunError(f"{self._objective.metric} is {value}.")
        self._report_values(run.curve(self._objective.metric), self._total_steps)
        if self._trial.status != "pruned":
            self._trial.by_seed.append(value)

    def _read_progress(self) -> None:
        try:
            curve = Run(self._directory).curve(self._objective.metric)
        except UsageError as error:
            if not self._has_updated:  # a loss has no column before the first update
                return
            self.metric_error = error
            raise _TrialStopped from None
        self._has_metric = True
        if not curve.empty:
            self._report_values(curve, min(curve["step"].max(), self._total_steps - 1))
        if self._trial.status == "pruned":
            raise _TrialStopped

    def _report_values(self, curve: Any, last_step: float) -> None:
        """Each value depends only on the curve up to its report step, so pruning is independent of tick timing."""
        trial = self._trial
        while self._report_steps and self._report_steps[0] <= last_step and trial.status != "pruned":
            area = compute_normalised_area(curve, self._report_steps.pop(0))
            trial.progress.append(fmean([*self._previous_seed_values, area]))
            is_last = len(trial.progress) == REPORTS_PER_RUN * len(self._plan.seeds)
            if not is_last and should_prune(self._objective, self._reference_trials, trial.progress):
                trial.status = "pruned"
