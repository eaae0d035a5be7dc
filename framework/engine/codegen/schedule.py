"""Divides a sequence of small kernels between two threads, such as an actor's to one and a critic's to the other.

Splitting each such kernel instead would move most of its operands between the cores' caches.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from noisyrl.framework.engine.codegen.calls import KernelCall, View

THREAD_COUNT = 2

# Estimates, in nanoseconds. They are constants, so that a build does not depend on timings.
_CALL_COST, _STATEMENT_COST, _MULTIPLICATION_COST = 10, 0.25, 0.03
_SIGNAL_COST, _BYTE_TRANSFER_COST, _FORK_COST = 500, 0.3, 3000
_LOOP = re.compile(r"(x\d+)<static_cast<int64_t>\((\d+)L+\); \1\+=static_cast<int64_t>\((\d+)")  # name, end, step


@dataclass(frozen=True)
class Task:
    thread: int
    prerequisite: int | None  # the index of the last call on the other thread that must finish first


def schedule_calls(calls: Sequence[KernelCall]) -> list[Task] | None:
    """Each thread keeps the order of `calls`. Returns None if one thread would be about as fast."""
    tasks: list[Task] = []
    end_times: list[float] = []
    free_times, total_cost = [0.0] * THREAD_COUNT, 0.0
    for index, call in enumerate(calls):
        dependencies, cost = dict(_find_dependencies(call, calls[:index])), estimate_cost(call)
        options = []
        for thread, free_time in enumerate(free_times):
            remote = {other: size for other, size in dependencies.items() if tasks[other].thread != thread}
            start_time = max([free_time, *(end_times[other] + _SIGNAL_COST for other in remote)])
            options.append((start_time + cost + _BYTE_TRANSFER_COST * sum(remote.values()), thread, remote))
        end_time, thread, remote = min(options, key=lambda option: option[:2])
        tasks.append(Task(thread, max(remote, default=None)))
        end_times.append(end_time)
        free_times[thread], total_cost = end_time, total_cost + cost
    return tasks if max(free_times) + _FORK_COST < total_cost else None


def estimate_cost(call: KernelCall) -> float:
    if call.multiplication_count:
        return _CALL_COST + _MULTIPLICATION_COST * call.multiplication_count
    trip_counts = {name: math.ceil(int(end) / int(step)) for name, end, step in _LOOP.findall(call.source)}
    return _CALL_COST + _STATEMENT_COST * math.prod(trip_counts.values()) * call.source.count("auto tmp")


def _find_dependencies(call: KernelCall, earlier_calls: Sequence[KernelCall]) -> Iterator[tuple[int, int]]:
    """Yields the index of each earlier call that must finish first, and the bytes that `call` reads from it."""
    accesses = list(call.iterate_accesses())
    buffers = {view.buffer for view, _ in accesses}
    for index, earlier in enumerate(earlier_calls):
        sizes = [
            min(_count_bytes(view), _count_bytes(other)) * other_writes
            for other, other_writes in earlier.iterate_accesses()
            if other.buffer in buffers
            for view, writes in accesses
            if view.buffer is other.buffer and (writes != other_writes or (writes and _may_overlap(view, other)))
        ]
        if sizes:
            yield index, sum(sizes)


def _may_overlap(first: View, second: View) -> bool:
    """Writes to separate parts of a concatenation are independent."""
    return first.byte_offset < _find_end(second) and second.byte_offset < _find_end(first)


def _find_end(view: View) -> int:
    last_index = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    return view.byte_offset + (last_index + 1) * view.dtype.itemsize


def _count_bytes(view: View) -> int:
    """A kernel receives all of a state tensor, and usually reads a small part."""
    return math.prod(view.shape) * view.dtype.itemsize * (view.buffer.kind != "state")
