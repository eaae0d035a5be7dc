"""A build as an AOTInductor package, for a GPU and for Windows."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, fx

from noisyrl.framework.engine.dry_run import Graph, make_repeatable

SUFFIX = ".pt2"
_INDUCTOR_OPTIONS = {"aot_inductor.precompile_headers": False, "cpp.enable_floating_point_contract_flag": "fast"}


def write_build(module: fx.GraphModule, state: list[Tensor], path: Path) -> None:
    # Slow to import, and a cached build does not need them.
    from torch._inductor import aoti_compile_and_package

    from noisyrl.framework.engine.lowering import BASE_REWRITES, LoweredGraph

    program = torch.export.export(LoweredGraph(module, BASE_REWRITES), tuple(tensor.clone() for tensor in state))
    aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(_INDUCTOR_OPTIONS))


def load_build(path: Path, state: list[Tensor]) -> Graph:
    device_index = state[0].device.index if state[0].is_cuda else -1
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, device_index)
    return make_repeatable(partial(loader.run, state))
