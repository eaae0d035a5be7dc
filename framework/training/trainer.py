"""The training loop: stopping, evaluation, metrics and events."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from noisyrl.errors import RunError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.config.columns import is_ranked_by_training_metric
from noisyrl.framework.engine.activity import get_build_seconds, read_work_clock
from noisyrl.framework.networks.weights import export_weights
from noisyrl.framework.runtimes.evaluator import EvaluationRequest, Evaluator
from noisyrl.framework.training.events import CheckpointDue, EpisodesEnded, Evaluated, Event, Measured, Tick
from noisyrl.framework.training.iterations.iteration import Iteration
from noisyrl.framework.training.ranking import Ranking, check_ranking_metric
from noisyrl.framework.training.timing import Lag, Statistics, Timing
from noisyrl.framework.training.updater import Updater

_SECONDS_PER_TICK = 0.1


class Trainer:
    """At a `Tick`, the state of every component is consistent, and can be saved."""

    def __init__(self, blueprint: Blueprint, updater: Updater) -> None:
        self._blueprint, self._config = blueprint, blueprint.config
        self.updater, self.learner = updater, updater.learner
        self.train_seconds = 0.0  # collecting and learning, without builds, evaluation or recording
        self.statistics, self.ranking = Statistics(), Ranking(self._config.eval)
        self.last_mean_return: float | None = None
        self.is_stop_requested = False
        self._last_measured = (0, 0.0)  # step and train_seconds
        self._is_ranked_by_training_metric = is_ranked_by_training_metric(self._config)
        self._metric_names: dict[str, None] = {}  # in the order of their columns

    @property
    def step_count(self) -> int:
        return self.updater.step_count

    @property
    def is_done(self) -> bool:
        return self.is_stop_requested or self._config.train.is_finished(self.updater.step_count, self.last_mean_return)

    def run(self, iteration: Iteration, evaluator: Evaluator | None) -> Iterator[Event]:
        config, updater, tick_time = self._config, self.updater, 0.0
        worker_count = max(1, config.runtime.workers)
        # By then, each phase has reported its metrics.
        periods = [phase.period for phase in self._blueprint.algorithm.phases()]
        self._metric_check_update = self.learner.update_count + max(periods, default=1)
        log_step = self._get_next_multiple(config.train.log_every_steps)
        eval_step = self._get_next_multiple(config.eval.every_steps)
        checkpoint_period = config.checkpoint.every_steps
        checkpoint_step = self._get_next_multiple(checkpoint_period)
        self._counted_build_seconds = get_build_seconds()
        while not self.is_done:
            start_time = read_work_clock()
            try:
                iteration.run_steps(min(log_step, eval_step, checkpoint_step) - updater.step_count)
            finally:  # the episodes of counted steps are reported even if an update fails
                now = read_work_clock()
                self.train_seconds += now - start_time
                self._count_build_seconds()
                self.statistics.timing.worker_seconds += (now - start_time) * worker_count
                if updater.episodes:
                    episodes, updater.episodes = updater.episodes, []
                    yield EpisodesEnded(updater.step_count, episodes)
            if checkpoint_period and updater.step_count >= checkpoint_step:
                if checkpoint_step % checkpoint_period == 0:  # and not merely the last step
                    yield CheckpointDue(updater.step_count, checkpoint_step)
                checkpoint_step = self._get_next_multiple(checkpoint_period)
            row = None
            if is_eval_due := updater.step_count >= eval_step:
                eval_step = self._get_next_multiple(config.eval.every_steps)
            if evaluator is not None:
                if is_eval_due and self._is_ranked_by_training_metric:
                    yield (row := self._measure())
                yield from self._evaluate(evaluator, is_eval_due, row)
            if updater.step_count >= log_step or self.is_done:
                log_step = self._get_next_multiple(config.train.log_every_steps)
                if row is None:
                    yield self._measure()
            if now > tick_time:
                tick_time = now + _SECONDS_PER_TICK
                yield Tick(updater.step_count)

    def export_weights(self) -> dict[str, Any]:
        """Returns a copy of all that an agent needs, in the layout of a checkpoint."""
        network = export_weights(self.learner.network)
        for name, array in network.items():
            if not np.isfinite(array).all():
                raise RunError(f"The network's {name} holds NaN or infinity, so it was not saved.")
        spaces, normaliser = self._blueprint.spaces.to_json(), self.updater.normaliser.state_dict()
        return {"step": self.step_count, "spaces": spaces, "network": network, "normaliser": normaliser}

    def state_dict(self) -> dict[str, Any]:
        exploration, noise_probe = self.updater.exploration, self.updater.noise_probe
        return asdict(self.statistics) | {
            "steps": self.step_count,
            "train_seconds": self.train_seconds,
            "last_mean_return": self.last_mean_return,
            "last_measured": self._last_measured,
            "best_columns": self.ranking.best,
            "noise_probe": noise_probe and noise_probe.state_dict(),
            "exploration": exploration and exploration.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updater.step_count, self.train_seconds = state["steps"], state["train_seconds"]
        self.last_mean_return, self._last_measured = state["last_mean_return"], state["last_measured"]
        self.statistics = Statistics(Timing(**state["timing"]), Lag(**state["lag"]), state["worker_engine_name"])
        self.ranking.best = state["best_columns"]
        if self.updater.noise_probe is not None:
            self.updater.noise_probe.load_state_dict(state["noise_probe"], self.step_count)
        if self.updater.exploration is not None:
            self.updater.exploration.load_state_dict(state["exploration"])

    def _count_build_seconds(self) -> None:
        previous_seconds, self._counted_build_seconds = self._counted_build_seconds, get_build_seconds()
        self.statistics.timing.build_seconds += self._counted_build_seconds - previous_seconds

    def _get_next_multiple(self, period: int | None) -> int:
        """Returns the next step that `period` divides, or else the last step of the run."""
        total_steps = self._config.train.total_steps
        return min((self.step_count // period + 1) * period, total_steps) if period else total_steps

    def _evaluate(self, evaluator: Evaluator, is_due: bool, row: Measured | None) -> Iterator[Evaluated]:
        start_time, is_last = read_work_clock(), self.is_done
        if is_due:
            metrics = row.metrics if row else {}
            evaluator.submit(
                EvaluationRequest(self.step_count, self.train_seconds, self.export_weights(), metrics), is_last
            )
        results = evaluator.pop_results(wait=is_last)
        self.statistics.timing.eval_seconds += read_work_clock() - start_time
        self._count_build_seconds()
        for request, score in results:
            self.last_mean_return = score.mean_return
            is_best = self.ranking.update_best_metrics(request.metrics | score.columns)
            yield Evaluated(request.step, request.train_seconds, score, is_best, request.weights)
            if self.is_done and not is_last:
                return  # the score reached train.stop_at_return, which a later score must not undo

    def _measure(self) -> Measured:
        (step, seconds), self._last_measured = self._last_measured, (self.step_count, self.train_seconds)
        exploration, noise_probe = self.updater.exploration, self.updater.noise_probe
        metrics = {"steps_per_second": (self.step_count - step) / (self.train_seconds - seconds)}
        metrics |= self.statistics.lag.get_metrics() | self.learner.pop_metrics()
        metrics |= exploration.pop_metrics() if exploration else {}
        self.statistics.lag = Lag()
        self._metric_names |= dict.fromkeys(metrics)  # without the noise probe's, which most rows lack
        if self.learner.update_count >= self._metric_check_update:
            check_ranking_metric(self._config, list(self._metric_names))
        metrics |= noise_probe.pop_metrics(self.step_count) if noise_probe else {}
        return Measured(self.step_count, self.learner.update_count, self.train_seconds, metrics)
