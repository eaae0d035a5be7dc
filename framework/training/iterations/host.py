"""Collects and learns in this process. The policy shares the learner's memory, so no weights are copied."""

from typing import Any

from noisyrl.envs.calls import EnvCall
from noisyrl.envs.instances import EnvFactory
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.data import Fragment
from noisyrl.framework.engine.activity import read_work_clock
from noisyrl.framework.runtimes.collectors import get_collector_state, open_collector
from noisyrl.framework.runtimes.evaluator import Evaluator
from noisyrl.framework.runtimes.messages import CollectorInitialState
from noisyrl.framework.runtimes.request_scheduler import RequestScheduler
from noisyrl.framework.training.timing import Statistics
from noisyrl.framework.training.updater import ReplayUpdater, Updater

_MAX_FRAGMENT_SECONDS = 0.05  # signals and the progress bar wait for the end of a fragment


class HostIteration:
    """While batches are prefetched, one fragment spans many rounds, which amortises the cost of storing it.

    Each update still runs at its own step and each action uses the newest weights, so no result changes.
    """

    evaluator: Evaluator | None = None

    def __init__(
        self,
        blueprint: Blueprint,
        factory: EnvFactory,
        updater: Updater,
        statistics: Statistics,
        initial_states: list[CollectorInitialState],
    ) -> None:
        self._updater, self._learner, self._statistics = updater, updater.learner, statistics
        self._train, self._round_steps = blueprint.config.train, blueprint.config.round_steps
        self._scheduler, self._collector_index = RequestScheduler(blueprint), initial_states[0].collector_index
        self.collector = open_collector(blueprint, factory, self._learner, initial_states[0], updater.exploration)
        self._supports_append = getattr(self.collector, "supports_append", False)
        self._max_round_count = 1

    def run_steps(self, target_step_count: int) -> None:
        updater, timing, start_time = self._updater, self._statistics.timing, read_work_clock()
        if isinstance(updater, ReplayUpdater) and updater.prefetched_batches and self._supports_append:
            fragment, learn_seconds = self._collect_and_update(updater, target_step_count)
        else:
            length = self._scheduler.get_fragment_length(updater.step_count)
            fragment, learn_seconds = self.collector.collect(length, updater.step_count, self._learner.update_count), 0
        collect_seconds = read_work_clock() - start_time - learn_seconds
        timing.collect_seconds += collect_seconds
        updater.add_fragment(fragment, None, max(0, fragment.step_count - self._round_steps))
        updater.end_round((fragment,))
        timing.learn_seconds += read_work_clock() - start_time - collect_seconds

    def call_envs(self, call: EnvCall) -> list[Any]:
        return self.collector.call_envs(call)

    def send_schedules(self, definitions: dict[str, Any]) -> None:
        pass

    def get_collector_states(self) -> list[CollectorInitialState]:
        return [CollectorInitialState(self._collector_index, get_collector_state(self.collector))]

    def close(self) -> None:
        self.collector.close()

    def _collect_and_update(self, updater: ReplayUpdater, target_step_count: int) -> tuple[Fragment, float]:
        """Returns the fragment and the seconds of learning. The updates of the last round need the fragment stored."""
        collector, learner, step, round_steps = self.collector, self._learner, updater.step_count, self._round_steps
        start_time, learn_seconds = read_work_clock(), 0.0
        round_count = self._count_rounds(updater, target_step_count)
        length = self._scheduler.get_fragment_length(step, rollout_count=round_count)
        fragment = collector.begin_fragment(length, learner.update_count)
        collector.append_rollout(fragment, step, learner.update_count)
        for offset in range(round_steps, round_count * round_steps, round_steps):
            update_time = read_work_clock()
            updater.run_due_updates(offset, self._train.progress(step + offset - round_steps))
            learn_seconds += read_work_clock() - update_time
            collector.append_rollout(fragment, step + offset, learner.update_count)
        self._max_round_count = int(round_count * _MAX_FRAGMENT_SECONDS / (read_work_clock() - start_time))
        return collector.end_fragment(fragment), learn_seconds

    def _count_rounds(self, updater: ReplayUpdater, target_step_count: int) -> int:
        """Returns the rounds until the prefetched batches run out, or another limit is reached."""
        round_steps, batch_count = self._round_steps, len(updater.prefetched_batches)
        remaining_steps = self._train.total_steps - updater.step_count
        limit = min(self._max_round_count, -(-target_step_count // round_steps), remaining_steps // round_steps)
        count = 1
        while count < limit and updater.schedule.count_due_updates(count * round_steps) < batch_count:
            count += 1
        return count
