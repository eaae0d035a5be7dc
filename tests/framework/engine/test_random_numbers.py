"""Torch's random operators stay random, and keep their distributions, inside a graph."""

import pytest
import torch
from torch.nn import functional as F

from noisyrl.framework.engine.random_numbers import SuppliedRandomNumbers
from noisyrl.framework.engine.routine import Engine, Routine

SIZE = 20_000
ONES = torch.ones(SIZE)


def make_routine(function, engine, seed=0):
    return Routine(lambda: [function()], Engine(engine), torch.Generator().manual_seed(seed), "it", {})


@pytest.mark.parametrize(
    ("function", "mean", "std"),
    [
        (lambda: torch.randn(SIZE), 0, 1),
        (lambda: torch.randn_like(ONES) - torch.randn_like(ONES), 0, 2**0.5),
        (lambda: torch.normal(3 * ONES, 0.5), 3, 0.5),
        (lambda: torch.normal(1.0, 2 * ONES), 1, 2),
        (lambda: torch.normal(2.0, 0.5, (SIZE,)), 2, 0.5),
        (lambda: torch.empty(SIZE).normal_(-1, 2), -1, 2),
        (lambda: torch.rand(SIZE, dtype=torch.float64), 0.5, 12**-0.5),
        (lambda: torch.empty(SIZE).uniform_(-1, 3), 1, 4 * 12**-0.5),
        (lambda: torch.empty(SIZE).bernoulli_(0.2), 0.2, 0.4),
        (lambda: torch.empty(SIZE).bernoulli_(0.2 * ONES), 0.2, 0.4),
        (lambda: torch.bernoulli(0.2 * ONES), 0.2, 0.4),
        (lambda: torch.bernoulli(ONES, 0.2), 0.2, 0.4),
        (lambda: torch.bernoulli(0.2 * ONES, out=torch.empty(0)), 0.2, 0.4),
        (lambda: torch.empty(SIZE).exponential_(), 1, 1),
        (lambda: torch.empty(SIZE).exponential_(4), 0.25, 0.25),
        (lambda: torch.empty(SIZE).geometric_(0.75), 4 / 3, 2 / 3),
        (lambda: torch.empty(SIZE).log_normal_().log(), 1, 2),
        (lambda: torch.empty(SIZE).log_normal_(-1, 0.5).log(), -1, 0.5),
        (lambda: torch.empty(SIZE).cauchy_().atan(), 0, torch.pi * 12**-0.5),
        (lambda: (torch.empty(SIZE).cauchy_(3, 2) < 5).float(), 0.75, 3**0.5 / 4),
        (lambda: F.dropout(ONES, 0.2), 1, 0.5),
        (lambda: torch.randint(2, 5, (SIZE,)).float(), 3, (2 / 3) ** 0.5),
        (lambda: torch.multinomial(torch.tensor([4.0, 1.0]).expand(SIZE, 2), 1).float(), 0.2, 0.4),
        (lambda: F.one_hot(torch.randint(5, (SIZE,)), 5)[:, 4].float(), 0.2, 0.4),
    ],
)
def test_traced_sample_changes_per_call_and_keeps_its_distribution(function, mean, std):
    traced = make_routine(function, "traced")
    first, second = traced()[0].clone(), traced()[0]
    assert first.dtype == function().dtype
    assert not torch.equal(first, second)
    assert (second.mean().item(), second.std().item()) == pytest.approx((mean, std), abs=0.04)


def test_randperm_is_uniform_over_permutations():
    traced = make_routine(lambda: torch.randperm(3), "traced")
    permutations, counts = torch.stack([traced()[0] for _ in range(1200)]).unique(dim=0, return_counts=True)
    assert permutations.dtype == torch.int64
    assert permutations.sort().values.tolist() == [[0, 1, 2]] * 6
    assert counts.tolist() == pytest.approx([200] * 6, abs=45)


def test_exponential_sample_is_positive_for_a_uniform_sample_of_zero():
    with SuppliedRandomNumbers(torch.device("cpu"), {"uniform": torch.zeros(2)}):
        assert torch.empty(1).exponential_() > 0
        assert torch.empty(1).geometric_(0.5) == 1


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_samples_come_only_from_the_routine_generator(engine):
    global_state = torch.get_rng_state()
    first, repeated, other = (make_routine(lambda: torch.randn(3), engine, seed)()[0] for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_capture_and_verification_leave_the_state_unchanged():
    count = torch.zeros(())
    traced = make_routine(lambda: count.add_(1), "traced")
    assert [traced()[0].item() for _ in range(20)] == list(range(1, 21))
