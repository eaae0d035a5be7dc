"""Selects the library for each matmul of a traced graph on a CPU.

Torch's default, MKL, uses only narrow SIMD instructions on non-Intel processors. oneDNN does not, but costs 10
microseconds a call, so it is used only for large matmuls.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, fx

aten = torch.ops.aten

_MIN_MULTIPLICATIONS = 1_500_000
_MIN_DIMENSION = 16


def select_onednn_matmul(node: fx.Node) -> Callable[..., Tensor] | None:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs or not _is_onednn_faster():
        return None
    *bias, left, right = (argument.meta["value"] for argument in node.args)  # type: ignore[union-attr]
    dims = (*left.shape, right.shape[1])
    is_large = left.numel() * dims[2] >= _MIN_MULTIPLICATIONS and min(dims) >= _MIN_DIMENSION
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    if not (is_large and is_dense and left.dtype == torch.float32 and all(part.shape == dims[2:] for part in bias)):
        return None
    linear = torch.ops.mkldnn._linear_pointwise.default._op
    if bias:
        return lambda bias, left, right: linear(left, right.t(), bias, "none", [], "")
    return lambda left, right: linear(left, right.t(), None, "none", [], "")


@cache
def _is_onednn_faster() -> bool:
    processor = torch.cpu.get_capabilities()
    is_amd = "AMD" in processor.get("cpu_name", "")
    return is_amd and bool(processor.get("avx512_f")) and torch.backends.mkldnn.is_available()
