"""How long a fragment is, and how far collection may run ahead of learning."""

import math
from collections.abc import Sequence

from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.runtimes.messages import CollectionRequest, CollectionResult

_FRAGMENT_SECONDS = 0.1  # a round trip to an actor takes a millisecond or two
_RUN_FRACTION_IN_FLIGHT = 0.02
_LAG_FRACTION_IN_FLIGHT = 0.25  # the rest is a margin for a slow worker
_MANY_STEPS = 10**12


class RequestScheduler:
    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config
        self._env_count = config.env.num_envs
        self._total_steps = config.train.total_steps
        self._rollout_steps = config.algo.rollout_steps
        self._is_on_policy = blueprint.components["replay"].is_on_policy
        self._max_lag = config.runtime.max_lag
        self._updates_per_step = config.algo.count_planned_updates(_MANY_STEPS, blueprint.batch_env_count) / _MANY_STEPS
        # A second request keeps a worker busy while the learner works, but would make a gradient twice as stale.
        self.queue_depth = 1 if self._is_on_policy else 2
        steps_in_flight = min(
            self._total_steps * _RUN_FRACTION_IN_FLIGHT,
            self._max_lag * _LAG_FRACTION_IN_FLIGHT / max(self._updates_per_step, 1 / _MANY_STEPS),
            getattr(config.algo, "buffer_size", math.inf) / 2,
        )
        self._max_length = steps_in_flight / (self.queue_depth * max(1, config.runtime.workers) * self._env_count)
        self._seconds_per_step: float | None = None

    def get_fragment_length(self, step: int, collector_count: int = 1, rollout_count: int = 1) -> int:
        """Returns the steps per environment. A replay agent's last fragments end at train.total_steps."""
        if self._is_on_policy:
            return self._rollout_steps
        remaining_length = math.ceil((self._total_steps - step) / (self._env_count * collector_count))
        return min(self._rollout_steps * rollout_count, remaining_length)

    def record_result(self, result: CollectionResult) -> None:
        latest = result.seconds / len(result.fragment.actions)
        self._seconds_per_step = 0.7 * (self._seconds_per_step or latest) + 0.3 * latest

    def make_request(self, step: int, version: int, in_flight: Sequence[CollectionRequest]) -> CollectionRequest | None:
        """Returns None if the run needs no more steps, or if the result would be too stale when it is consumed."""
        step += self._env_count * sum(request.length for request in in_flight)
        if step >= self._total_steps or self._count_updates(in_flight) > self._max_lag:
            return None
        length = min(self._max_length, _FRAGMENT_SECONDS / self._seconds_per_step) if self._seconds_per_step else 0
        rollout_count = max(1, int(length / self._rollout_steps))
        return CollectionRequest(self.get_fragment_length(step, rollout_count=rollout_count), step, version)

    def is_overdue(self, oldest: CollectionRequest, in_flight: Sequence[CollectionRequest], version: int) -> bool:
        """Whether results must now be taken in the order they were requested, to keep each within `runtime.max_lag`."""
        return version - oldest.version + self._count_updates(in_flight) > self._max_lag

    def _count_updates(self, requests: Sequence[CollectionRequest]) -> int:
        return math.ceil(self._updates_per_step * self._env_count * sum(request.length for request in requests) - 1e-6)
