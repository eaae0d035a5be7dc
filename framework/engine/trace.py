"""Captures a function as a graph of torch operators, and runs it with minimal Python overhead."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from noisyrl.framework.engine.dry_run import Function, Graph, get_storage_id, make_repeatable, view_whole_storage
from noisyrl.framework.engine.matmul import select_onednn_matmul
from noisyrl.framework.engine.tracer import GraphTracer

aten = torch.ops.aten


class Trace:
    """The operators that one call of `function` ran.

    Each tensor that the function used but did not create is held by reference, so the graph sees later writes to it.
    """

    def __init__(self, function: Function) -> None:
        with GraphTracer() as tracer:
            outputs = list(function())
        self._graph = tracer.graph
        self._graph.output(tracer.map_to_nodes(outputs))
        self._graph.eliminate_dead_code()
        self._captured = {node: tensor for node, tensor in tracer.captured.items() if node.users}
        storages = {get_storage_id(tensor): view_whole_storage(tensor) for tensor in self._captured.values()}
        self.state: list[Tensor] = list(storages.values())
        self.has_low_precision = any(node.kwargs.get("dtype") == torch.bfloat16 for node in self._graph.nodes)

    def to_python_function(self, exact: bool = False) -> Graph:
        """The graph as straight-line calls, with views of captured tensors created once instead of in each call.

        With `exact`, it rounds as the function does. Otherwise it may use a faster matmul library.
        """
        may_use_onednn = not exact and all(tensor.is_cpu for tensor in self.state)
        constants: dict[fx.Node, Any] = dict(self._captured)
        namespace: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": torch.inf, "nan": torch.nan}
        lines = []
        last_users = {arg: node for node in self._graph.nodes for arg in node.all_input_nodes}
        for node in self._graph.nodes:
            if node.op == "output":
                lines.append(f"return {node.args[0]!r}")
            elif node.op == "call_function" and (view := _fold_constant_view(node, constants)) is not None:
                constants[node] = view
            elif node.op == "call_function":
                onednn_matmul = select_onednn_matmul(node) if may_use_onednn else None
                namespace[f"run_{node}"] = onednn_matmul or getattr(node.target, "_op", node.target)
                arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
                lines.append(f"{node} = run_{node}({', '.join(arguments)})")
                # Freed immediately, so that the next result can reuse memory that is still in the CPU's cache.
                dead = [arg for arg in node.all_input_nodes if last_users[arg] is node and arg not in constants]
                lines += [f"del {arg}" for arg in dead]
        namespace |= {node.name: value for node, value in constants.items()}
        # Inference mode skips autograd's bookkeeping: the gradients are already operators of the graph.
        source = "def graph():\n  with torch._C._InferenceMode(True):\n    " + "\n    ".join(lines)
        exec(compile(source, "<noisyrl graph>", "exec"), namespace)
        return make_repeatable(namespace["graph"])

    def to_graph_module(self) -> fx.GraphModule:
        """The graph as a function of `self.state`. Its code then depends only on shapes, not on values."""
        graph = fx.Graph()
        inputs = {get_storage_id(tensor): graph.placeholder(f"state_{i}") for i, tensor in enumerate(self.state)}
        copies: dict[fx.Node, fx.Node] = {}
        for node in self._graph.nodes:
            if node in self._captured:
                tensor = self._captured[node]
                copies[node] = _add_view_node(graph, inputs[get_storage_id(tensor)], tensor)
            elif node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        return fx.GraphModule(torch.nn.Module(), copy.deepcopy(graph))


def _fold_constant_view(node: fx.Node, constants: dict[fx.Node, Any]) -> Any:
    """Returns the result of `node` if it is a view of `constants`, or else None."""
    reshaped_in_place = any(torch.Tag.inplace_view in getattr(user.target, "tags", ()) for user in node.users)
    may_be_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
    if not may_be_view or reshaped_in_place or not all(arg in constants for arg in node.all_input_nodes):
        return None
    arguments: Any = fx.map_arg(node.args, constants.__getitem__)
    view = node.target(*arguments, **node.kwargs)  # type: ignore[operator]
    # Operators such as `to` and `reshape` are declared as views, but may copy.
    storage_ids = {get_storage_id(tensor) for tensor in tree_leaves(arguments[0])}
    return view if all(get_storage_id(part) in storage_ids for part in tree_leaves(view)) else None


def _add_view_node(graph: fx.Graph, storage: fx.Node, tensor: Tensor) -> fx.Node:
    start = int(tensor.storage_offset())
    shape = list(tensor.shape)
    if not tensor.is_contiguous():
        return graph.call_function(aten.as_strided.default, (storage, shape, list(tensor.stride()), start))
    if tensor.numel() * tensor.element_size() < tensor.untyped_storage().nbytes():
        storage = graph.call_function(aten.slice.Tensor, (storage, 0, start, start + tensor.numel()))
    return graph.call_function(aten.view.default, (storage, shape))
