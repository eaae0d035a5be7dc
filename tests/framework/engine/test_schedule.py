import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from noisyrl.framework.engine.codegen.calls import Buffer, KernelCall, View
from noisyrl.framework.engine.codegen.schedule import Task, schedule_calls

BUFFERS = [Buffer("temporary", 8) for _ in range(8)]


def make_call(source_index, destination_index, half=0, multiplication_count=10**6):
    source = View(BUFFERS[source_index], 0, torch.float32, (2,), (1,))
    destination = View(BUFFERS[destination_index], 4 * half, torch.float32, (1,), (1,))
    return KernelCall("", ("const float*", "float*"), (source, destination), multiplication_count)


def test_writes_to_separate_parts_of_a_buffer_run_concurrently():
    calls = [make_call(0, 1, half=0), make_call(0, 1, half=1), make_call(1, 2)]
    assert schedule_calls(calls) == [Task(0, None), Task(1, None), Task(0, 1)]


def test_a_chain_or_tiny_kernels_stay_on_one_thread():
    assert schedule_calls([make_call(index, index + 1) for index in range(4)]) is None
    assert schedule_calls([make_call(0, index, multiplication_count=100) for index in range(1, 5)]) is None


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7), st.integers(0, 1)), min_size=4, max_size=10))
def test_conflicting_calls_on_different_threads_are_ordered(cases):
    cases = [(0, 1, 0), (0, 2, 0), *cases]  # two independent calls, so that a schedule exists
    tasks = schedule_calls([make_call(*case) for case in cases])
    for (index, earlier), (later_index, later) in itertools.combinations(enumerate(cases), 2):
        has_conflict = earlier[1] == later[0] or earlier[0] == later[1] or earlier[1:] == later[1:]
        if has_conflict and tasks[index].thread != tasks[later_index].thread:
            assert index <= tasks[later_index].prerequisite < later_index
