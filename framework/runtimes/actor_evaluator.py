"""Evaluates in a dedicated actor, so that neither learning nor collection blocks."""

import logging
from collections import deque

from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.tester import Score
from noisyrl.framework.runtimes.actor_pool import POLL_SECONDS, ActorPool
from noisyrl.framework.runtimes.evaluator import EvaluationRequest
from noisyrl.framework.runtimes.worker import EvaluatorRole
from noisyrl.framework.seeding import SeedName

log = logging.getLogger(__name__)

_MAX_PENDING_REQUESTS = 4


class ActorEvaluator:
    def __init__(self, blueprint: Blueprint, pool: ActorPool) -> None:
        self._blueprint, self._pool = blueprint, pool
        self._actor = pool.add_actor("The evaluator", lambda: (EvaluatorRole,))
        self._requests: deque[EvaluationRequest] = deque()  # removed on completion, so that a restart repeats one
        self._has_skipped = False

    def submit(self, request: EvaluationRequest, is_last: bool) -> None:
        if is_last or len(self._requests) < _MAX_PENDING_REQUESTS:
            self._requests.append(request)
        elif not self._has_skipped:
            self._has_skipped = True
            log.warning("Skipping evaluations, because %d are pending. Raise eval.every_steps.", len(self._requests))

    def state_dict(self) -> None:
        return None  # an evaluation may be in progress

    def pop_results(self, wait: bool) -> list[tuple[EvaluationRequest, Score]]:
        scores = []
        while self._requests:
            if self._actor.is_ready and not self._actor.pending_calls:
                request = self._requests[0]
                seed = self._blueprint.seed(SeedName.EVALUATION, request.step)
                self._actor.submit(request, "evaluate", request.weights["network"], seed)
            if result := self._pool.poll_result([self._actor], POLL_SECONDS if wait else 0):
                scores.append((self._requests.popleft(), result.value))
            elif not wait:
                break
        return scores
