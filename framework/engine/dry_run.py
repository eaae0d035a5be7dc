"""Runs a function that modifies tensors in place, records its results, and restores the tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from noisyrl.framework.engine.mode import OperatorMode

Function = Callable[[], Sequence[Tensor]]


class Graph(Protocol):
    def __call__(self, count: int = 1, /) -> Sequence[Tensor]:
        """Runs a captured function `count` times, and returns the last outputs."""


def make_repeatable(function: Function) -> Graph:
    def graph(count: int = 1) -> Sequence[Tensor]:
        for _ in range(count - 1):
            function()
        return function()

    return graph


def view_whole_storage(tensor: Tensor) -> Tensor:
    """Returns a 1-D view of the entire storage of `tensor`."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def get_storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class RestoreTensorsMode(OperatorMode):
    """On exit, restores every pre-existing tensor that the enclosed code passed to an operator, but `excluded`."""

    def __init__(self, excluded: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._seen_storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in excluded}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Every argument is saved, since batch norm's schema does not declare its writes.
        for tensor in self._register_new_tensors((args, kwargs)):
            with _disable_current_modes():  # excludes the copy from any trace
                storage = view_whole_storage(tensor)
                self._saved.append((storage, storage.clone()))
        result = func(*args, **(kwargs or {}))
        self._register_new_tensors(result)
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for storage, before in self._saved:
            storage.copy_(before)

    def _register_new_tensors(self, tree: Any) -> list[Tensor]:
        leaves = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.numel()]
        tensors = {StorageWeakRef(leaf.untyped_storage()): leaf for leaf in leaves}
        new = {key: tensor for key, tensor in tensors.items() if key not in self._seen_storages}
        self._seen_storages.update(new)
        return list(new.values())


@contextmanager
def restore_tensors_on_exit(state: Sequence[Tensor]) -> Iterator[None]:
    before = [tensor.clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, saved in zip(state, before, strict=True):
            tensor.copy_(saved)


def call_without_effects[Result](function: Callable[[], Result], excluded: Sequence[Tensor] = ()) -> Result:
    """Returns an example of the result. No tensor but `excluded` changes, and nor does the CPU's generator."""
    with torch.random.fork_rng([]), RestoreTensorsMode(excluded):
        return function()


def run_and_restore(function: Function, state: Sequence[Tensor]) -> list[Tensor]:
    """Returns copies of the outputs of `function` and of the resulting `state`, then restores `state`."""
    with restore_tensors_on_exit(state):
        return [tensor.detach().clone() for tensor in (*function(), *state)]
