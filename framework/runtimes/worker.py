"""The Ray actor class and the roles that it hosts."""

import logging
import os
import pickle
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from noisyrl.envs.calls import EnvCall
from noisyrl.envs.instances import EnvFactory
from noisyrl.framework.blueprint import CPU, Blueprint
from noisyrl.framework.components.exploration import open_exploration
from noisyrl.framework.components.learner import Learner
from noisyrl.framework.components.tester import Score
from noisyrl.framework.engine.activity import read_work_clock
from noisyrl.framework.engine.choice import configure_torch
from noisyrl.framework.networks.weights import import_weights
from noisyrl.framework.processes.exit_command import register_exit_command
from noisyrl.framework.processes.jobs import JobResult, call_and_capture_errors
from noisyrl.framework.runtimes.collectors import get_collector_state, open_collector
from noisyrl.framework.runtimes.evaluator import open_tester
from noisyrl.framework.runtimes.heartbeat import HeartbeatSender
from noisyrl.framework.runtimes.messages import CollectionRequest, CollectionResult, CollectorInitialState, State
from noisyrl.framework.seeding import Seed
from noisyrl.framework.user_code.transfer import UserCode


class CollectorRole:
    def __init__(
        self,
        blueprint: Blueprint,
        factory: EnvFactory,
        worker_index: int,
        initial_state: CollectorInitialState,
        env_calls: list[EnvCall],
        schedules: dict[str, Any],
    ) -> None:
        """`env_calls` and `schedules` are the changes by callbacks, which may be newer than `blueprint`."""
        self._blueprint = blueprint = replace(blueprint, worker_index=worker_index, env_calls=env_calls)
        self.replace_schedules(schedules)
        self._learner: Learner = blueprint.build("learner", blueprint.build_network())
        self._buffer = blueprint.build("replay") if blueprint.algorithm.gradients_in_workers else None
        exploration = open_exploration(blueprint)
        self._shared_weights = [part.weights for part in (self._learner, exploration) if part is not None]
        self._collector = open_collector(blueprint, factory, self._learner, initial_state, exploration)

    def collect(self, request: CollectionRequest, weights: Sequence[Sequence[NDArray[Any]]] = ()) -> CollectionResult:
        start_time = read_work_clock()
        for shared, arrays in zip(self._shared_weights, weights, strict=False):  # unchanged weights are not sent
            shared.load(arrays)
        fragment = self._collector.collect(*request)
        if self._buffer is None:
            return CollectionResult(fragment, read_work_clock() - start_time)
        progress = self._blueprint.config.train.progress(request.step)
        self._buffer.add(fragment)
        (batch,) = self._buffer.sample_batches(1, progress)
        gradients = self._learner.compute_gradients(batch, progress)
        fragment = replace(fragment, noise=None)
        return CollectionResult(fragment, read_work_clock() - start_time, gradients, self._learner.engine_name)

    def call_envs(self, call: EnvCall) -> list[Any]:
        return self._collector.call_envs(call)

    def replace_schedules(self, definitions: dict[str, Any]) -> None:
        self._blueprint.scheduler.replace_schedules(definitions)

    def get_state(self) -> State | None:
        return get_collector_state(self._collector)

    def close(self) -> None:
        self._collector.close()


class EvaluatorRole:
    def __init__(self, blueprint: Blueprint, factory: EnvFactory) -> None:
        self._network = blueprint.build_network()
        self._tester = open_tester(blueprint, factory, self._network)

    def evaluate(self, weights: dict[str, Any], seed: Seed) -> Score:
        import_weights(self._network, weights)
        return self._tester.evaluate(seed)

    def close(self) -> None:
        self._tester.close()


class Worker:
    """Hosts one `CollectorRole` or `EvaluatorRole`, and closes its environments when any call fails."""

    def __init__(self, heartbeat_key: str, hang_seconds: float) -> None:
        if os.name == "posix" and os.getpgrp() == os.getpid():
            # Ray also kills a worker's simulators, but not if the driver was killed.
            self._exit_pipe = register_exit_command(f"kill -KILL -{os.getpid()}")
        self._heartbeat = HeartbeatSender(heartbeat_key, hang_seconds)
        self._resources = ExitStack()
        self._role: Any = self
        logging.getLogger("noisyrl").setLevel(logging.INFO)

    def call(self, pickled_call: bytes, *pickled_arguments: bytes) -> bytes:
        """Takes `(method_name, *arguments)` and returns a JobResult, both pickled: Ray's serialiser is much slower."""
        if self._role is None:  # a call that was queued behind a failure must not step a closed simulator
            return pickle.dumps(JobResult())
        method_name, *arguments = pickle.loads(pickled_call)
        arguments += map(pickle.loads, pickled_arguments)
        result = call_and_capture_errors(getattr(self._role, method_name), *arguments)
        if result.trace:
            self.close()
        return pickle.dumps(result)

    def load_role(self, user_code: UserCode, pickled_setup: bytes, role_class: type, *arguments: Any) -> None:
        """`pickled_setup` is `(blueprint, factory)`, which can be unpickled only after `user_code` is installed."""
        user_code.install(Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="noisyrl-"))))
        blueprint, factory = pickle.loads(pickled_setup)
        self._resources.enter_context(configure_torch(thread_count=1))
        role = role_class(replace(blueprint, device=CPU), factory, *arguments)
        self._role = self._resources.enter_context(closing(role))

    def close(self) -> None:
        self._heartbeat.stop()
        self._role = None
        try:
            self._resources.close()
        except Exception:  # a failed simulator often fails to close too, which must not mask its first error
            traceback.print_exc()
