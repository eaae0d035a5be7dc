"""Collects from a tensor environment and learns, with all data in tensors."""

from typing import Any

from noisyrl.envs.batch import UNSUPPORTED_CALL
from noisyrl.envs.calls import EnvCall
from noisyrl.envs.instances import EnvFactory
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.fused.collector import FusedCollector
from noisyrl.framework.engine.activity import read_work_clock
from noisyrl.framework.runtimes.collectors import get_collector_state, open_collector
from noisyrl.framework.runtimes.evaluator import Evaluator
from noisyrl.framework.runtimes.messages import CollectorInitialState
from noisyrl.framework.runtimes.request_scheduler import RequestScheduler
from noisyrl.framework.training.fused_updater import FusedUpdater
from noisyrl.framework.training.timing import Statistics

_MAX_SEGMENT_SECONDS = 0.05  # signals and the progress bar wait for the end of a segment


class FusedIteration:
    """The host only launches graphs and writes schedules. It reads the results of a *segment* of rounds at once."""

    evaluator: Evaluator | None = None

    def __init__(
        self,
        blueprint: Blueprint,
        factory: EnvFactory,
        updater: FusedUpdater,
        statistics: Statistics,
        initial_states: list[CollectorInitialState],
    ) -> None:
        self._config, self._updater, self._statistics = blueprint.config, updater, statistics
        self._scheduler, self._collector_index = RequestScheduler(blueprint), initial_states[0].collector_index
        self._collector: FusedCollector = open_collector(blueprint, factory, updater.learner, initial_states[0], None)
        self._collector.connect(updater.buffer)
        updater.connect(self._collector.get_rollout_extras())
        self._max_round_count = updater.buffer.storage.row_count // self._config.algo.rollout_steps

    def run_steps(self, target_step_count: int) -> None:
        config, updater, collector = self._config, self._updater, self._collector
        env_count, round_steps = config.env.num_envs, config.round_steps
        round_count = min(updater.count_rounds_until_publish(), self._max_round_count)
        end_step = updater.step_count + min(target_step_count, round_count * round_steps)
        start_time = now = read_work_clock()
        collect_seconds = 0.0
        for step in range(updater.step_count, end_step, round_steps):
            length = self._scheduler.get_fragment_length(step)
            collector.launch_rollout(length, step, updater.learner.update_count)
            collect_seconds += read_work_clock() - now
            updater.launch_updates(length * env_count, config.train.progress(step))
            if (now := read_work_clock()) > start_time + _MAX_SEGMENT_SECONDS:
                break
        updater.add_fragment(collector.read_fragment(updater.step_count))
        self._statistics.timing.collect_seconds += collect_seconds
        self._statistics.timing.learn_seconds += read_work_clock() - start_time - collect_seconds

    def call_envs(self, call: EnvCall) -> list[Any]:
        raise UsageError(UNSUPPORTED_CALL.format(call.name))

    def send_schedules(self, definitions: dict[str, Any]) -> None:
        pass

    def get_collector_states(self) -> list[CollectorInitialState]:
        return [CollectorInitialState(self._collector_index, get_collector_state(self._collector))]

    def close(self) -> None:
        self._collector.close()
