"""Compiles a trace to native code, and caches the build."""

import logging
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from filelock import FileLock
from torch import Tensor, fx

from noisyrl.framework.console import suppress_log_warnings
from noisyrl.framework.engine import aot_package, native_library
from noisyrl.framework.engine.activity import notify_observers
from noisyrl.framework.engine.cache import get_cache_path, is_intact, write_atomically
from noisyrl.framework.engine.dry_run import Graph
from noisyrl.framework.engine.trace import Trace

log = logging.getLogger(__name__)


class BuildError(Exception):
    """Inductor or the C++ compiler could not build a graph."""


def has_compiler() -> bool:
    default = {"Windows": "cl", "Darwin": "clang++"}.get(platform.system(), "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def compile_trace(trace: Trace, label: str) -> Graph:
    module = trace.to_graph_module()
    backend = native_library if os.name == "posix" and all(tensor.is_cpu for tensor in trace.state) else aot_package
    try:
        path = get_cache_path(_make_cache_key(module, trace.state), backend.SUFFIX)
        if is_intact(path):
            with suppress(RuntimeError):
                return backend.load_build(path, trace.state)
            path.unlink(missing_ok=True)
        with notify_observers(label), FileLock(path.with_suffix(".lock")):
            if not is_intact(path):  # or else another process built it while this one waited for the lock
                _write_build(partial(backend.write_build, module, trace.state), path, label)
        return backend.load_build(path, trace.state)
    except OSError as error:
        raise BuildError(f"the cache directory is not writable ({error})") from None
    except RuntimeError as error:
        raise BuildError(f"loading the build failed ({_summarise_error(error)})") from error


def _write_build(write: Callable[[Path], None], path: Path, label: str) -> None:
    if path.exists():
        log.info("The cached build of %s is corrupt or has no checksum.", label)
    start_time = perf_counter()
    # The CUDA build of torch warns when it finds no GPU, and Inductor of deprecations within torch.
    with write_atomically(path) as output_path, suppress_log_warnings("torch.utils.cpp_extension"):
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                write(output_path)
        except Exception as error:
            raise BuildError(_summarise_error(error)) from error
    log.info("Compiled %s in %.1f s. Runs with the same tensor shapes reuse it.", label, perf_counter() - start_time)


def _summarise_error(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def _make_cache_key(module: fx.GraphModule, state: Sequence[Tensor]) -> object:
    inputs = [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in state]
    processor = (platform.machine(), sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads())
    gpus = [torch.cuda.get_device_name(tensor.device) for tensor in state[:1] if tensor.is_cuda]
    engine_source = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    vector_isa = torch.backends.cpu.get_cpu_capability()
    return module.code, inputs, torch.__version__, processor, vector_isa, gpus, engine_source
