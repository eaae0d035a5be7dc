"""Real CPU builds. Each test packs several cases into one graph, since a build takes seconds."""

import itertools
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from noisyrl.framework.engine import build
from noisyrl.framework.engine.choice import configure_torch
from noisyrl.framework.engine.codegen import sources
from noisyrl.framework.engine.codegen.arena import assign_offsets
from noisyrl.framework.engine.codegen.calls import Buffer
from noisyrl.framework.engine.codegen.schedule import schedule_calls
from noisyrl.framework.engine.dry_run import make_repeatable, run_and_restore
from noisyrl.framework.engine.routine import Engine, Routine
from noisyrl.framework.engine.trace import Trace

pytestmark = pytest.mark.skipif(not build.has_compiler(), reason="no C++ compiler")


@pytest.fixture(autouse=True)
def use_two_threads():
    with configure_torch(2), torch.no_grad():
        yield


def make_values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def compile_and_compare(function, count=1):
    trace = Trace(function)
    graph = build.compile_trace(trace, "it")
    expected = run_and_restore(lambda: make_repeatable(function)(count), trace.state)
    assert_close(run_and_restore(lambda: graph(count), trace.state), expected, rtol=1e-4, atol=1e-4)
    return graph


def list_aten_calls(graph):
    return [name for name in graph.__code__.co_names if name.startswith("operator_")]


def test_matmuls_of_any_layout_need_no_library():
    pairs = []
    for (rows, inner, columns), (flip_left, flip_right) in zip(
        [(1, 4, 64), (37, 600, 40), (64, 120, 2), (5, 3, 7), (2, 40, 64), (64, 40, 4), (40, 9, 51)],
        itertools.cycle(itertools.product([False, True], repeat=2)),
    ):
        left, right = make_values(rows, inner), make_values(inner, columns)
        pairs.append((left.T.contiguous().T if flip_left else left, right.T.contiguous().T if flip_right else right))
    pairs.append((make_values(3, 20, 10).mT, make_values(3, 20, 16)))
    graph = compile_and_compare(lambda: [left @ right for left, right in pairs])
    assert platform.machine() != "x86_64" or list_aten_calls(graph) == []


def test_reads_and_writes_of_state_keep_their_order():
    ring, flat, cursor = make_values(4, 3), make_values(12), torch.tensor([1])
    head, matrix = flat[:4], flat.view(3, 4)

    def function():
        before = ring.index_select(0, cursor)
        ring.index_copy_(0, cursor, before * 2 + matrix[:, 0])
        ring[cursor - 1] = ring[cursor] + before
        first_row = matrix[0].clone()
        head.mul_(2)
        flat[1:] = flat[:-1].clone()
        matrix.T[1].add_(ring[0])
        local = first_row * 1
        alias = local[1:3]
        local[2] = 5.0
        alias.add_(1)
        cursor.copy_((cursor + 1) % 4)
        return [before, first_row, local, matrix.sum(0), ring.cumsum(-1), ring.gather(1, ring.argmax(1, True)), head]

    graph = compile_and_compare(function, count=3)
    assert list_aten_calls(graph) == []
    outputs = graph()
    saved = [output.clone() for output in outputs]
    graph()
    assert_close(outputs, saved, rtol=0, atol=0)


