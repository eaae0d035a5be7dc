"""Runs a user's noisy layer, which supports one noise sample, with a separate sample per environment."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from noisyrl.framework.engine.random_numbers import SuppliedRandomNumbers
from noisyrl.framework.networks.user_noise.slots import InPlaceDataMode, NoiseSlot, swap_slots

_GAUSSIAN = (torch.ops.aten.randn, torch.ops.aten.randn_like, torch.ops.aten.normal, torch.ops.aten.normal_)


class FixedGaussianMode(SuppliedRandomNumbers):
    """Serves Gaussian samples from `vector`, or only counts them if it is None. Other RNG calls are unchanged."""

    def __init__(self, device: torch.device, vector: Tensor | None = None) -> None:
        super().__init__(device)
        self._vector = vector
        self.count = 0

    def take_samples(self, kind: str, shape: Sequence[int]) -> Tensor:
        start, self.count = self.count, self.count + math.prod(shape)
        if self._vector is None:
            return super().take_samples(kind, shape)
        return self._vector[start : self.count].reshape(tuple(shape)).clone()  # the layer may modify it in place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _GAUSSIAN:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


class PerEnvForward:
    """Replaces a layer's `forward`.

    A sample is the values of `slots`, then the `gaussian_count` values that `forward` samples. While `samples` is None,
    the layer runs unchanged.
    """

    def __init__(self, layer: nn.Module, slots: list[NoiseSlot], gaussian_count: int, samples_in_forward: bool) -> None:
        self.layer, self.slots, self.gaussian_count = layer, slots, gaussian_count
        self.size = sum(slot.size for slot in slots) + gaussian_count
        self.samples: Tensor | None = None  # [envs, size]
        self.has_shared_sample = False
        self._samples_in_forward = samples_in_forward
        self._can_vmap = not samples_in_forward
        # A linear layer's inputs have one axis of features, and a 2D convolution's have three.
        self._feature_rank = max([1, *(parameter.dim() - 1 for parameter in layer.parameters())])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.layer.training:
            return type(self.layer).forward(self.layer, *args, **kwargs)
        if self.samples is None:
            return self._forward(None, *args, **kwargs)
        env_count = len(self.samples)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        axis = self._find_env_axis(args[0], env_count) if len(tensors) == 1 and args and args[0] is tensors[0] else None
        if axis is None:
            self.has_shared_sample = True
            return self._forward(self.samples[0], *args, **kwargs)
        inputs = args[0].unflatten(axis, (-1, env_count)).movedim(axis + 1, 0)  # each slice keeps `axis`, for its rows
        outputs = self._map_over_envs(self.samples, inputs, args[1:], kwargs)
        return tree_map(lambda output: output.movedim(0, axis + 1).flatten(axis, axis + 1), outputs)

    def _find_env_axis(self, x: Tensor, env_count: int) -> int | None:
        """The last batch axis with a row per environment, or else a first axis of [time, env] flattened."""
        if x.dim() < 2:
            return None
        batch_axes = range(max(1, x.dim() - self._feature_rank))
        return max((dim for dim in batch_axes if x.shape[dim] == env_count), default=None if len(x) % env_count else 0)

    def _map_over_envs(self, samples: Tensor, inputs: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def forward(sample: Tensor, x: Tensor) -> Any:
            return self._forward(sample, x, *args, **kwargs)

        if self._can_vmap:
            try:
                return torch.vmap(forward)(samples, inputs)
            except RuntimeError:  # e.g. for `.data`. A bug in the layer raises again in the loop.
                self._can_vmap = False
        return tree_map(lambda *outputs: torch.stack(outputs), *map(forward, samples, inputs))

    def _forward(self, sample: Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if sample is None:
                values = [slot.copy_value() for slot in self.slots]  # resampling may precede the backward pass
            else:
                sample = sample.clone() if self._samples_in_forward else sample
                *parts, gaussian_values = sample.split([*(slot.size for slot in self.slots), self.gaussian_count])
                values = [slot.unflatten(part) for slot, part in zip(self.slots, parts, strict=True)]
                if self.gaussian_count:
                    stack.enter_context(FixedGaussianMode(sample.device, gaussian_values))
            if self._samples_in_forward:
                stack.enter_context(InPlaceDataMode())
            with swap_slots(self.slots, values), _discard_tensor_attributes(self.layer):
                return type(self.layer).forward(self.layer, *args, **kwargs)


@contextmanager
def _discard_tensor_attributes(layer: nn.Module) -> Iterator[None]:
    """Undo tensor assignments in `forward`, such as `self.weight = mu + sigma * eps`, which break deepcopy."""
    attributes = vars(layer)
    previous = dict(attributes)
    try:
        yield
    finally:
        for name in [name for name, value in attributes.items() if isinstance(value, Tensor)]:
            if name in previous:
                attributes[name] = previous[name]
            else:
                del attributes[name]
