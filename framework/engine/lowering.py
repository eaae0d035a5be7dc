"""Rewrites the operators of a graph for which Inductor would generate slow code, or call a library."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._inductor.inductor_prims import force_stride_order

aten = torch.ops.aten

Rewrites = dict[Any, Callable[..., Any]]  # each function replaces the operator that is its key

# A minimax fit of tanh(x) / x up to the saturation, as polynomials in x^2 with the highest degree first.
_TANH_SATURATION = 7.8
_TANH_NUMERATOR = 1.56885314e-08, 2.21946666e-05, 0.0035889321, 0.134588793, 1.0
_TANH_DENOMINATOR = 8.70000292e-07, 0.000344020431, 0.0262296908, 0.467922091, 1.0


class LoweredGraph(nn.Module):
    """Runs a graph with the rewritten operators."""

    def __init__(self, module: fx.GraphModule, rewrites: Rewrites) -> None:
        super().__init__()
        self._rewriter = _Rewriter(module, rewrites)

    def forward(self, *state: Tensor) -> list[Tensor]:
        return list(self._rewriter.run(*state))


class _Rewriter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, rewrites: Rewrites) -> None:
        super().__init__(module)
        self._rewrites = rewrites

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._rewrites.get(target, target)(*args, **kwargs)


def _view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The result of a rewritten matmul may be transposed, and that of a convolution may have another layout."""
    return x.reshape(shape)


def _lerp_(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Inductor's default decomposition selects between two formulas for each element."""
    return start.add_(weight * (end - start))


def _tanh(x: Tensor) -> Tensor:
    """Within a relative 4e-7 of tanh. The exact library function would take longer than the layer's matmul."""
    if x.dtype != torch.float32:
        return x.tanh()
    square = x * x
    dividend, divisor = _evaluate_polynomial(_TANH_NUMERATOR, square), _evaluate_polynomial(_TANH_DENOMINATOR, square)
    # A clamp, which must propagate NaN, takes more instructions.
    return materialise(torch.where(square > _TANH_SATURATION**2, torch.where(x > 0, 1.0, -1.0), x * dividend / divisor))


def _evaluate_polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    return reduce(lambda total, term: total * x + term, coefficients[2:], coefficients[0] * x + coefficients[1])


def _copysign(x: Tensor, sign: Tensor) -> Tensor:
    """The last operator of a factorised noise sample. Each result is read by a whole row of weights."""
    return materialise(x.copysign(sign))


def _clone(x: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    """Inductor transposes few channels one element at a time. Four frames of bytes are instead packed as integers."""
    is_stack = x.dtype == torch.uint8 and x.dim() == 4 and x.shape[1] == 4 and x.is_contiguous()
    if not (is_stack and memory_format == torch.channels_last and sys.byteorder == "little"):
        return x.clone(memory_format=memory_format)
    packed = reduce(operator.or_, (x[:, frame].int() << 8 * frame for frame in range(4)))
    return materialise(packed)[..., None].view(torch.uint8).permute(0, 3, 1, 2)


def materialise(x: Tensor) -> Tensor:
    """Stores `x` in a buffer. Inductor would otherwise recompute it for each element that reads it."""
    return force_stride_order(x, x.stride())


def _fused_adam_(*tensors: list[Tensor], lr: Tensor, grad_scale: Tensor, found_inf: Tensor, **options: Any) -> None:
    """Decomposes the operator so that it fuses with adjacent ones. Inductor would call an external kernel."""
    (parameters,), (gradient,), (mean,), (square,), _, (count,) = tensors
    beta1, beta2, commit = options["beta1"], options["beta2"], 1 - found_inf
    correction = (1 - beta2 ** count.double()).sqrt()
    step_size = commit * lr * correction / (1 - beta1 ** count.double())
    rates, square_limit = (commit * (1 - beta1), commit * (1 - beta2)), torch.where(commit > 0, torch.inf, -1.0)
    scalars = [step_size.float(), options["eps"] * correction.float(), 1 / grad_scale, *rates, square_limit]
    step_size, epsilon, scale, mean_rate, square_rate, square_limit = materialise(torch.stack(scalars)).unbind()
    gradient = gradient * scale
    # Zeroes a gradient that is not committed. A scalar condition would be converted to a mask for each vector.
    gradient = torch.where(gradient * gradient <= square_limit, gradient, 0)
    _lerp_(mean, gradient, mean_rate)
    _lerp_(square, gradient * gradient, square_rate)
    parameters.sub_(step_size * mean / (square.sqrt() + epsilon))


BASE_REWRITES: Rewrites = {
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.clone.default: _clone,
    aten.lerp_.Tensor: _lerp_,
    aten.tanh.default: _tanh,
    aten.copysign.Tensor: _copysign,
    aten._fused_adam_.tensor_lr: _fused_adam_,
}
