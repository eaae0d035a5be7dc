"""The rewritten operators match the originals. They run here in plain torch, with no build."""

import inspect
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from noisyrl.framework.components.optimisers import FlatAdam
from noisyrl.framework.engine import matmul
from noisyrl.framework.engine.codegen import rewrites
from noisyrl.framework.engine.dry_run import run_and_restore
from noisyrl.framework.engine.lowering import LoweredGraph
from noisyrl.framework.engine.trace import Trace


@pytest.fixture(autouse=True)
def use_avx2_vector_length(monkeypatch):
    monkeypatch.setattr(rewrites, "get_vector_length", lambda: 8)


def run_original_and_lowered(function):
    """The outputs and the state, from the function and from its rewritten graph."""
    trace = Trace(function)
    graph = LoweredGraph(trace.to_graph_module(), rewrites.CPU_REWRITES)
    return run_and_restore(function, trace.state), run_and_restore(lambda: graph(*trace.state), trace.state)


def make_matrix(rows, columns, transposed):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows + columns))
    return values.T.contiguous().T if transposed else values


@pytest.mark.parametrize("dims", [(1, 4, 64), (64, 120, 2), (64, 4, 120), (32, 64, 64), (5, 3, 7), (9, 2, 40)])
def test_matmul_of_any_layout(dims):
    rows, inner, columns = dims
    for is_left_transposed, is_right_transposed in itertools.product([False, True], repeat=2):
        operands = (
            torch.arange(float(columns)),
            make_matrix(rows, inner, is_left_transposed),
            make_matrix(inner, columns, is_right_transposed),
        )
        expected, actual = run_original_and_lowered(
            lambda operands=operands: [torch.addmm(*operands, alpha=2).view(-1)]
        )
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cumsum_with_any_values(dim):
    values = torch.tensor([0, 1, -2.5, 7, 0.25, 3, math.inf, -math.inf, math.nan])
    x = values[torch.randint(len(values), (5, 6, 4), generator=torch.Generator().manual_seed(0))]
    assert_close(*run_original_and_lowered(lambda: [x.cumsum(dim), x.nan_to_num(0, 0, 0).cumsum(dim)]), equal_nan=True)


@pytest.mark.parametrize("shape", [(40, 64), (40, 3), (2, 8)])
def test_sums_and_norms(shape):
    x = make_matrix(*shape, False)

    def function():
        return [x.sum(0), x.sum(0, True), x.sum(1), (x > 0).sum(1), x.flatten()[5:].norm(), x.flatten().norm(1)]

    assert_close(*run_original_and_lowered(function), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("dim", "shape"), [(0, (1, 3)), (1, (3, 1)), (-1, (3, 1)), (1, (2, 1)), (1, (3, 2))])
def test_scatter_add(dim, shape):
    x, index = make_matrix(3, 3, False), torch.tensor([2, 0, 1, 1, 0, 2])[: math.prod(shape)].view(shape)
    assert_close(*run_original_and_lowered(lambda: [x.scatter_add(dim, index, index + 0.5)]))


def test_packed_frames_keep_every_byte():
    frames = torch.arange(2 * 4 * 4 * 8).to(torch.uint8).view(2, 4, 4, 8)
    (expected, _), (actual, _) = run_original_and_lowered(
        lambda: [frames.contiguous(memory_format=torch.channels_last)]
    )
    assert torch.equal(actual, expected)
    assert actual.stride() == expected.stride()


def test_tanh_is_accurate_bounded_and_propagates_nan():
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([1e-20, 1e30, -math.inf, math.nan])])
    (expected, _), (actual, _) = run_original_and_lowered(lambda: [x.tanh()])
    assert_close(actual, expected, rtol=5e-7, atol=0, equal_nan=True)
    assert actual[:-1].abs().max() == 1


@pytest.mark.parametrize(("value", "commit"), [(3.0, True), (1e-8, True), (3.0, False), (math.nan, False)])
@pytest.mark.parametrize("count", [1, 700])
def test_adam(count, value, commit):
    adam, gradient = FlatAdam(torch.ones(2)), torch.tensor([value, -1.0])
    hyperparameters, commit = torch.tensor([2.0, 0.1, count]), torch.tensor(commit)

    def step():
        adam.step(gradient.clone(), gradient.norm(), *hyperparameters, commit)
        return [adam.parameters, adam.mean, adam.square]

    expected, actual = run_original_and_lowered(step)
    assert_close(actual, expected, rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize(
    ("is_left_transposed", "is_right_transposed"), list(itertools.product([False, True], repeat=2))
)
def test_traced_matmul_is_unchanged_by_onednn(is_left_transposed, is_right_transposed, monkeypatch):
    monkeypatch.setattr(matmul, "_is_onednn_faster", lambda: True)
    bias, left, right = (
        torch.arange(160.0),
        make_matrix(96, 128, is_left_transposed),
        make_matrix(128, 160, is_right_transposed),
    )
    graph = Trace(lambda: [left @ right, torch.addmm(bias, left, right)]).to_python_function()
    assert (
        inspect.getclosurevars(graph).nonlocals["function"].__globals__["run_mm_default"].__module__ == matmul.__name__
    )
    assert_close(graph(), [left @ right, left @ right + bias], rtol=1e-4, atol=1e-4)
