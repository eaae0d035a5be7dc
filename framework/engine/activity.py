"""Tells the rest of a run when, and for how long, its thread is capturing or compiling a graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from time import perf_counter

# Takes the graph's label, and returns a context manager that encloses its compilation.
CompileObserver = Callable[[str], AbstractContextManager[object]]


class _Activity(threading.local):
    def __init__(self) -> None:
        self.build_seconds = 0.0
        self.observers: list[CompileObserver] = []


_activity = _Activity()


def get_build_seconds() -> float:
    """Returns this thread's total time in `measure_build`."""
    return _activity.build_seconds


def read_work_clock() -> float:
    """Like `perf_counter`, but it does not count the time in `measure_build`."""
    return perf_counter() - _activity.build_seconds


@contextmanager
def measure_build() -> Iterator[None]:
    start_time = read_work_clock()
    try:
        yield
    finally:
        _activity.build_seconds += read_work_clock() - start_time


@contextmanager
def observe_compilations(observer: CompileObserver) -> Iterator[None]:
    _activity.observers.append(observer)
    try:
        yield
    finally:
        _activity.observers.remove(observer)


@contextmanager
def notify_observers(label: str) -> Iterator[None]:
    with ExitStack() as stack:
        for observer in _activity.observers:
            stack.enter_context(observer(label))
        yield
