"""The subprocess side of a benchmark. It runs in each library's virtual environment, so it has no dependencies.

The only argument of the subprocess is a `Job` as JSON. It responds with JSON lines.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, Literal

from workloads import EVAL_EVERY_STEPS, FIRST_SEED, Workload

_WARMUP_ROUNDS, _WARMUP_SECONDS, _WARMUP_UPDATES = 3, 0.5, 1000


@dataclass(frozen=True)
class Job:
    library: str
    work: Workload
    kind: Literal["laps", "act", "solve"] = "laps"
    threads: int = 1
    seed: int = FIRST_SEED
    goal: float = 0.0
    cap_seconds: float = float("inf")
    # noisyrl only
    preset: str = ""
    overrides: list[str] = field(default_factory=list)


def receive_job() -> Job:
    """Parse the job, and redirect stdout to stderr so that library output does not mix with responses."""
    global _responses
    _responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    values = json.loads(sys.argv[1])
    return Job(**values | {"work": Workload(**values["work"])})


def send_response(**values: Any) -> None:
    print(json.dumps(values), file=_responses, flush=True)


class LapTimer:
    """Warms up, then blocks training until a line on stdin gives the seconds of a lap, or requests "facts"."""

    def __init__(self, count_updates: Callable[[], int], get_info: Callable[[], dict[str, Any]]) -> None:
        self._count_updates, self._get_info = count_updates, get_info
        self._update_round_count, self._warmup_end_time = 0, float("inf")
        self._start: dict[str, float] = {}
        self._lap_end_time = 0.0

    def on_round_end(self, steps: int) -> None:
        if not self._start:
            if self._is_warm():
                send_response(is_warm=True)
                self._wait_for_request(steps)
        elif perf_counter() >= self._lap_end_time:
            send_response(**{name: value - self._start[name] for name, value in self._read_counters(steps).items()})
            self._wait_for_request(steps)

    def _is_warm(self) -> bool:
        """JAX recompiles in the second or third round, when its outputs become its inputs."""
        updates = self._count_updates()
        self._update_round_count += updates > 0
        if self._update_round_count == _WARMUP_ROUNDS:
            self._warmup_end_time = perf_counter() + _WARMUP_SECONDS
        return updates >= _WARMUP_UPDATES or perf_counter() > self._warmup_end_time

    def _read_counters(self, steps: int) -> dict[str, float]:
        """Count the updates first, since that blocks until JAX's queued updates finish."""
        updates = self._count_updates()
        return {"updates": updates, "steps": steps, "seconds": perf_counter(), "cpu_seconds": process_time()}

    def _wait_for_request(self, steps: int) -> None:
        while (request := sys.stdin.readline().strip()) == "facts":
            send_response(peak_mb=_read_peak_mb(), **self._get_info())
        if not request:
            sys.exit()
        self._start = self._read_counters(steps)
        self._lap_end_time = self._start["seconds"] + float(request)


def serve_actions(act: Callable[[], object], parameter_count: int) -> None:
    """Run laps in which a step is one call of `act`."""
    call_count = 0
    timer = LapTimer(lambda: call_count, lambda: {"parameters": parameter_count})
    while True:
        for _ in range(100):
            act()
        call_count += 100
        timer.on_round_end(call_count)


def _read_peak_mb() -> float | None:
    """Linux only. `getrusage` would count the parent's memory too."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return peak and int(peak[1]) * 1024 / 1e6


class JitClock:
    """Sums the spans in which graphs were traced or compiled. Nested spans count once."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def add(self, start_time: float, end_time: float) -> None:
        while self._spans and self._spans[-1][0] >= start_time:
            self._spans.pop()
        self._spans.append((start_time, end_time))

    @property
    def seconds(self) -> float:
        return sum(end_time - start_time for start_time, end_time in self._spans)


def exit_if_finished(job: Job, steps: int, seconds: float, jit_seconds: float, score: float, is_last: bool) -> None:
    """End a `solve` job if `score` reaches `job.goal`, or its step or time limit is reached."""
    seconds -= jit_seconds
    if score >= job.goal or is_last or seconds > job.cap_seconds:
        send_response(solved=score >= job.goal, seconds=seconds, jit_seconds=jit_seconds, steps=steps, score=score)
        sys.exit()


class SolveTimer:
    """Times a peer's `solve` job. Like noisyrl, it evaluates after the round in which an evaluation is due."""

    def __init__(self, job: Job, evaluate: Callable[[], float], jit: JitClock) -> None:
        self._job, self._evaluate, self._jit = job, evaluate, jit
        self._steps, self._seconds, self._jit_seconds = 0, 0.0, 0.0
        self._start_clock()

    def on_round_end(self, steps: int) -> None:
        is_last = steps >= self._job.work.total_steps
        if is_last or steps // EVAL_EVERY_STEPS > self._steps // EVAL_EVERY_STEPS:
            self._seconds += perf_counter() - self._start_time
            self._jit_seconds += self._jit.seconds - self._jit_before
            self._steps = steps
            exit_if_finished(self._job, steps, self._seconds, self._jit_seconds, self._evaluate(), is_last)
            self._start_clock()

    def _start_clock(self) -> None:
        self._jit_before, self._start_time = self._jit.seconds, perf_counter()
