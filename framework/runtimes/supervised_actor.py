"""A Ray actor that is restarted when it dies, raises or hangs."""

import logging
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic, sleep
from types import ModuleType
from typing import Any, NamedTuple

from noisyrl.errors import RunError
from noisyrl.framework.config.schema import RuntimeSettings
from noisyrl.framework.processes.jobs import JobResult
from noisyrl.framework.runtimes.heartbeat import HeartbeatMonitor

log = logging.getLogger(__name__)

_STARTUP_TIMEOUT_SECONDS = 180  # many workers may import torch on few cores
_SHUTDOWN_TIMEOUT_SECONDS = 30
_EXIT_DELAY_SECONDS = 0.2  # Ray reports an actor's death just before its process and any simulators exit
_FAILURE_COUNT_RESET_SECONDS = 600


class PendingCall(NamedTuple):
    future: Any  # a Ray ObjectRef
    key: Any  # copied to the result; None for startup and shutdown


class SupervisedActor:
    """`make_arguments` returns the arguments of `Worker.load_role`. It is called on every start."""

    def __init__(
        self, ray: ModuleType, actor_class: Any, settings: RuntimeSettings, name: str, make_arguments: Callable[[], Any]
    ) -> None:
        self._ray, self._actor_class, self._settings = ray, actor_class, settings
        self._name, self._make_arguments = name, make_arguments
        self._failure_count = 0
        self._has_started = False
        self._start_actor()

    def _start_actor(self) -> None:
        self.is_ready = False
        self.pending_calls: deque[PendingCall] = deque()
        self._shutdown_deadline: float | None = None
        self._start_time = monotonic()
        self._monitor = HeartbeatMonitor(self._settings.hang_seconds, _STARTUP_TIMEOUT_SECONDS)
        self._actor = self._actor_class.remote(self._monitor.key, self._settings.hang_seconds)
        self.submit(None, "load_role", *self._make_arguments())

    def submit(self, key: Any, method_name: str, *arguments: Any, pickled_arguments: Sequence[Any] = ()) -> None:
        """`pickled_arguments` follow `arguments`. Each is bytes, or an ObjectRef to bytes."""
        if not self.pending_calls and self.is_ready:
            self._monitor.reset_deadline()  # idle time does not count towards runtime.hang_seconds
        future = self._actor.call.remote(pickle.dumps((method_name, *arguments)), *pickled_arguments)
        self.pending_calls.append(PendingCall(future, key))

    def receive_result(self) -> JobResult | None:
        """Removes the oldest pending call, which must have completed. Returns None if it failed."""
        call = self.pending_calls.popleft()
        if self._shutdown_deadline is not None:
            self._restart_actor()
            return None
        try:
            result: JobResult = pickle.loads(self._ray.get(call.future))
        except self._ray.exceptions.RayTaskError as error:
            result = JobResult(trace=str(error))
        except self._ray.exceptions.RayError as error:
            self._handle_failure(f"died. {_describe_actor_death(error)}")
            return None
        if result.fatal_error_class:
            raise result.fatal_error_class(result.error)
        if result.trace:
            self._handle_failure(f"failed:\n{result.trace.rstrip()}")
            return None
        self._monitor.reset_deadline()
        if monotonic() - self._start_time > _FAILURE_COUNT_RESET_SECONDS:
            self._failure_count = 0
        self.is_ready = self._has_started = True
        result.key = call.key
        return result

    def check_health(self) -> None:
        """Must be called frequently while calls are pending."""
        if self._shutdown_deadline is not None:
            if monotonic() > self._shutdown_deadline:
                self._restart_actor()
        elif self.pending_calls and self._monitor.has_timed_out():
            if self._monitor.has_heartbeat:
                cause = f"made no progress for {self._settings.hang_seconds:g} s (runtime.hang_seconds)."
                cause += f" Stack trace:\n{self._monitor.stack_trace.rstrip()}" if self._monitor.stack_trace else ""
            else:
                cause = f"did not start. Available cluster resources: {self._ray.available_resources()}."
            self._handle_failure(cause)

    def request_shutdown(self) -> None:
        """Asks the actor to close its environments, and discards its pending calls."""
        if self._shutdown_deadline is None:
            self.is_ready = False
            self._shutdown_deadline = monotonic() + min(_SHUTDOWN_TIMEOUT_SECONDS, self._settings.hang_seconds)
            self._monitor.request_interrupt()
            self.pending_calls = deque([PendingCall(self._actor.close.remote(), None)])

    def kill_actor(self) -> None:
        """Call after `request_shutdown`."""
        if self.pending_calls and self._shutdown_deadline is not None:
            self._ray.wait([self.pending_calls[0].future], timeout=max(0, self._shutdown_deadline - monotonic()))
        self._monitor.delete_keys()  # first, because it raises on a lost cluster, where `ray.kill` would block forever
        self._ray.kill(self._actor)

    def _handle_failure(self, cause: str) -> None:
        self._failure_count += 1
        max_restarts = self._settings.max_restarts
        self.request_shutdown()
        if not self._has_started or not max_restarts:
            raise RunError(f"{self._name} {cause}")
        if self._failure_count > max_restarts:
            raise RunError(f"{self._name} exceeded runtime.max_restarts={max_restarts}. It {cause}")
        log.warning("%s %s\nRestarting it (restart %d of %d).", self._name, cause, self._failure_count, max_restarts)

    def _restart_actor(self) -> None:
        """Waits for the failed actor to exit, because its replacement reuses its environment indices and ports."""
        self.kill_actor()
        with suppress(self._ray.exceptions.RayError):
            self._ray.get(self._actor.close.remote(), timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        sleep(_EXIT_DELAY_SECONDS)
        self._start_actor()


def _describe_actor_death(error: Exception) -> str:
    """Ray's message lists identifiers; only its last line gives possible causes."""
    detail = str(error).strip().splitlines()[-1]
    return "Its process was killed, crashed or ran out of memory." if "SYSTEM_ERROR" in detail else detail
