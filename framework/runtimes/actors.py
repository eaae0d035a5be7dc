"""Collects on Ray actors, in rounds (`sync`) or as results arrive (`async`)."""

import itertools
import logging
import pickle
from collections import deque
from functools import partial
from typing import Any

from noisyrl.envs.instances import EnvFactory
from noisyrl.errors import RunError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.exploration import Exploration
from noisyrl.framework.components.learner import Learner
from noisyrl.framework.runtimes.actor_evaluator import ActorEvaluator
from noisyrl.framework.runtimes.actor_pool import ActorPool
from noisyrl.framework.runtimes.evaluator import Evaluator
from noisyrl.framework.runtimes.messages import CollectionRequest, CollectionResult, CollectorInitialState
from noisyrl.framework.runtimes.request_scheduler import RequestScheduler
from noisyrl.framework.runtimes.supervised_actor import SupervisedActor
from noisyrl.framework.runtimes.worker import CollectorRole

log = logging.getLogger(__name__)


class ActorRuntime:
    def __init__(
        self,
        blueprint: Blueprint,
        factory: EnvFactory,
        learner: Learner,
        initial_states: list[CollectorInitialState],
        exploration: Exploration | None,
    ) -> None:
        config = blueprint.config
        self._blueprint, self._learner = blueprint, learner
        self._early_results: deque[CollectionResult] = deque()  # those that arrived during `call_workers`
        self._shared_weights = [part.weights for part in (learner, exploration) if part is not None]
        self._scheduler = RequestScheduler(blueprint)
        self._unused_initial_states = dict(enumerate(initial_states))
        self._collector_indices = [initial_state.collector_index for initial_state in initial_states]
        self._weights = b""
        self._stored_weights: Any = None
        self._up_to_date_workers: set[int] = set()  # those that have been sent these weights
        has_evaluator = config.runtime.mode == "async" and config.eval.episodes > 0
        self._pool = ActorPool(blueprint, factory, len(initial_states) + has_evaluator)
        try:
            self._actors = [
                self._pool.add_actor(f"Worker {index}", partial(self._make_role_arguments, index))
                for index in range(len(initial_states))
            ]
            self.evaluator: Evaluator | None = ActorEvaluator(blueprint, self._pool) if has_evaluator else None
            self._pool.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def call_workers(self, method_name: str, *arguments: Any) -> list[Any]:
        """Calls every worker, after its pending requests. Returns the results of those that did not fail."""
        self._pool.wait_until_ready()
        for index, actor in enumerate(self._actors):
            actor.submit(index, method_name, *arguments)
        return [value for _, value in sorted(self._gather_results().items())]

    def close(self) -> None:
        self._pool.close()

    def _make_role_arguments(self, index: int) -> tuple[Any, ...]:
        """A replacement gets a new collector index, and so new seeds and stream ids."""
        initial_state = self._unused_initial_states.pop(index, CollectorInitialState(max(self._collector_indices) + 1))
        self._collector_indices[index] = initial_state.collector_index
        self._up_to_date_workers.discard(index)
        return CollectorRole, index, initial_state, self._blueprint.env_calls, self._blueprint.scheduler.replacements

    def _list_busy_actors(self) -> list[SupervisedActor]:
        return [actor for actor in self._actors if actor.is_ready and actor.pending_calls]

    def _gather_results(self) -> dict[int, Any]:
        """Returns the results of the calls whose key is a worker's index, without those of failed workers."""
        values = {}
        while busy := self._list_busy_actors():
            if (result := self._pool.poll_result(busy)) and isinstance(result.key, int):
                values[result.key] = result.value
            elif result:
                self._early_results.append(result.value)
        return values

    def _send_requests(self, requests: list[tuple[int, CollectionRequest, Any]]) -> None:
        """Takes worker indices, each with its request and key. An update or the normaliser changes the weights."""
        weights = pickle.dumps([shared.export() for shared in self._shared_weights])
        if weights != self._weights:
            self._weights, self._stored_weights, self._up_to_date_workers = weights, None, set()
        if len(self._up_to_date_workers | {index for index, _, _ in requests}) > 1 and self._stored_weights is None:
            self._stored_weights = self._pool.ray.put(weights)  # for one worker, the store would only add latency
        for index, request, key in requests:
            stored = [] if index in self._up_to_date_workers else [self._stored_weights or weights]
            self._actors[index].submit(key, "collect", request, pickled_arguments=stored)
            self._up_to_date_workers.add(index)


class SyncRuntime(ActorRuntime):
    """Each call returns one result per worker, in worker order. Between calls no request is pending."""

    def collect_fragments(self, step: int) -> list[CollectionResult]:
        if not all(actor.is_ready for actor in self._actors):
            self._pool.poll_result(self._actors)
            return []
        length = self._scheduler.get_fragment_length(step, len(self._actors))
        request = CollectionRequest(length, step, self._learner.update_count)
        self._send_requests([(index, request, index) for index in range(len(self._actors))])
        return [result for _, result in sorted(self._gather_results().items())]

    def get_collector_states(self) -> list[CollectorInitialState]:
        states = {}
        if all(actor.is_ready and not actor.pending_calls for actor in self._actors):  # false after an error
            for index, actor in enumerate(self._actors):
                actor.submit(index, "get_state")
            try:
                states = self._gather_results()
            except RunError as error:  # the rest of the checkpoint is still saved
                log.warning("%s", error)
        return list(map(CollectorInitialState, self._collector_indices, map(states.get, range(len(self._actors)))))


class AsyncRuntime(ActorRuntime):
    """Each call returns the first result to arrive. A worker gets a request only after the learner has consumed one of
    its results, so collection cannot run ahead of learning."""

    def collect_fragments(self, step: int) -> list[CollectionResult]:
        if self._early_results:
            self._scheduler.record_result(self._early_results[0])
            return [self._early_results.popleft()]
        self._fill_queues(step)
        busy = sorted(self._list_busy_actors(), key=lambda actor: actor.pending_calls[0].key.version)
        pending = self._list_pending_requests()
        if busy and self._scheduler.is_overdue(busy[0].pending_calls[0].key, pending, self._learner.update_count):
            busy = busy[:1]
        result = self._pool.poll_result([*(actor for actor in self._actors if not actor.is_ready), *busy])
        if result is None:
            return []
        self._scheduler.record_result(result.value)
        return [result.value]

    def get_collector_states(self) -> list[CollectorInitialState]:
        """Workers are ahead of the learner, and requesting their states would block on the slowest."""
        return [CollectorInitialState(collector_index) for collector_index in self._collector_indices]

    def _list_pending_requests(self) -> list[CollectionRequest]:
        return [call.key for actor in self._list_busy_actors() for call in actor.pending_calls]

    def _fill_queues(self, step: int) -> None:
        pending, requests = self._list_pending_requests(), []
        for depth, (index, actor) in itertools.product(range(self._scheduler.queue_depth), enumerate(self._actors)):
            has_capacity = actor.is_ready and len(actor.pending_calls) <= depth
            if has_capacity and (request := self._scheduler.make_request(step, self._learner.update_count, pending)):
                requests.append((index, request, request))
                pending.append(request)
        if requests:
            self._send_requests(requests)
