"""Generates the source of a build: C++ that calls the kernels in sequence, and the Python driver that calls it.

A segment is a run of kernels between two ATen calls. Kernels find their buffers in a table of pointers, which holds the
state tensors, the arena of temporaries, and the results of ATen calls.
"""

import re
from collections import defaultdict
from itertools import groupby
from typing import Any

from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from noisyrl.framework.engine.codegen.arena import assign_offsets
from noisyrl.framework.engine.codegen.calls import Buffer, CallSequence, KernelCall, OperatorCall, View, list_views
from noisyrl.framework.engine.codegen.gemm import generate_micro_kernel
from noisyrl.framework.engine.codegen.schedule import Task, schedule_calls
from noisyrl.framework.engine.codegen.threads import THREAD_RUNTIME, format_threads

_UNIT_COUNT = 2  # fixed, so that the code does not depend on the core count
_MIN_CHARACTERS_TO_SPLIT = 10_000
_ENTRY_POINTS = """
#pragma GCC visibility push(default)
extern "C" {{
const char* driver_source = R"driver({driver})driver";
const char* run_segment(char** table, int segment, int count) {{
    try {{
        while (count--) switch (segment) {{
            {cases}
        }}
        return nullptr;
    }} catch (const std::exception& error) {{
        static thread_local std::string message;
        message = error.what();
        return message.c_str();
    }}
}}
}}
#pragma GCC visibility pop
"""


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def generate_sources(sequence: CallSequence) -> list[str]:
    """Returns translation units of about equal size."""
    program = _Program(sequence)
    units = [""] * (_UNIT_COUNT if sum(len(source) for source, _ in program.kernels) >= _MIN_CHARACTERS_TO_SPLIT else 1)
    declarations = []
    for (source, parameter_types), name in sorted(program.kernels.items(), key=lambda item: -len(item[0][0])):
        units[units.index(min(units, key=len))] += _adapt_kernel(source, name)
        declarations.append(f"void {name}({', '.join(parameter_types)});\n")
    cases = "\n".join(f"case {index}: {segment} break;" for index, segment in enumerate(program.segments))
    units[-1] += (
        "".join(declarations)
        + THREAD_RUNTIME * bool(program.tasks)
        + _ENTRY_POINTS.format(driver=program.driver, cases=cases)
    )
    return [generate_micro_kernel() + unit if "micro_kernel<" in unit else unit for unit in units]


def _adapt_kernel(source: str, name: str) -> str:
    if "index out of bounds" in source:  # an exception in an OpenMP region would abort the process
        source = re.sub(r"#pragma omp (parallel|for|single).*", "", source)
    # Inductor's wrapper of this function hides the block size, so on AVX2 it transposes one element at a time.
    source = re.sub(r"\btranspose_mxn<([^(),]+,[^,]+,[^,]+),false>", r"at::vec::transpose_mxn<\1>", source)
    source = source.replace("#include <torch/csrc/inductor/cpp_prefix.h>", "")
    return re.sub(r'(extern "C"\s+)?void\s+kernel\(', f"__attribute__((noinline)) void {name}(", source) + "\n"


def _get_group_key(item: tuple[int, KernelCall | OperatorCall]) -> int:
    """Consecutive kernels form one group, and each ATen call its own."""
    index, call = item
    return -1 if isinstance(call, KernelCall) else index


