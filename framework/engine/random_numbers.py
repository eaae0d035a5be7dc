"""Moves torch's random sampling out of a function, so that a graph of it is deterministic in its inputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisyrl.framework.engine.mode import OperatorMode
from noisyrl.framework.engine.purity import NotTraceableError

aten = torch.ops.aten

_MIN_UNIFORM = 2**-25  # half the spacing of float32 uniform samples


class UnsupportedSamplerError(NotTraceableError):
    """The function may be pure, but its sampler is no fixed transform of uniform or normal samples."""

    def __init__(self, sampler: str) -> None:
        names = ", ".join(operator.__name__ for operator in _SAMPLERS)
        super().__init__(f"it calls the unsupported sampler {sampler}", f"The supported samplers are: {names}.")


class RandomNumberBuffer:
    """Standard normal and uniform samples for `call_count` calls of a function, refilled from a generator."""

    def __init__(self, generator: torch.Generator, counts: Mapping[str, int], call_count: int = 1) -> None:
        self.generator = generator
        self.samples = {kind: torch.zeros(call_count, count, device=generator.device) for kind, count in counts.items()}
        self._fills = [getattr(samples, f"{kind}_") for kind, samples in self.samples.items() if samples.numel()]
        self._call_count, self._next_row = call_count, torch.zeros(1, dtype=torch.int64, device=generator.device)

    def take_row(self) -> dict[str, Tensor]:
        """Returns one call's samples. The row index is a tensor, so each repetition of a graph reads the next row."""
        if self._call_count == 1:
            return {kind: samples[0] for kind, samples in self.samples.items()}
        row = {kind: samples.index_select(0, self._next_row)[0] for kind, samples in self.samples.items()}
        self._next_row.copy_((self._next_row + 1) % self._call_count)
        return row

    def refill(self) -> None:
        for fill in self._fills:
            fill(generator=self.generator)


class SuppliedRandomNumbers(OperatorMode):
    """Computes each random operator from `samples`. If it is None, returns constants and counts the required size."""

    def __init__(self, device: torch.device, samples: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self.counts = {"normal": 0, "uniform": 0}
        self._device = device
        self._samples = samples

    def take_samples(self, kind: str, shape: Sequence[int]) -> Tensor:
        start = self.counts[kind]
        self.counts[kind] += math.prod(shape)
        if self._samples is None:
            return torch.full(tuple(shape), 0.5, device=self._device)
        return self._samples[kind][start : self.counts[kind]].view(tuple(shape))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func.overloadpacket not in _SAMPLERS:
            raise UnsupportedSamplerError(func.overloadpacket.__name__.lstrip("_"))
        arguments = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        out = arguments.pop("out", None)
        kind, transform = _SAMPLERS[func.overloadpacket]
        sample = transform(self.take_samples(kind, _get_shape(arguments)), arguments)
        if out is not None:
            return (out if out.shape == sample.shape else out.resize_(sample.shape)).copy_(sample)
        if func._schema.is_mutable:
            return args[0].copy_(sample)
        template = arguments.get("self", sample)
        return sample.to(arguments.get("device") or template.device, arguments.get("dtype") or template.dtype)


def _get_shape(arguments: dict[str, Any]) -> Sequence[int]:
    if "size" in arguments:
        return arguments["size"]
    if "n" in arguments:
        return [arguments["n"]]
    return np.broadcast_shapes(*(value.shape for value in arguments.values() if isinstance(value, Tensor)))


def _to_normal(standard: Tensor, arguments: dict[str, Any]) -> Tensor:
    std, mean = arguments.get("std", 1.0), arguments.get("mean", 0.0)
    return standard * std + mean if {"std", "mean"} & arguments.keys() else standard


def _to_uniform(uniform: Tensor, arguments: dict[str, Any]) -> Tensor:
    low, high = arguments.get("from", 0.0), arguments.get("to", 1.0)
    return uniform if (low, high) == (0.0, 1.0) else uniform * (high - low) + low


def _to_integers(uniform: Tensor, arguments: dict[str, Any]) -> Tensor:
    low = arguments.get("low", 0)
    return (uniform.double() * (arguments["high"] - low)).long() + low


def _to_exponential(uniform: Tensor, arguments: dict[str, Any]) -> Tensor:
    """The result is positive, because callers take its logarithm."""
    return torch.log1p(-uniform.clamp_min(_MIN_UNIFORM)) / -arguments.get("lambd", 1.0)


def _to_geometric(uniform: Tensor, arguments: dict[str, Any]) -> Tensor:
    return _to_exponential(uniform, {"lambd": -math.log1p(-arguments["p"])}).ceil()


def _to_log_normal(standard: Tensor, arguments: dict[str, Any]) -> Tensor:
    return _to_normal(standard, {"mean": 1.0, "std": 2.0} | arguments).exp()  # torch's defaults


def _to_cauchy(uniform: Tensor, arguments: dict[str, Any]) -> Tensor:
    return torch.tan(math.pi * (uniform - 0.5)) * arguments.get("sigma", 1.0) + arguments.get("median", 0.0)


def _to_categorical(uniform: Tensor, arguments: dict[str, Any]) -> Tensor:
    """The exponential race method: argmax(weight / E), with E ~ Exp(1) for each weight."""
    if arguments["num_samples"] > 1:
        raise UnsupportedSamplerError("multinomial with num_samples > 1")
    weights = arguments.pop("self")  # removed, so that the indices are not cast to its dtype
    return (weights / -uniform.clamp_min(1e-20).log()).argmax(-1, keepdim=True)


# For each operator, the kind of standard samples that it takes, and the transform to its distribution.
_SAMPLERS: dict[Any, tuple[str, Callable[[Tensor, dict[str, Any]], Tensor]]] = {
    **dict.fromkeys([aten.randn, aten.randn_like, aten.normal, aten.normal_], ("normal", _to_normal)),
    **dict.fromkeys([aten.rand, aten.rand_like, aten.uniform_], ("uniform", _to_uniform)),
    **dict.fromkeys([aten.randint, aten.randint_like], ("uniform", _to_integers)),
    aten.bernoulli_: ("uniform", lambda uniform, arguments: uniform < arguments.get("p", 0.5)),
    aten.bernoulli: ("uniform", lambda uniform, arguments: uniform < arguments.get("p", arguments["self"])),
    aten.exponential_: ("uniform", _to_exponential),
    aten.geometric_: ("uniform", _to_geometric),
    aten.log_normal_: ("normal", _to_log_normal),
    aten.cauchy_: ("uniform", _to_cauchy),
    aten.randperm: ("uniform", lambda uniform, arguments: uniform.argsort()),
    aten.multinomial: ("uniform", _to_categorical),
}


@contextmanager
def use_generator(generator: torch.Generator) -> Iterator[None]:
    """Swaps the state of `generator` into torch's default generator, for code that runs eagerly."""
    device = generator.device
    default = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    saved_state = default.get_state()
    default.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(default.get_state())
        default.set_state(saved_state)
