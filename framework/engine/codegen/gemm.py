"""Replaces a library matmul by calls to Inductor's register-blocked micro-kernel.

A library repacks its operands in each call, which dominates at these sizes. Inductor's own template around the
micro-kernel takes a third of a second to generate for each matmul, and accepts only contiguous operands.
"""

import math
from functools import cache
from types import SimpleNamespace

import torch
import torch._inductor.lowering  # first, or the next import is circular
from torch._inductor.codegen.cpp_micro_gemm import CppMicroGemmFP32Vec
from torch._inductor.codegen.cpp_utils import GemmBlocking
from torch._inductor.cpu_vec_isa import pick_vec_isa

from noisyrl.framework.engine.codegen.calls import KernelCall, OperatorCall, View

aten = torch.ops.aten

_MAX_BLOCK_DEPTH = 256  # keeps a block of the right operand in the L2 cache
_MIN_MULTIPLICATIONS_PER_THREAD = 250_000


def get_vector_length() -> int:
    """The column count of the right operand must be a multiple of this. It is 0 without SIMD instructions."""
    return pick_vec_isa().bit_width() // 32


def select_gemm_kernel(call: OperatorCall, thread_count: int) -> KernelCall | None:
    if call.operator not in (aten.mm.out, aten.bmm.out) or not get_vector_length():
        return None
    left, right, product = *call.arguments, call.keywords["out"]
    is_supported = product.dtype == torch.float32 and right.strides[-1] == product.strides[-1] == 1
    if not is_supported or right.shape[-1] % get_vector_length() or 0 in (*left.shape, *right.shape):
        return None
    multiplication_count = math.prod(product.shape) * left.shape[-1]
    is_large = multiplication_count >= 2 * _MIN_MULTIPLICATIONS_PER_THREAD
    source = _generate_loops(left, right, product, thread_count if is_large else 1)
    return KernelCall(source, ("const float*", "const float*", "float*"), (left, right, product), multiplication_count)


@cache
def generate_micro_kernel() -> str:
    """Defines `micro_kernel`. The left operand is read one element at a time, so it can have any strides."""
    dtype, blocking = torch.float32, GemmBlocking(1, get_vector_length(), 1)
    generator = CppMicroGemmFP32Vec("micro", dtype, dtype, dtype, dtype, blocking)
    source = generator.codegen_define(SimpleNamespace(assert_function="TORCH_CHECK"))  # type: ignore[arg-type]
    source = source[: source.index("template <bool accum")]
    for old, new in ("A[row * lda + k]", "A[row * lda + k * A_STEP]"), ("bool prefetch=false", "int64_t A_STEP"):
        if old not in source:
            raise NotImplementedError(f"Inductor's micro-kernel no longer contains '{old}'")
        source = source.replace(old, new)
    return source.replace("inline void", "C10_ALWAYS_INLINE void")


def _generate_loops(left: View, right: View, product: View, thread_count: int) -> str:
    (row_count, depth), column_count = left.shape[-2:], right.shape[-1]
    batch_count = left.shape[0] if len(left.shape) == 3 else 1
    (a_batch, a_row, a_step), (b_batch, b_row, _), (c_batch, c_row, _) = (
        (0, *view.strides)[-3:] for view in (left, right, product)
    )
    block_rows, block_columns = _choose_register_block(row_count, column_count)
    is_parallel = thread_count > 1
    lines = [f"for (int64_t i = 0; i < {batch_count}; ++i)" + " {"]
    for depths, block_depth in _split_range(depth, _MAX_BLOCK_DEPTH, separate_first=True):
        lines.append(_open_loop("k", depths))
        for rows, height in _split_range(row_count, block_rows):
            # A static schedule gives a thread the same rows for each k, so it needs no barrier.
            lines += ["#pragma omp for schedule(static) nowait"] * is_parallel + [_open_loop("m", rows)]
            for columns, width in _split_range(column_count, block_columns):
                lines += [
                    _open_loop("n", columns),
                    f"micro_kernel<{height}, {width}, {int(depths.start > 0)}, {a_step}>(",
                    f"A + i * {a_batch} + m * {a_row} + k * {a_step}, B + i * {b_batch} + k * {b_row} + n,",
                    f"C + i * {c_batch} + m * {c_row} + n, {block_depth}, {a_row}, {b_row}, {c_row}); }}",
                ]
            lines.append("}")
        lines.append("}")
    pragma = [f"#pragma omp parallel num_threads({thread_count})"] * is_parallel
    return "\n".join(["void kernel(const float* A, const float* B, float* C) {", *pragma, *lines, "}}"])


def _choose_register_block(row_count: int, column_count: int) -> tuple[int, int]:
    """Returns the rows and columns of the accumulators, which must leave a few registers for the operands."""
    vector_length = get_vector_length()
    accumulator_count = 12 if vector_length == 8 else 16  # AVX2 has 16 registers, and AVX-512 and NEON have 32
    vector_count = min(column_count // vector_length, 2 if row_count >= 4 else 4 if row_count > 1 else 8)
    max_rows = min(accumulator_count // vector_count, 8)
    block_count = -(-row_count // max_rows)
    return -(-row_count // block_count), vector_count * vector_length


def _split_range(size: int, step: int, separate_first: bool = False) -> list[tuple[range, int]]:
    """Covers `size` with blocks of `step` and a remainder. Returns the start indices and the size of each kind."""
    end = size - size % step
    first_end = min(step, end) if separate_first else 0
    parts = range(0, first_end, step), range(first_end, end, step), range(end, size, size % step or 1)
    return [(part, part.step) for part in parts if part]


def _open_loop(name: str, indices: range) -> str:
    return f"for (int64_t {name} = {indices.start}; {name} < {indices.stop}; {name} += {indices.step})" + " {"