class _Program:
    def __init__(self, sequence: CallSequence) -> None:
        self.kernels: dict[tuple[str, tuple[str, ...]], str] = {}
        self.segments: list[str] = []
        self._lifetimes = sequence.find_lifetimes()
        temporaries = {buffer: lifetime for buffer, lifetime in self._lifetimes.items() if buffer.kind == "temporary"}
        groups = [list(group) for _, group in groupby(enumerate(sequence.calls), _get_group_key)]
        self.tasks: dict[int, Task] = {}  # by call index
        for group in groups if sequence.is_task_parallel else ():
            calls = [call for _, call in group if isinstance(call, KernelCall)]
            self.tasks |= enumerate(schedule_calls(calls) or (), group[0][0])
        self._offsets, arena_size = assign_offsets(temporaries, self._find_threads(sequence))
        arena_slot = len(sequence.state)
        self._slots = {buffer: slot for slot, buffer in enumerate(sequence.state)}
        self._slots |= dict.fromkeys(temporaries, arena_slot)
        results = [buffer for buffer in self._lifetimes if buffer.kind == "result"]
        self._slots |= {buffer: slot for slot, buffer in enumerate(results, arena_slot + 1)}
        self._setup = [
            f"bases = [*state, torch.empty({arena_size}, dtype=torch.uint8).zero_()]",
            f"table = (ctypes.c_void_p * {arena_slot + 1 + len(results)})(*(base.data_ptr() for base in bases))",
        ]
        self._live_results: dict[Buffer, View] = {}
        self.driver = self._generate_driver(sequence, groups)

    def _find_threads(self, sequence: CallSequence) -> dict[Buffer, set[int]]:
        threads: dict[Buffer, set[int]] = defaultdict(set)
        for index, call in enumerate(sequence.calls):
            for view in list_views(vars(call)):
                threads[view.buffer].add(self.tasks[index].thread if index in self.tasks else 0)
        return threads

    def _generate_driver(self, sequence: CallSequence, groups: list[list[tuple[int, Any]]]) -> str:
        is_native = all(isinstance(call, KernelCall) for call in sequence.calls)
        lines, index = [], 0
        for group in groups:
            calls = [call for _, call in group]
            if isinstance(calls[0], KernelCall):
                count = "count" if is_native else 1
                lines.append(f"if error := run_segment(table, {len(self.segments)}, {count}):")
                lines.append("    raise RuntimeError(error.decode().splitlines()[0])")
                statements = list(map(self._format_kernel_call, calls))
                tasks = [self.tasks[index] for index, _ in group if index in self.tasks]
                self.segments.append(format_threads(statements, tasks) if tasks else "\n".join(statements))
            else:
                lines += self._format_operator_call(calls[0])
            index += len(calls)
            for buffer in [buffer for buffer in self._live_results if self._lifetimes[buffer].stop <= index]:
                lines.append(f"del result_{self._slots[buffer]}")
                del self._live_results[buffer]
        if not is_native:
            lines = ["for _ in range(count):", *(f"    {line}" for line in lines)]
        # The outputs are copies, because the next call overwrites the arena.
        lines.append(f"return [{', '.join(f'{self._format_view(view)}.clone()' for view in sequence.outputs)}]")
        return "\n".join([*self._setup, "def graph(count=1):", *(f"    {line}" for line in lines)])

    def _format_kernel_call(self, call: KernelCall) -> str:
        name = self.kernels.setdefault((call.source, call.parameter_types), f"kernel_{len(self.kernels)}")
        pointers = [
            f"({pointer_type})(table[{self._slots[view.buffer]}] + {self._get_byte_offset(view)})"
            for pointer_type, view in zip(call.parameter_types, call.arguments, strict=True)
        ]
        return f"{name}({', '.join(pointers)});"

    def _format_operator_call(self, call: OperatorCall) -> list[str]:
        args, kwargs = tree_map_only(View, self._format_view, (call.arguments, call.keywords))
        arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        name = f"operator_{len(self._setup)}"
        self._setup.append(f"{name} = torch.ops.{call.operator}._op")
        lines = [f"results = {name}({', '.join(arguments)})"]
        for path, view in tree_flatten_with_path(call.results)[0]:
            if isinstance(view, View) and view.buffer.kind == "result" and view.buffer not in self._live_results:
                self._live_results[view.buffer] = view
                slot = self._slots[view.buffer]
                lines.append(f"result_{slot} = results{keystr(path)}")
                lines.append(f"assert_size_stride(result_{slot}, {view.shape}, {view.strides})")
                lines.append(f"table[{slot}] = result_{slot}.data_ptr()")
        return [*lines, "del results"]

    def _format_view(self, view: View) -> _Code:
        slot, layout = self._slots[view.buffer], f"{view.dtype}, {view.shape}, {view.strides}"
        if view.buffer.kind != "result":
            name = f"view_{len(self._setup)}"
            self._setup.append(f"{name} = view_memory(bases[{slot}], {self._get_byte_offset(view)}, {layout})")
            return _Code(name)
        if view == self._live_results[view.buffer]:
            return _Code(f"result_{slot}")
        return _Code(f"view_memory(result_{slot}, {view.byte_offset}, {layout})")

    def _get_byte_offset(self, view: View) -> int:
        return self._offsets.get(view.buffer, 0) + view.byte_offset
