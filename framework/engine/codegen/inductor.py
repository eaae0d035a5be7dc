"""Has Inductor generate a graph's kernels, and records the calls that its Python wrapper would make."""

import ast
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from noisyrl.framework.engine.codegen.calls import Buffer, CallSequence, KernelCall, OperatorCall, View
from noisyrl.framework.engine.codegen.functionalisation import functionalise
from noisyrl.framework.engine.codegen.gemm import select_gemm_kernel
from noisyrl.framework.engine.codegen.rewrites import CPU_REWRITES
from noisyrl.framework.engine.mode import OperatorMode

aten = torch.ops.aten

_OPTIONS = {
    "allow_buffer_reuse": False,  # the arena reuses memory across shapes and dtypes
    "graph_partition": False,
    "comprehensive_padding": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "benchmark_harness": False,
    "cpp.min_chunk_size": 8192,  # elements per thread; fewer take less time than a barrier
    "cpp.fallback_scatter_reduce_sum": False,  # a kernel with computed indices runs on one thread, so it is repeatable
    # A user's environment variables must not make a build depend on timings.
    "max_autotune": False,
    "max_autotune_gemm": False,
}
_RECURSION_LIMIT = 3000  # as `torch.compile` sets it
_MAX_TASK_MULTIPLICATIONS = 4_000_000  # a larger matmul gains more from being split between the threads


def record_calls(module: fx.GraphModule, state: Sequence[Tensor]) -> CallSequence:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    fake_mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with config.patch(_OPTIONS):
        with fake_mode:
            fake_state = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in state]
            module = functionalise(module, fake_state, CPU_REWRITES)
        is_task_parallel = torch.get_num_threads() > 1 and all(map(_is_small, module.graph.nodes))
        thread_count = 1 if is_task_parallel else torch.get_num_threads()
        # Inductor would join adjacent loops in one kernel, even if they are independent.
        separate_loops = mock.patch.object(CppScheduling, "ready_to_flush", return_value=True)
        with config.patch({"cpp.threads": thread_count}), separate_loops if is_task_parallel else nullcontext():
            wrapper_source = _generate_wrapper(module, fake_state, fake_mode)
    recorder = _CallRecorder(thread_count)
    call = _load_wrapper(wrapper_source, recorder)
    buffers = [recorder.describe_tensor(tensor, "state").buffer for tensor in fake_state]
    with fake_mode, recorder:
        outputs = call(list(fake_state))
    return CallSequence(buffers, recorder.calls, list(map(recorder.describe_tensor, outputs)), is_task_parallel)


def _is_small(node: fx.Node) -> bool:
    if node.target in (aten.mm.default, aten.bmm.default):
        left = node.all_input_nodes[0].meta["val"]
        return node.meta["val"].numel() * left.shape[-1] <= _MAX_TASK_MULTIPLICATIONS
    return node.target is not aten.convolution.default


def _generate_wrapper(module: fx.GraphModule, state: list[Tensor], fake_mode: FakeTensorMode) -> str:
    """Skips Inductor's graph passes, which take seconds to initialise and assume that nothing is in place."""
    view_to_reshape(module)
    with V.set_fake_mode(fake_mode), V.set_debug_handler(DebugContext()), V.set_extern_kernel_nodes([]):
        graph = GraphLowering(module, example_inputs=state, shape_env=fake_mode.shape_env, is_inference=True)
        with V.set_graph_handler(graph):
            graph.run(*state)
            return graph.codegen()[0].value


class _CallRecorder(OperatorMode):
    def __init__(self, thread_count: int) -> None:
        super().__init__()
        self._thread_count = thread_count
        self.calls: list[KernelCall | OperatorCall] = []
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is aten.empty_strided.default:
            self.describe_tensor(result, "temporary")
        elif not (func.is_view or func.namespace == "prim"):
            call = OperatorCall(func, *tree_map_only(Tensor, self.describe_tensor, (args, kwargs or {}, result)))
            self.calls.append(select_gemm_kernel(call, self._thread_count) or call)
        return result

    def define_kernel(self, parameter_types: list[str], source: str) -> Callable[..., None]:
        def record_call(*tensors: Tensor) -> None:
            self.calls.append(KernelCall(source, tuple(parameter_types), tuple(map(self.describe_tensor, tensors))))

        return record_call

    def describe_tensor(self, tensor: Tensor, kind: Any = "result") -> View:
        """`kind` applies if the storage of `tensor` is new."""
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(storage, Buffer(kind, storage.nbytes()))
        byte_offset = int(tensor.storage_offset()) * tensor.element_size()
        return View(buffer, byte_offset, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _load_wrapper(source: str, recorder: _CallRecorder) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Executes the wrapper module, with replacements for the names that compile, allocate and bypass the dispatcher."""
    replacements = {
        "async_compile": SimpleNamespace(cpp_pybinding=recorder.define_kernel, wait=lambda scope: None),
        "empty_strided_cpu": lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
        "reinterpret_tensor": lambda x, shape, strides, skip: x.as_strided(shape, strides, x.storage_offset() + skip),
    }
    namespace: dict[str, Any] = {}
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), "<inductor wrapper>", "exec"), namespace)
        namespace |= replacements
    return namespace["call"]
