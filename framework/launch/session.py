"""One period of training in a run directory, from opening its resources to its last checkpoint."""

import json
import logging
import platform
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

from noisyrl.envs.instances import EnvFactory
from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.tester import replace_nan_with_none
from noisyrl.framework.config.resolve import to_yaml
from noisyrl.framework.engine.activity import observe_compilations
from noisyrl.framework.inference.evaluation import score_weights
from noisyrl.framework.launch.assembly import LoadedCheckpoint, build_trainer
from noisyrl.framework.launch.callbacks import Callback, CallbackGroup
from noisyrl.framework.launch.interrupts import Interrupts
from noisyrl.framework.launch.provenance import Provenance
from noisyrl.framework.launch.rescoring import affects_scores, restore_best_weights
from noisyrl.framework.launch.saver import Saver
from noisyrl.framework.launch.validation import validate_epsilon_is_used
from noisyrl.framework.recorders.group import RecorderGroup, decode_recorder_kwargs
from noisyrl.framework.recorders.progress import ProgressRecorder
from noisyrl.framework.recorders.tables import TableRecorder
from noisyrl.framework.runs import trust
from noisyrl.framework.runs.checkpoints import Checkpoints
from noisyrl.framework.runs.files import WriteError, write_text
from noisyrl.framework.runs.run import Run
from noisyrl.framework.runtimes.collectors import plan_initial_states
from noisyrl.framework.runtimes.evaluator import LocalEvaluator
from noisyrl.framework.runtimes.messages import CollectorInitialState
from noisyrl.framework.seeding import SeedName, fork_global_rngs
from noisyrl.framework.training.events import CheckpointDue, Evaluated, Event, Tick
from noisyrl.framework.training.iterations.factory import open_iteration

log = logging.getLogger(__name__)
resume_log = log.getChild("resume")  # for the resume command, which a caller that resumes in another way suppresses


