"""Reads, writes and swaps the attributes that hold a user module's noise."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def get_numeric_attributes(module: nn.Module) -> dict[str, Any]:
    """The parameters, buffers and attributes that are tensors, arrays or floats, alone or in containers."""
    plain = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    return {
        name: value
        for name, value in (plain | module._buffers | module._parameters).items()
        if (leaves := tree_leaves(value)) and all(isinstance(leaf, Tensor | np.ndarray | float) for leaf in leaves)
    }


def convert_to_tensors(value: Any) -> list[Tensor]:
    """Return each leaf of a numeric attribute as a tensor."""
    return [torch.as_tensor(leaf) for leaf in tree_leaves(value)]


class NoiseSlot:
    """One noise attribute, viewed as a float32 vector of `size` entries."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self._leaf_sizes = [math.prod(np.shape(leaf)) for leaf in tree_leaves(self.value)]
        self.size = sum(self._leaf_sizes)
        self._original = self.value

    @property
    def value(self) -> Any:
        return getattr(self.module, self.name)

    def list_tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self.value) if isinstance(leaf, Tensor)]

    def read(self, device: torch.device) -> list[Tensor]:
        """Return the vector as one flat tensor per leaf."""
        return [leaf.reshape(-1).to(device, torch.float32) for leaf in convert_to_tensors(self.value)]

    def restore(self) -> None:
        """Undo any rebinding by user calls of `reset_noise()`, since a graph holds the original tensors."""
        original_tensors = (leaf for leaf in tree_leaves(self._original) if isinstance(leaf, Tensor))
        if any(new.device != old.device for new, old in zip(self.list_tensors(), original_tensors, strict=False)):
            self._original = self.value  # the network changed device
        self.bind(self._original)

    def write(self, vector: Tensor) -> None:
        """Write in place, so that a graph that holds the tensors reads the new values."""
        self.restore()
        new = self.unflatten(vector)
        if len(self.list_tensors()) < len(tree_leaves(new)):
            self.bind(new)
            return
        for tensor, values in zip(self.list_tensors(), tree_leaves(new), strict=True):
            tensor.copy_(values)

    def unflatten(self, vector: Tensor) -> Any:
        """`vector` in the shapes and types of the attribute."""
        parts = iter(vector.split(self._leaf_sizes))

        def convert_part(leaf: Any) -> Any:
            part = next(parts).reshape(np.shape(leaf))
            if isinstance(leaf, Tensor):
                return part.to(leaf.device, leaf.dtype)
            return part.numpy(force=True).astype(leaf.dtype) if isinstance(leaf, np.ndarray) else float(part)

        return tree_map(convert_part, self.value)

    def copy_value(self) -> Any:
        def copy_leaf(leaf: Any) -> Any:
            return leaf.clone() if isinstance(leaf, Tensor) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        return tree_map(copy_leaf, self.value)

    def bind(self, value: Any) -> None:
        bind_attribute(self.module, self.name, value)


def bind_attribute(module: nn.Module, name: str, value: Any) -> None:
    """Unlike setattr, this allows any tensor in place of a parameter."""
    stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
    next((store for store in stores if name in store), vars(module))[name] = value


@contextmanager
def swap_slots(slots: Sequence[NoiseSlot], values: Sequence[Any]) -> Iterator[None]:
    """Bind `values` temporarily. On exit, restore the previous objects even if the block rebound them."""
    previous = [slot.value for slot in slots]
    for slot, value in zip(slots, values, strict=True):
        slot.bind(value)
    try:
        yield
    finally:
        for slot, value in zip(slots, previous, strict=True):
            slot.bind(value)


class InPlaceDataMode(TorchFunctionMode):
    """Turns `tensor.data = new` into `copy_`. The assignment is not an operator, so tracing would miss it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and args[0].shape == args[1].shape:  # type: ignore[attr-defined]
            args[0].detach().copy_(args[1])
            return None
        return func(*args, **(kwargs or {}))