def test_aten_calls_run_between_kernels():
    images, weight, total = make_values(2, 3, 6, 6), make_values(4, 3, 3, 3), torch.zeros(2, 64)
    mean, variance = torch.zeros(4), torch.ones(4)

    def function():
        features = torch.batch_norm(
            torch.conv2d(images.sin(), weight), None, None, mean, variance, True, 0.1, 1e-5, False
        )
        values, indices = features.flatten(1).sort()
        total.add_(values)
        return [indices[:, 1:], values.double() @ total.double().T]

    assert list_aten_calls(compile_and_compare(function, count=2))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_row_write_to_a_large_tensor_is_in_place_and_checks_its_index():
    def measure_peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ring, cursor = torch.empty(2, 2**15, 2**12)[1], torch.tensor([5])  # 1 GB of pages that are never touched
    row, indices = torch.ones(1, 2**12), torch.zeros(64, dtype=torch.int64)
    gathered = torch.zeros(64, 2**12)  # large enough for an OpenMP loop
    ring[0] = 0

    def function():
        gathered.copy_(ring[indices])
        ring.index_copy_(0, cursor, row * cursor)
        ring[cursor + 100] = row
        cursor.add_(1)
        return []

    Path("/proc/self/clear_refs").write_text("5")
    peak_before = measure_peak_bytes()
    routine = Routine(function, Engine("compiled"), torch.Generator(), "it", {}, [ring], max_repeat_count=3)
    routine(3)
    assert (ring[5:8, 0].tolist(), ring[105:108, -1].tolist(), cursor.item()) == ([5, 6, 7], [1, 1, 1], 8)
    assert measure_peak_bytes() - peak_before < 2**28
    for index in cursor, indices:
        cursor.zero_()
        index.fill_(2**15)
        with pytest.raises(RuntimeError, match="index out of bounds"):
            routine()


def test_cached_build_loads_without_inductor():
    code = """if True:
        import sys, torch
        from noisyrl.framework.engine.routine import Engine, Routine
        torch.set_num_threads(2)
        x = torch.ones(3)
        print(Routine(lambda: [x * 2], Engine("compiled"), torch.Generator(), "it", {})()[0].tolist())
        print([name for name in ("torch._inductor", "torch._dynamo") if name in sys.modules])"""
    x = torch.ones(3)
    compile_and_compare(lambda: [x * 2])
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[2.0, 2.0, 2.0]", "[]"]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 5), st.integers(1, 3)), max_size=8))
def test_arena_separates_buffers_that_are_live_together(cases):
    lifetimes = {Buffer("temporary", size): range(start, start + length) for size, start, length in cases}
    offsets, total_size = assign_offsets(lifetimes, dict.fromkeys(lifetimes, frozenset([0])))
    for index in range(8):
        live = [buffer for buffer in lifetimes if index in lifetimes[buffer]]
        addresses = [offsets[buffer] + byte for buffer in live for byte in range(buffer.byte_count)]
        assert len(set(addresses)) == len(addresses)
        assert set(addresses) <= set(range(total_size))


@pytest.mark.parametrize(
    ("threads", "expected_size"), [([{0}] * 5, 256), ([{0}, {1}, {1}, {0}, {1}], 384), ([{0, 1}] * 5, 640)]
)
def test_arena_reuses_memory_only_within_a_thread(threads, expected_size):
    lifetimes = {Buffer("temporary", 100): range(start, start + 2) for start in range(5)}
    assert assign_offsets(lifetimes, dict(zip(lifetimes, threads, strict=True)))[1] == expected_size


def test_independent_chains_run_on_two_threads_and_report_an_error_in_either(monkeypatch):
    schedules = []
    monkeypatch.setattr(
        sources, "schedule_calls", lambda calls: schedules.append(schedule_calls(calls)) or schedules[-1]
    )
    monkeypatch.setattr(build, "is_intact", lambda path: False)
    x, weights, indices = make_values(128, 64), make_values(2, 64, 64) / 8, torch.zeros(2, 128, dtype=torch.int64)

    def run_chains():
        first, second = (((x @ weights[i]).relu()[indices[i]] @ weights[i]).relu() @ weights[i] for i in range(2))
        return [first.sum(1) * second.sum(1)]

    graph = compile_and_compare(run_chains)
    assert {task.thread for task in schedules[0]} == {0, 1}
    (expected,) = graph()
    for chain_indices in indices:
        chain_indices[0] = 128
        with pytest.raises(RuntimeError, match="index out of bounds"):
            graph()
        chain_indices[0] = 0
    assert all(torch.equal(graph()[0], expected) for _ in range(50))
