"""A build or a trace must change the state as the Python code does, up to rounding. No test here needs a compiler."""

import math

import pytest
import torch
import toys

from noisyrl import UsageError
from noisyrl.framework.components.optimisers import FlatAdam
from noisyrl.framework.engine import routine
from noisyrl.framework.engine.routine import Engine, Routine
from noisyrl.framework.engine.verification import FLOAT32_PERTURBATION, matches_reference


def matches(candidate, reference, state=()):
    return matches_reference(candidate, reference, state, 1e-2, FLOAT32_PERTURBATION)


@pytest.mark.parametrize(
    ("step_factor", "precision"), [(1, "float32"), (0, "float32"), (0.9, "float32"), (0, "bfloat16")]
)
def test_build_must_take_the_same_optimiser_step(step_factor, precision, monkeypatch):
    def create_env():
        return toys.Sampled(toys.spaces.Box(0, 255, (8, 8, 3), "uint8"))

    options = {"lr": 1e-4, "train__precision": precision, "target_sync_updates": 100}
    batch = toys.collect_batch(toys.build_components("dqn", create_env, train__engine="eager", **options))
    monkeypatch.setattr("noisyrl.framework.engine.choice.has_compiler", lambda: True)
    blueprint, _ = toys.build_blueprint("dqn", create_env, train__engine="compiled", **options)
    learner = blueprint.build("learner", blueprint.build_network())
    weights = learner.weights.blocks[0]

    def compile_trace(trace, label):
        graph = trace.to_python_function()

        def run_with_scaled_step(count=1):
            before, outputs = weights.clone(), graph()
            weights.copy_(before + step_factor * (weights - before))
            return outputs

        return run_with_scaled_step

    monkeypatch.setattr(routine, "compile_trace", compile_trace)
    if step_factor == 1:
        learner.update(batch, 0)
        assert (learner.engine_name, learner.update_count) == ("compiled", 1)
    else:
        with pytest.raises(UsageError, match="results differ from those of the Python code"):
            learner.update(batch, 0)


def test_build_that_is_wrong_only_for_nonzero_state_falls_back_to_the_trace(monkeypatch):
    moment = torch.zeros(1)
    monkeypatch.setattr(routine, "compile_trace", lambda trace, label: lambda count=1: [moment.add_(1).clone()])
    update = Routine(lambda: [moment.mul_(0.5).add_(1).clone()], Engine("compiled", True), torch.Generator(), "it", {})
    assert [update().pop().item() for _ in range(5)] == [1, 2, 3, 2.5, 2.25]
    assert update.engine.name == "traced"


def test_verification_detects_a_stale_constant_that_scales_a_small_step():
    weights, rates = torch.full((4,), 0.7), [2e-6]

    def step():
        weights.sub_(rates[0])
        return []

    update = Routine(step, Engine("traced"), torch.Generator(), "it", {})
    for _ in range(3):
        update()
    rates[0] = 0.0
    with pytest.raises(UsageError, match="depends on something besides"):
        update()


@pytest.mark.parametrize(
    ("expected", "actual", "is_match"),
    [
        (0.0, math.nan, False),
        (math.nan, 0.0, False),
        (0.0, math.inf, False),
        (math.inf, 1.0, False),
        (math.inf, -math.inf, False),
        (math.inf, math.nan, False),
        (math.nan, math.nan, True),
        (math.inf, math.inf, True),
    ],
)
def test_non_finite_value_matches_only_itself(expected, actual, is_match):
    assert matches(lambda: [torch.tensor([actual, 1.0])], lambda: [torch.tensor([expected, 1.0])]) == is_match


def test_infinite_value_does_not_widen_the_tolerance():
    assert not matches(lambda: [torch.tensor([math.inf, 2.0])], lambda: [torch.tensor([math.inf, 1.0])])


def test_first_adam_step_may_flip_only_where_the_gradient_is_rounding_error():
    adam, targets = FlatAdam(torch.full((4,), 100.3)), torch.tensor([100.3, 100.3, 99.5, 101.5])
    state = [adam.parameters, adam.mean, adam.square, targets]

    def create_step(error):
        def step():
            gradient = adam.parameters - targets + torch.tensor(error)
            adam.step(gradient, *torch.tensor([1.0, 10.0, 1e-2, 1.0]), torch.tensor(True))
            return []

        return step

    before = [tensor.clone() for tensor in state]
    assert matches(create_step([-1e-5, 1e-5, 0, 0]), create_step([1e-5, -1e-5, 0, 0]), state)
    assert not matches(create_step([0, 0, -1.6, 0]), create_step([0, 0, 0, 0]), state)
    assert all(map(torch.equal, state, before))
