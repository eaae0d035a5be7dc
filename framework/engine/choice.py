"""Resolves `train.engine` and the numeric settings of the process. Depends only on the config and the machine."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from noisyrl.errors import UsageError
from noisyrl.framework.engine.build import has_compiler
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.machine import disable_heap_trimming

MIN_UPDATES_TO_COMPILE = 25_000  # at which the time saved about equals that of a cold build
_WORK_PER_EXTRA_UPDATE = 4e6  # the parameter_count * row_count at which compiling saves twice as much time


def estimate_update_cost(update_count: int, parameter_count: int, row_count: int) -> int:
    """Returns the number of updates of a tiny network for which compiling would save the same time."""
    return int(update_count * (1 + parameter_count * row_count / _WORK_PER_EXTRA_UPDATE))


def choose_engine(requested: str, update_count: int, device: torch.device, resumed_engine: str | None = None) -> Engine:
    """`resumed_engine` is the engine of the run that is being resumed."""
    if requested == "compiled" and not has_compiler():
        raise UsageError("train.engine=compiled needs a C++ compiler, and none is on the PATH. Use train.engine=auto.")
    if requested != "auto":
        return Engine(requested)
    should_compile = resumed_engine == "compiled" if resumed_engine else update_count >= MIN_UPDATES_TO_COMPILE
    return Engine("compiled" if should_compile and device.type == "cpu" and has_compiler() else "traced", True)


def choose_device(requested: str) -> torch.device:
    if requested == "cpu":
        return torch.device("cpu")
    kind, _, index = requested.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise UsageError(f"train.device must be cpu, cuda or cuda:N, not '{requested}'.")
    if int(index or 0) >= torch.cuda.device_count():
        raise UsageError(f"train.device={requested}: torch.cuda.device_count() is {torch.cuda.device_count()}.")
    return torch.device("cuda", int(index or 0))


@contextmanager
def use_float32_default() -> Iterator[None]:
    """Observations, weights and checkpoints are float32, regardless of the caller's default dtype."""
    saved_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(saved_dtype)


@contextmanager
def configure_torch(thread_count: int) -> Iterator[None]:
    """Sets the thread count, and flushes denormals: Adam's moments decay into them, and they are very slow."""
    saved_thread_count = torch.get_num_threads()
    saved_flush = bool(torch.tensor(1e-40, dtype=torch.float32) * 1.0 == 0)
    saved_validation = torch.distributions.Distribution._validate_args
    disable_heap_trimming()
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)  # it branches on values, so cannot be traced
    try:
        with torch.enable_grad(), use_float32_default():
            yield
    finally:
        torch.set_num_threads(saved_thread_count)
        torch.set_flush_denormal(saved_flush)
        torch.distributions.Distribution.set_default_validate_args(saved_validation)
