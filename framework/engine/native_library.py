"""A CPU build as a shared library: Inductor's kernels, called in sequence on preallocated buffers."""

import ctypes
import gc
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from noisyrl.framework.engine.dry_run import Graph

SUFFIX = ".so"


def write_build(module: fx.GraphModule, state: list[Tensor], path: Path) -> None:
    was_collecting = gc.isenabled()
    gc.disable()  # Inductor allocates millions of objects, and frees few
    try:
        # Slow to import, and a cached build does not need them.
        from noisyrl.framework.engine.codegen.compiler import configure_compiler

        with configure_compiler() as compiler:
            with compiler.precompile_header():
                from noisyrl.framework.engine.codegen.inductor import record_calls
                from noisyrl.framework.engine.codegen.sources import generate_sources

                sources = generate_sources(record_calls(module, state))
            compiler.build_library(sources, path)
    finally:
        if was_collecting:
            gc.enable()


def load_build(path: Path, state: list[Tensor]) -> Graph:
    """The library holds the Python source of its own driver, which allocates its buffers and calls ATen for it."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(error) from error
    library.run_segment.restype = ctypes.c_char_p
    namespace: dict[str, Any] = {
        **{"torch": torch, "device": torch.device, "inf": torch.inf, "nan": torch.nan, "ctypes": ctypes},
        **{"state": state, "run_segment": library.run_segment, "view_memory": _view_memory},
        "assert_size_stride": torch._C._dynamo.guards.assert_size_stride,
    }
    driver = ctypes.c_char_p.in_dll(library, "driver_source").value or b""
    exec(compile(driver, "<noisyrl build>", "exec"), namespace)
    return namespace["graph"]


def _view_memory(base: Tensor, byte_offset: int, dtype: torch.dtype, shape: list[int], strides: list[int]) -> Tensor:
    offset = (base.storage_offset() * base.element_size() + byte_offset) // dtype.itemsize
    return torch.empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)
