"""A graph as a flat sequence of calls, each on views of buffers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves


@dataclass(eq=False)
class Buffer:
    """The build allocates a `temporary`. An ATen operator allocates its `result` in each call."""

    kind: Literal["state", "temporary", "result"]
    byte_count: int


@dataclass(frozen=True)
class View:
    buffer: Buffer
    byte_offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class KernelCall:
    """`source` is C++ that defines a function named `kernel`, whose parameters are pointers."""

    source: str
    parameter_types: tuple[str, ...]
    arguments: tuple[View, ...]
    multiplication_count: int = 0  # of a matmul

    def iterate_accesses(self) -> Iterator[tuple[View, bool]]:
        """Yields each argument, and whether the kernel may write it."""
        for view, parameter_type in zip(self.arguments, self.parameter_types, strict=True):
            yield view, not parameter_type.startswith("const")


@dataclass(frozen=True)
class OperatorCall:
    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: Any


@dataclass(frozen=True)
class CallSequence:
    state: list[Buffer]
    calls: list[KernelCall | OperatorCall]
    outputs: list[View]
    is_task_parallel: bool = False  # each kernel is single-threaded, and independent ones may run concurrently

    def find_lifetimes(self) -> dict[Buffer, range]:
        """Returns the indices of the calls from each buffer's first use to its last. The outputs are used last."""
        lifetimes: dict[Buffer, range] = {}
        for index, values in enumerate([*(vars(call) for call in self.calls), self.outputs]):
            for view in list_views(values):
                lifetimes[view.buffer] = range(lifetimes.get(view.buffer, [index])[0], index + 1)
        return lifetimes


def list_views(tree: Any) -> list[View]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, View)]
