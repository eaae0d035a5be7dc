"""Rewrites for a CPU build: matmuls in layouts that suit `gemm`, and operators that Inductor would leave to ATen."""

import math
import operator
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order
from torch.nn import functional as F

from noisyrl.framework.engine.codegen.gemm import get_vector_length
from noisyrl.framework.engine.lowering import BASE_REWRITES, Rewrites, materialise

aten = torch.ops.aten

_MAX_ELEMENTWISE_DEPTH = 2  # a matmul with this inner size fuses with the operators after it
_MAX_DOT_PRODUCT_ROWS = 2  # up to this, dot products are cheaper than transposing the right operand
_MULTIPLICATIONS_PER_COPY = 16  # the cost of copying one element
_MIN_ROWS_FOR_MATMUL_SUM = 16
_NORM_CHUNK_COUNT, _MIN_NORM_SIZE = 8, 1024
_MAX_EXACT_FLOAT32 = 2**24
_MAX_CUMSUM_LENGTH = 64  # the rewrite's cost is quadratic


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _mm(left, right)
    return product + bias if (alpha, beta) == (1, 1) else alpha * product + beta * bias


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return _bmm(left[None], right[None])[0]


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    """As left @ right or as (right.T @ left.T).T, whichever copies less memory."""
    (rows, inner), columns = left.shape[1:], right.shape[2]
    if not (left.numel() and right.numel()) or left.dtype != torch.float32 or not get_vector_length():
        return torch.bmm(left, right)
    if inner <= _MAX_ELEMENTWISE_DEPTH:
        return reduce(operator.add, (left[:, :, index, None] * right[:, None, index] for index in range(inner)))
    if rows <= _MAX_DOT_PRODUCT_ROWS and left.is_contiguous() and right.mT.is_contiguous():
        return (materialise(left)[:, :, None] * right.mT[:, None]).sum(-1)
    # A transposed result usually has to be copied back.
    if _estimate_copy_cost(right.mT, left.mT) + rows * columns < _estimate_copy_cost(left, right):
        return _blocked_bmm(right.mT, left.mT).mT
    return _blocked_bmm(left, right)


def _estimate_copy_cost(left: Tensor, right: Tensor) -> float:
    (rows, inner), columns = left.shape[1:], right.shape[2]
    padding = -columns % get_vector_length()
    copied = inner * (columns + padding) * (padding > 0 or right.stride(2) != 1)
    return copied + rows * inner * padding / _MULTIPLICATIONS_PER_COPY


def _blocked_bmm(left: Tensor, right: Tensor) -> Tensor:
    columns = right.shape[2]
    if padding := -columns % get_vector_length():
        right = F.pad(right, (0, padding))
    right = _to_row_major(right)
    # Inductor would turn a `bmm` of one row into a reduction.
    product = (torch.mm(left[0], right[0])[None] if len(left) == 1 else torch.bmm(left, right))[..., :columns]
    # Later operators on a few columns, such as two logits, then vectorise over the rows.
    return _to_row_major(product.mT).mT if columns < get_vector_length() <= left.shape[1] else product


def _to_row_major(x: Tensor) -> Tensor:
    """Inductor would drop a plain `contiguous()`, and choose a different layout."""
    return force_stride_order(x, (x.shape[1] * x.shape[2], x.shape[2], 1))


def _sum(x: Tensor, dims: list[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """The gradient of a bias, as a matmul. Inductor would sum each column in one chain of dependent additions."""
    if x.dtype == torch.bool and dtype is None and x.numel() <= _MAX_EXACT_FLOAT32:  # int64 vectors are slow
        return torch.where(x, 1.0, 0.0).sum(dims, keepdim).long()
    is_column_sum = x.dim() == 2 and dims == [0] and x.dtype == torch.float32 and dtype is None and x.is_contiguous()
    if not is_column_sum or len(x) < _MIN_ROWS_FOR_MATMUL_SUM or x.shape[1] % (get_vector_length() or math.inf):
        return x.sum(dims, keepdim, dtype=dtype)
    total = _mm(x.new_ones(1, len(x)), x)
    return total if keepdim else total[0]


def _vector_norm(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Adds several chunks elementwise first, which shortens the chain of dependent additions."""
    if args not in ((), (2,)) or kwargs or x.dim() != 1 or x.dtype != torch.float32 or len(x) < _MIN_NORM_SIZE:
        return aten.linalg_vector_norm(x, *args, **kwargs)
    *chunks, remainder = x.split([len(x) // _NORM_CHUNK_COUNT] * _NORM_CHUNK_COUNT + [len(x) % _NORM_CHUNK_COUNT])
    return (reduce(operator.add, (chunk * chunk for chunk in chunks)).sum() + (remainder * remainder).sum()).sqrt()


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, *options: Any
) -> Any:
    """The schema of `native_batch_norm` does not declare that it writes the running statistics."""
    statistics = () if mean is None else (mean, variance)
    return aten._native_batch_norm_legit(x, weight, bias, *statistics, *options)


def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """As a product with a triangle of ones, which adds the terms in order."""
    if x.dtype != torch.float32 or dtype or not x.dim() or not 0 < x.shape[dim] <= _MAX_CUMSUM_LENGTH:
        return x.cumsum(dim, dtype=dtype)
    indices = torch.arange(x.shape[dim], dtype=x.dtype)
    triangle, terms = torch.where(indices[:, None] <= indices, 1.0, 0.0), x.movedim(dim, -1)
    rows = materialise(terms.reshape(-1, len(indices)).contiguous())
    sums = _mm(torch.where(rows.abs() < math.inf, rows, 0), triangle)
    # Zero times infinity is NaN, so such terms are counted instead: inf as 1, -inf as `base`, and NaN as both.
    base = 2.0 * _MAX_CUMSUM_LENGTH
    counts = _mm(torch.where(rows < math.inf, 0.0, 1.0) + torch.where(rows > -math.inf, 0.0, base), triangle)
    has_positive, has_negative = counts > (counts / base).floor() * base, counts >= base
    sums = sums + torch.where(has_positive, math.inf, 0.0) - torch.where(has_negative, math.inf, 0.0)
    return sums.reshape(terms.shape).movedim(-1, dim)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The gradient of gathering one element from each row is elementwise."""
    if not x.dim() or not index.shape == source.shape == x.narrow(dim, 0, 1).shape:
        return x.scatter_add(dim, index, source)
    positions = torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    return torch.where(positions == index, x + source, x)


CPU_REWRITES: Rewrites = BASE_REWRITES | {
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.sum.dim_IntList: _sum,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.native_batch_norm.default: _batch_norm,
    aten.cumsum.default: _cumsum,
    aten.scatter_add.default: _scatter_add,
}
