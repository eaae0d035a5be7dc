"""Learns in this process from the fragments or gradients of Ray actors."""

from typing import Any

from noisyrl.envs.calls import EnvCall
from noisyrl.envs.instances import EnvFactory
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.engine.activity import read_work_clock
from noisyrl.framework.runtimes.actors import AsyncRuntime, SyncRuntime
from noisyrl.framework.runtimes.messages import CollectorInitialState
from noisyrl.framework.training.timing import Statistics
from noisyrl.framework.training.updater import Updater


class DistributedIteration:
    def __init__(
        self,
        blueprint: Blueprint,
        factory: EnvFactory,
        updater: Updater,
        statistics: Statistics,
        initial_states: list[CollectorInitialState],
    ) -> None:
        self._updater, self._statistics = updater, statistics
        runtime_class = SyncRuntime if blueprint.config.runtime.mode == "sync" else AsyncRuntime
        self._runtime = runtime_class(blueprint, factory, updater.learner, initial_states, updater.exploration)
        self.evaluator = self._runtime.evaluator

    def run_steps(self, target_step_count: int) -> None:
        updater, statistics, start_time = self._updater, self._statistics, read_work_clock()
        results = self._runtime.collect_fragments(updater.step_count)
        arrival_time = read_work_clock()
        statistics.timing.wait_seconds += arrival_time - start_time
        for result in results:
            statistics.timing.collect_seconds += result.seconds
            statistics.lag.add(updater.learner.update_count - result.fragment.version)
            statistics.worker_engine_name = result.engine_name
            updater.add_fragment(result.fragment, result.gradients)
        updater.end_round(result.fragment for result in results)
        statistics.timing.learn_seconds += read_work_clock() - arrival_time

    def call_envs(self, call: EnvCall) -> list[Any]:
        return [result for results in self._runtime.call_workers("call_envs", call) for result in results]

    def send_schedules(self, definitions: dict[str, Any]) -> None:
        self._runtime.call_workers("replace_schedules", definitions)

    def get_collector_states(self) -> list[CollectorInitialState]:
        return self._runtime.get_collector_states()

    def close(self) -> None:
        self._runtime.close()
