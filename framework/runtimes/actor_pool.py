"""Starts the actors of one run, polls their results, and shuts them down."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from noisyrl.envs.instances import EnvFactory
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.config.workers import WORKER_BYTES
from noisyrl.framework.machine import get_memory_bytes
from noisyrl.framework.processes.cluster import connect_to_ray, is_connected
from noisyrl.framework.processes.jobs import JobResult
from noisyrl.framework.processes.ray_internals import ClusterLostError
from noisyrl.framework.runtimes.supervised_actor import SupervisedActor
from noisyrl.framework.runtimes.worker import Worker
from noisyrl.framework.user_code.transfer import UserCode

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class ActorPool:
    def __init__(self, blueprint: Blueprint, factory: EnvFactory, actor_count: int) -> None:
        self._settings = blueprint.config.runtime
        is_private = self._settings.address is None and not is_connected()
        if is_private and (required_bytes := actor_count * WORKER_BYTES) > (memory_bytes := get_memory_bytes()):
            raise UsageError(
                f"runtime.workers={self._settings.workers} needs about {required_bytes / 1e9:,.0f} GB of memory, "
                f"and this machine has {memory_bytes / 1e9:,.0f} GB."
            )
        user_code = UserCode.collect(blueprint.config.plugins)
        self._actors: list[SupervisedActor] = []
        self._logged_messages: set[str] = set()
        with ExitStack() as stack:
            self.ray = stack.enter_context(connect_to_ray(self._settings.address, actor_count))
            stack.callback(self._stop_actors)
            try:
                self._common_arguments = user_code, self.ray.cloudpickle.dumps((blueprint, factory))
            except Exception as error:
                raise UsageError(f"runtime.workers: the environment or a plugin cannot be pickled: {error}") from None
            # Ray never schedules an actor that requests more CPUs than are free, so request fractions if necessary.
            free_cpus = actor_count if is_private else self.ray.available_resources().get("CPU", 0)
            cpus_per_actor = min(1, math.floor(100 * free_cpus / actor_count) / 100)
            decorator = self.ray.remote(num_cpus=cpus_per_actor, scheduling_strategy="SPREAD", enable_task_events=False)
            self._actor_class = decorator(Worker)
            self._exit_stack = stack.pop_all()

    def add_actor(self, name: str, make_role_arguments: Callable[[], tuple[Any, ...]]) -> SupervisedActor:
        """`make_role_arguments` returns a role class and its extra arguments. It is called on every start."""
        actor = SupervisedActor(
            self.ray, self._actor_class, self._settings, name, lambda: self._common_arguments + make_role_arguments()
        )
        self._actors.append(actor)
        return actor

    def wait_until_ready(self) -> None:
        while starting_actors := [actor for actor in self._actors if not actor.is_ready]:
            self.poll_result(starting_actors)

    def poll_result(self, actors: Sequence[SupervisedActor], timeout: float = POLL_SECONDS) -> JobResult | None:
        """Returns a result from the first of `actors` that has one. Also handles startup, failures and restarts."""
        actors_by_future = {actor.pending_calls[0].future: actor for actor in actors if actor.pending_calls}
        completed, _ = self.ray.wait(list(actors_by_future), timeout=timeout) if actors_by_future else ([], [])
        result = actors_by_future[completed[0]].receive_result() if completed else None
        for actor in self._actors:
            actor.check_health()
        if result is None:
            return None
        for level, message in result.log_records:
            if message not in self._logged_messages:  # all workers log the same messages
                self._logged_messages.add(message)
                log.log(level, "%s", message)
        return None if result.key is None else result

    def close(self) -> None:
        self._exit_stack.close()

    def _stop_actors(self) -> None:
        with suppress(ClusterLostError):  # the actors have died with the cluster
            for actor in self._actors:
                actor.request_shutdown()
            for actor in self._actors:
                actor.kill_actor()