class Session:
    """The constructor writes nothing, so a rejected config leaves no directory. `resources` closes what it opens."""

    def __init__(
        self,
        blueprint: Blueprint,
        factory: EnvFactory,
        saved: LoadedCheckpoint | None,
        provenance: Provenance,
        resources: ExitStack,
        start_time: float,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._blueprint, self._factory, self._config = blueprint, factory, blueprint.config
        self._saved_state: dict[str, Any] = saved.training if saved else {}
        self._start_time = start_time - self._saved_state.get("total_seconds", 0.0)
        self._recorder_classes = {name: registry.find_component("recorder", name) for name in self._config.recorders}
        self._recorder_kwargs = decode_recorder_kwargs(self._config, self._recorder_classes)
        self._callbacks = CallbackGroup(callbacks, blueprint, self._saved_state.get("callbacks"))
        self._provenance = provenance
        self._trainer = trainer = build_trainer(blueprint, saved)
        if saved is None:
            validate_epsilon_is_used(blueprint)
        # Before the iteration opens its environments, so that env.max_instances holds.
        self._restored_best = saved and restore_best_weights(
            blueprint, factory, trainer, provenance, saved.training["best"]
        )
        resources.enter_context(fork_global_rngs(blueprint.seed(SeedName.DRIVER)))
        self._env_resources = resources.enter_context(ExitStack())  # everything that holds environments
        saved_states = [CollectorInitialState(*entry) for entry in self._saved_state.get("collectors", [])]
        initial_states = plan_initial_states(self._config.runtime.workers, saved_states)
        blueprint = replace(blueprint, validates_info_keys=saved is None)
        iteration = open_iteration(blueprint, factory, trainer.updater, trainer.statistics, initial_states)
        self._iteration = self._env_resources.enter_context(closing(iteration))
        self._evaluator = self._iteration.evaluator
        if self._evaluator is None and self._config.eval.episodes:
            is_unchanged = not any(map(affects_scores, provenance.find_changed_keys(self._config)))
            state = self._saved_state.get("evaluator") if is_unchanged else None
            evaluator = LocalEvaluator(blueprint, factory, trainer.learner.network, state)
            self._evaluator = self._env_resources.enter_context(closing(evaluator))
        self._recorders = RecorderGroup(
            trainer.step_count, self._saved_state.get("recorders", {}), self._saved_state.get("recorder_failures", [])
        )
        self._has_reported_cap = self._has_failed = False
        self._callbacks.connect_trainer(trainer, self._iteration, is_new_run=saved is None)

    def run(self, run_directory: Path, progress: bool) -> Run:
        """The caller holds the directory's lock."""
        write_text(run_directory / "config.yaml", to_yaml(self._config))
        run = Run(run_directory)
        stored = run.stored_config()
        trust.record_trust(stored)
        self._provenance.record_config(stored.values)
        checkpoints = Checkpoints(run_directory)
        for step in checkpoints.list_steps():
            if step > self._trainer.step_count:  # written after the checkpoint that is resumed
                checkpoints.at_step(step).discard("last")
        follows_error = self._saved_state.get("follows_error", False)
        self._saver = saver = Saver(self._config, self._trainer, checkpoints, self._get_external_state, follows_error)
        recorder_classes = {"tables": TableRecorder, **self._recorder_classes}
        if progress:
            recorder_classes["bar"] = ProgressRecorder
        self._log_start(run_directory)
        with Interrupts() as interrupts, observe_compilations(interrupts.allow_keyboard_interrupt):
            with closing(self._recorders):
                self._recorders.open(recorder_classes, self._config, run_directory, self._recorder_kwargs)
                if not self._saved_state:
                    saver.save_last()  # so that the run can be resumed from step 0
                elif self._restored_best:
                    saver.save_best(self._restored_best)
                else:
                    checkpoints.discard("best")
                (run_directory / "summary.json").unlink(missing_ok=True)  # it marks a finished run
                self._run_trainer(interrupts, run_directory)
            if saver.best is None:
                if self._evaluator is not None:
                    metric = self._config.eval.metric
                    log.warning("No evaluation had a value for %s, so the best checkpoint is the last.", metric)
                saver.save_best(self._trainer.export_weights())
            saver.save_last(finished=True)
        self._env_resources.close()
        self._write_summary(run)
        if interrupts.is_pending:  # it arrived during the last iteration, and the caller may start more runs
            raise interrupts.make_exception()
        return run

    def _run_trainer(self, interrupts: Interrupts, run_directory: Path) -> None:
        try:
            for event in self._trainer.run(self._iteration, self._evaluator):
                self._handle_event(event)
                if isinstance(event, Tick) and interrupts.is_pending:
                    break
        except KeyboardInterrupt:  # in the middle of an iteration, whose state cannot be saved
            self._log_resume_command(run_directory)
            raise
        except Exception as error:
            if not isinstance(error, WriteError):
                self._save_after_error()
            if self._trainer.step_count and not isinstance(error, UsageError):  # which a plain resume would repeat
                self._log_resume_command(run_directory)
            raise
        if not self._trainer.is_done:
            self._saver.save_last()
            self._log_resume_command(run_directory)
            raise interrupts.make_exception()
        self._recorders.record(Tick(self._trainer.step_count))

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, CheckpointDue):
            self._saver.save_step(event.due_step)
            return
        self._recorders.record(event)
        if isinstance(event, Tick):
            self._saver.save_if_due()
        elif isinstance(event, Evaluated):
            if event.is_best:
                self._saver.save_best(event.weights)
            if event.score.capped and not self._has_reported_cap:
                self._has_reported_cap = True
                log.warning("%s", event.score.describe_step_cap())
        self._callbacks.handle_event(event)

    def _save_after_error(self) -> None:
        self._has_failed = True
        try:
            self._saver.save_after_error()
        except Exception as error:  # the first error is the one to show
            log.warning("No checkpoint could be written after the error: %s", error)

    def _log_resume_command(self, run_directory: Path) -> None:
        step = self._saved_state["trainer"]["steps"] if self._saver.saved_step is None else self._saver.saved_step
        command = shlex.join(["noisyrl", "resume", str(run_directory)])
        resume_log.warning("The last checkpoint is at step %s. To continue: %s", f"{step:,}", command)

    def _get_external_state(self) -> dict[str, Any]:
        initial_states = self._iteration.get_collector_states()
        if self._has_failed and self._config.runtime.workers:  # some may be a fragment ahead of the replay
            initial_states = [CollectorInitialState(entry.collector_index) for entry in initial_states]
        return {
            "collectors": initial_states,
            "evaluator": self._evaluator.state_dict() if self._evaluator and not self._has_failed else None,
            "recorders": self._recorders.state_dict(),
            "recorder_failures": self._recorders.failures,
            "callbacks": self._callbacks.state_dict(),
            "engine": self._blueprint.engine.name,
            "is_fused": self._blueprint.is_fused,
            "provenance": self._provenance.to_json(),
            "total_seconds": perf_counter() - self._start_time,
        }

    def _log_start(self, run_directory: Path) -> None:
        config, steps = self._config, self._trainer.step_count
        span = f"from step {steps:,} to" if steps else "for"
        workers = f", {config.runtime.mode}, workers: {config.runtime.workers}" if config.runtime.workers else ""
        log.info(
            "Training %s on %s %s %s steps (%s engine%s) in %s",
            *(config.algo.name, config.env.id, span, f"{config.train.total_steps:,}"),
            *(self._blueprint.engine.name, ", fused" if self._blueprint.is_fused else workers, run_directory),
        )

    def _write_summary(self, run: Run) -> None:
        from noisyrl.framework.reports.curves import save_curves  # matplotlib is slow to import

        trainer, best, episodes = self._trainer, self._saver.best, self._config.eval.episodes
        assert best is not None
        if not trainer.learner.update_count:
            log.warning("The run ended before its first update, so nothing was learned. See algo.learning_starts.")
        best_score: dict[str, float | None] = {}
        if episodes:
            # The best of many scores is biased upwards, so the reported one comes from fresh episodes.
            seed = self._blueprint.seed(SeedName.CONFIRMATION)
            score = score_weights(self._blueprint, self._factory, best["network"], episodes, seed)
            best_score = {name: replace_nan_with_none(value) for name, value in score.columns.items()}
        save_curves(run, run.path / "curves.png")
        criterion = {"metric": self._config.eval.metric, "goal": self._config.eval.goal}
        summary = {
            "steps": trainer.step_count,
            "workers": self._config.runtime.workers,
            "updates": trainer.learner.update_count,
            "engine": trainer.statistics.worker_engine_name or trainer.learner.engine_name,
            "is_fused": self._blueprint.is_fused,
            "best_return": best_score.get("mean_return"),
            "best_step": best["step"],
            "best_score": best_score,
            "best_by": None if trainer.ranking.best is None else criterion,
            "last_return": trainer.last_mean_return,
            "train_seconds": round(trainer.train_seconds, 3),
            **{name: round(seconds, 3) for name, seconds in vars(trainer.statistics.timing).items()},
            "checkpoint_seconds": round(self._saver.seconds, 3),
            "total_seconds": round(perf_counter() - self._start_time, 3),
            "recorder_failures": self._recorders.failures,
            **self._provenance.to_dict(),
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in ("noisyrl", "torch", "gymnasium", "numpy")},
        }
        write_text(run.path / "summary.json", json.dumps(summary, indent=2) + "\n")
