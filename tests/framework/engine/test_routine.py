"""An error inside a graph names its routine."""

import pytest
import torch

from noisyrl import RunError
from noisyrl.framework.engine.routine import Engine, Routine


def call_until_index_error(engine, table_size):
    table, index = torch.arange(float(table_size)), torch.full((1,), -1)
    routine = Routine(lambda: [table[index.add_(1)]], Engine(engine), torch.Generator(), "the lookup", {})
    for _ in range(table_size + 1):
        routine()


@pytest.mark.parametrize(
    ("engine", "table_size"),
    [("traced", 2), ("traced", 3), pytest.param("compiled", 5, marks=pytest.mark.slow)],  # call 4 is a verification
)
def test_an_error_in_a_graph_names_the_routine_and_the_cause(engine, table_size):
    with pytest.raises(RunError, match=r"the lookup raised \w+Error: index .*out of bounds.* train.engine=eager"):
        call_until_index_error(engine, table_size)


def test_an_eager_error_keeps_its_type():
    with pytest.raises(IndexError):
        call_until_index_error("eager", 2)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate")])
def test_an_allocation_failure_in_a_graph_is_unchanged(error):
    routine = Routine(lambda: [torch.ones(1)], Engine("traced"), torch.Generator(), "it", {})
    routine()
    routine._graph = lambda count: exec(compile("raise error", "<noisyrl graph>", "exec"), {"error": error})
    with pytest.raises(RuntimeError) as raised:
        routine()
    assert raised.value is error
