"""Converts a graph to the form that Inductor lowers: primitive operators, of which only those on state are in place.

Torch's own functionalisation would replace a write to one row of a state tensor by a copy of the whole tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from noisyrl.framework.engine.lowering import Rewrites
from noisyrl.framework.engine.tracer import GraphTracer

aten = torch.ops.aten


def functionalise(module: fx.GraphModule, state: list[Tensor], rewrites: Rewrites) -> fx.GraphModule:
    """`state` holds fake tensors."""
    # Below autograd, which would reject a view that the tracer returns twice.
    with torch._C._AutoDispatchBelowADInplaceOrView(), _DecomposingTracer() as tracer:
        tracer.map_to_nodes(state)
        outputs = _Functionaliser(module, rewrites).run(*state)
        tracer.graph.output(tuple(tracer.map_to_nodes([_unwrap_tensor(output) for output in outputs])))
    tracer.graph.eliminate_dead_code()
    return fx.GraphModule(torch.nn.Module(), tracer.graph)


class _Functionaliser(fx.Interpreter):
    """A view of state is a plain tensor. Every other value is a functional tensor, whose writes become copies."""

    def __init__(self, module: fx.GraphModule, rewrites: Rewrites) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._rewrites = rewrites

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(target, torch._ops.OpOverload):
            return target(*args, **kwargs)
        if torch.Tag.inplace_view in target.tags and _is_state(args[0]):
            out_of_place = getattr(aten, target._opname.removesuffix("_"))  # later nodes use this node's result
            return self._call_on_state(out_of_place, args, kwargs)
        function = self._rewrites.get(target, target)
        if args and _is_state(args[0]) and (target.is_view or target in _INDEXED_WRITES):
            return self._call_on_state(_INDEXED_WRITES.get(target, function), args, kwargs)
        return self._call_functionally(function, args, kwargs)

    def _call_on_state(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def wrap_if_copied(result: Tensor) -> Tensor:  # `to` and `reshape` are declared as views, but may copy
            return result if _share_storage(result, args[0]) else torch._to_functional_tensor(result)

        result = function(*tree_map_only(Tensor, _unwrap_tensor, args), **tree_map_only(Tensor, _unwrap_tensor, kwargs))
        return tree_map_only(Tensor, wrap_if_copied, result)

    def _call_functionally(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        views = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if _is_state(leaf)}
        wrappers = {key: torch._to_functional_tensor(view) for key, view in views.items()}
        args, kwargs = tree_map_only(Tensor, lambda tensor: wrappers.get(id(tensor), tensor), (args, kwargs))
        with _enable_functionalisation():
            result = function(*args, **kwargs)
        written = {}
        for key, wrapper in wrappers.items():
            if (value := _unwrap_tensor(wrapper)) is not views[key]:
                written[id(wrapper)] = views[key].copy_(value)
        return tree_map_only(Tensor, lambda tensor: written.get(id(tensor), tensor), result)


@contextmanager
def _enable_functionalisation() -> Iterator[None]:
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


def _is_state(value: Any) -> bool:
    return isinstance(value, Tensor) and not torch._is_functional_tensor(value)


def _unwrap_tensor(tensor: Tensor) -> Tensor:
    if _is_state(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def _share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _index_put_(target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """Inductor would read operands that are views of `target` while it writes."""
    operands = tree_map_only(Tensor, lambda x: x.clone() if _share_storage(x, target) else x, (list(indices), values))
    return aten.index_put_.default(target, *operands, accumulate)


_INDEXED_WRITES: Rewrites = {
    aten.index_put_.default: _index_put_,
    aten.index_copy_.default: lambda x, dim, index, source: _index_put_(x, [*[None] * (dim % x.dim()), index], source),
}


class _DecomposingTracer(GraphTracer):
    """Applies Inductor's decompositions, and records a repeated computation once. It is faster than `make_fx`."""

    def __init__(self) -> None:
        super().__init__()
        self._decompositions = select_decomp_table()
        self._results: dict[str, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # queries of metadata
            return func(*args, **kwargs)
        args = tree_map_only(Tensor, self._lift_constant, args)
        if func._schema.is_mutable:
            self._results.clear()
            return super().__torch_dispatch__(func, types, args, kwargs)
        key = repr((func, self.map_to_nodes((args, kwargs))))
        if key not in self._results:
            with self:
                result = self._decompositions.get(func, func.decompose)(*args, **kwargs)
            is_primitive = result is NotImplemented
            self._results[key] = super().__torch_dispatch__(func, types, args, kwargs) if is_primitive else result
        return self._results[key]

    def _lift_constant(self, tensor: Tensor) -> Tensor:
        """Some decompositions call `torch.tensor` on a Python scalar."""
        if isinstance(tensor, FakeTensor):
            return tensor
        with _disable_current_modes():
            value = tensor.item()
        return self.__torch_dispatch__(aten.full.default, (), ([], value), {"dtype": tensor.dtype})

    def describe_value(self, node: fx.Node, result: Any) -> None:
        node.meta["val"] = result
