"""Distinguishes a hung worker from a slow one, and lets the driver interrupt a blocked environment call.

Sender and monitor communicate through Ray's key-value store, which does not need the worker's main thread.
"""

import json
import os
import secrets
import signal
import sys
import threading
import traceback
from time import monotonic
from types import FrameType

from noisyrl.framework.processes.ray_internals import ClusterLostError, call_key_value_store


def _compute_interval(hang_seconds: float) -> float:
    return min(0.5, hang_seconds / 10)


class HeartbeatSender:
    """Runs in the worker. Skips a heartbeat if the main thread is in the same environment call as at the last check."""

    def __init__(self, key: str, hang_seconds: float) -> None:
        self._key, self._interval = key, _compute_interval(hang_seconds)
        self._stop_event = threading.Event()
        if os.name == "posix":
            signal.signal(signal.SIGUSR2, self._interrupt_env_call)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def stop(self) -> None:
        self._stop_event.set()

    def _interrupt_env_call(self, signal_number: int, frame: FrameType | None) -> None:
        if not self._stop_event.is_set() and _find_env_call()[0] is not None:
            raise SystemExit("The driver requested the shutdown of this worker.")

    def _send_heartbeats(self) -> None:
        heartbeat_count, previous_call = 0, None
        while not self._stop_event.wait(self._interval):
            call, inner_frames = _find_env_call()
            is_blocked = call is not None and call is previous_call
            heartbeat_count, previous_call = heartbeat_count + (not is_blocked), call
            stack_trace = "".join(traceback.StackSummary.extract(inner_frames).format()) if is_blocked else ""
            try:
                call_key_value_store("put", self._key, json.dumps([heartbeat_count, stack_trace]).encode(), True)
                should_interrupt = call is not None and call_key_value_store("exists", f"{self._key}/interrupt")
            except ClusterLostError:
                continue  # the driver decides whether the loss is permanent
            if should_interrupt and os.name == "posix":
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)


def _find_env_call() -> tuple[FrameType | None, list[tuple[FrameType, int]]]:
    """Returns the main thread's innermost frame in `noisyrl.envs`, and the frames that it called, outermost first."""
    inner_frames: list[tuple[FrameType, int]] = []
    for frame, line_number in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]):
        if frame.f_globals.get("__name__", "").startswith("noisyrl.envs."):
            return frame, inner_frames[::-1]
        inner_frames.append((frame, line_number))
    return None, []


class HeartbeatMonitor:
    """Runs in the driver. `startup_seconds` extends the first deadline, to cover the worker's imports."""

    def __init__(self, hang_seconds: float, startup_seconds: float) -> None:
        self.key = secrets.token_hex(8)
        self.stack_trace = ""  # of the worker, while it is blocked
        self.has_heartbeat = False
        self._interval = _compute_interval(hang_seconds)
        self._timeout = hang_seconds + 2 * self._interval
        self._heartbeat_count = 0
        self._next_poll_time = monotonic()
        self._deadline = monotonic() + self._timeout + startup_seconds

    def reset_deadline(self) -> None:
        """Also called for each result, which counts as a heartbeat and saves a poll."""
        now = monotonic()
        self._next_poll_time, self._deadline, self.has_heartbeat = now + self._interval, now + self._timeout, True

    def has_timed_out(self) -> bool:
        if monotonic() < self._next_poll_time:
            return False
        self._next_poll_time = monotonic() + self._interval
        heartbeat_count, self.stack_trace = json.loads(call_key_value_store("get", self.key) or '[0, ""]')
        if heartbeat_count != self._heartbeat_count:
            self._heartbeat_count = heartbeat_count
            self.reset_deadline()
        return monotonic() > self._deadline

    def request_interrupt(self) -> None:
        call_key_value_store("put", f"{self.key}/interrupt", b"1", True)

    def delete_keys(self) -> None:
        call_key_value_store("del", self.key, True)  # by prefix
