"""Calls one method of a tensor environment, and rejects behaviour that a graph would not reproduce."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from noisyrl.envs.tensor.device import use_default_device
from noisyrl.framework.engine.mode import OperatorMode
from noisyrl.framework.engine.purity import (
    RANDOM_ADVICE,
    NotTraceableError,
    UncheckedOneHot,
    forbid_side_effects,
    forbid_value_reads,
)
from noisyrl.framework.engine.random_numbers import SuppliedRandomNumbers


def call_pure_function(function: Callable[[], Any], watched: dict[str, object], device: torch.device) -> Any:
    """Returns the result of `function`, with constants for its random numbers, or raises NotTraceableError."""
    results = []
    for _ in range(2):
        with (
            forbid_side_effects(watched),
            use_default_device(device),
            torch.no_grad(),
            SuppliedRandomNumbers(device),
            forbid_value_reads(),
            UncheckedOneHot(),
            _NoExternalState(),
        ):
            results.append(function())
    for first, second in zip(*map(tree_leaves, results), strict=False):
        if isinstance(first, Tensor) and first.is_cpu and not first.isclose(second, 0, 0, equal_nan=True).all():
            raise NotTraceableError("it returns different results for the same arguments and random numbers")
    return results[0]


def get_advice(error: NotTraceableError) -> str:
    """Returns the remedy for an `error` from `call_pure_function`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if isinstance(module, nn.Module) and module.training and getattr(module, "track_running_stats", False):
            return f"Its {type(module).__name__} is in training mode: call .eval() on the module in __init__."
    return error.advice or "Leave its arguments and attributes unchanged, and return what changes in a new state."


class _NoExternalState(OperatorMode):
    """Rejects a private generator, and a write to a tensor that the enclosed code did not create."""

    def __init__(self) -> None:
        super().__init__()
        self._is_external: dict[StorageWeakRef, bool] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:
            raise NotTraceableError(f"it passes a generator of its own to {func.overloadpacket}", RANDOM_ADVICE)
        if func is not torch.ops.aten.lift_fresh.default:  # its argument is the new result of `torch.tensor`
            schema = func._schema.arguments
            arguments = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
            for argument in schema:
                is_external = self._register_tensors(arguments.get(argument.name), is_external=True)
                if is_external and argument.alias_info and argument.alias_info.is_write:
                    reason = f"it modifies an argument or attribute in place ({func.overloadpacket})"
                    raise NotTraceableError(reason, "Create a new tensor: x = x + y, not x += y.")
        result = func(*args, **kwargs)
        self._register_tensors(result, is_external=False)
        return result

    def _register_tensors(self, tree: Any, is_external: bool) -> bool:
        """`is_external` applies to storages that were not seen before. Returns whether any in `tree` is external."""
        storages = [StorageWeakRef(leaf.untyped_storage()) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
        return sum(self._is_external.setdefault(storage, is_external) for storage in storages) > 0
