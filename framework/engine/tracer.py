"""Records the operators that a function runs, as a graph."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from noisyrl.framework.engine.mode import OperatorMode

aten = torch.ops.aten


class GraphTracer(OperatorMode):
    """Like `make_fx`, without the fake tensors and the compiler import that would add a second to every run.

    A tensor that the function did not create is a placeholder in `graph`, and `captured` holds it by reference.
    Each node's `meta["value"]` has the shape, strides and dtype of its result.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.captured: dict[fx.Node, Tensor] = {}
        self._nodes: dict[int, tuple[fx.Node, object]] = {}  # a weak reference keeps an address from being reused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:  # torch.tensor(...) inside the function: each call needs a new copy
            func = aten.clone.default
        inputs = self.map_to_nodes(args), self.map_to_nodes(kwargs)
        result = func(*args, **kwargs)
        node = inputs[0][0] if func is aten.detach.default else self.graph.call_function(func, *inputs)
        self._record_result(result, node)
        return result

    def map_to_nodes(self, values: Any) -> Any:
        return fx.node.map_aggregate(values, lambda leaf: self._get_node(leaf) if isinstance(leaf, Tensor) else leaf)

    def _get_node(self, tensor: Tensor) -> fx.Node:
        if tensor._cdata not in self._nodes:
            node = self.graph.placeholder(f"captured_{len(self.captured)}")
            with _disable_current_modes():
                self.captured[node] = tensor.detach()
            self._record_result(tensor, node)
        return self._nodes[tensor._cdata][0]

    def describe_value(self, node: fx.Node, result: Any) -> None:
        if isinstance(result, Tensor):
            with _disable_current_modes():
                node.meta["value"] = result.new_empty_strided(result.shape, result.stride(), device="meta")

    def _record_result(self, result: Any, node: fx.Node) -> None:
        self.describe_value(node, result)
        if isinstance(result, Tensor):
            self._nodes[result._cdata] = node, torch._C._WeakTensorRef(result)  # type: ignore[attr-defined]
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                if part is not None:
                    self._record_result(part, self.graph.call_function(operator.getitem, (node, index)))
