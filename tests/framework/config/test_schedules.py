import numpy as np
import pytest
import torch
import toys
from tiny_runs import assert_same_run

from noisyrl.errors import UsageError
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.config.schedules import parse_schedule

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (3, [3, 3, 3, 3]),
        ("constant", [0.002] * 4),
        ("linear:4..0", [4, 3, 2, 0]),
        ("Linear: 4 .. 2 @ 0.5", [4, 3, 2, 2]),
        ("cosine:4..0", [4, 2 + 2**0.5, 2, 0]),
        ("exponential:1.6e1..1", [16, 8, 4, 1]),
        ("piecewise:0.25=1,0.75=3", [1, 1, 2, 3]),
        ("piecewise:0.5=1,0.5=7", [1, 1, 7, 7]),
    ],
)
def test_value_at_each_fraction(definition, expected):
    schedule = parse_schedule(load_config("dqn"), "lr", definition)
    assert list(map(schedule.compute_value, (0, 0.25, 0.5, 1))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=linear", "must be a number, constant, linear:START..END"),
        ("lr=linear:1..-1", "each value must be above 0"),
        ("lr=nan", "a finite number"),
        ("lr=exponential:1..0", "needs values above 0"),
        ("lr=linear:1..0@20", "from 0 to 1"),
        ("epsilon=2", "at most 1"),
        ("epsilonn=0.1", "Did you mean 'epsilon'"),
        ("priority_beta=1", "cannot schedule 'priority_beta'"),
    ],
)
def test_invalid_schedule_is_rejected(override, message):
    with pytest.raises(UsageError, match=message):
        load_config("dqn", [f"schedules.{override}"])


@pytest.mark.parametrize(
    ("algorithm", "built_in", "scheduled"),
    [
        ("per_dqn", {"lr": 0.5, "final_lr_factor": 0}, {"schedules__lr": "linear:0.5..0"}),
        ("per_dqn", {"priority_beta": 0.25, "priority_beta_end": 0.25}, {"schedules__priority_beta": 0.25}),
        (
            "q_learning",
            {"epsilon_start": 0.75, "epsilon_end": 0.25, "epsilon_fraction": 0.5},
            {"schedules__epsilon": "linear:0.75..0.25@0.5"},
        ),
    ],
)
def test_schedule_replaces_the_built_in_one(tmp_path, algorithm, built_in, scheduled):
    env = "FrozenLake-v1" if algorithm == "q_learning" else toys.Counter
    runs = [toys.train(tmp_path / name, algorithm, env, **keys) for name, keys in (("a", built_in), ("b", scheduled))]
    assert_same_run(*runs, checkpoints=["last"], tables=["episodes"])


def test_traced_loss_follows_its_schedule_and_resumes_exactly(tmp_path):
    overrides = {"train__engine": "traced", "schedules__clip_range": "piecewise:0.5=1e-9,0.5=100"}
    clipped = toys.assert_resumes_exactly(tmp_path, "ppo", toys.Counter, **overrides).metrics["clipped"].dropna()
    assert clipped.iloc[0] > 0.3
    assert clipped.iloc[-1] == 0


@pytest.mark.parametrize(("target_kl", "update_count"), [(1e-12, 2), (100, 6)])
def test_target_kl_drops_a_rollout(target_kl, update_count):
    run = toys.build_components("ppo", target_kl=target_kl, epochs=3, minibatches=2, lr=0.1)
    run.learner.update(toys.collect_batch(run), 0)
    assert run.learner.update_count == update_count


def test_adamw_matches_torch():
    run = toys.build_components("dqn", optimiser="adamw", weight_decay=0.5, lr=0.1, activation="gelu")
    optimiser = run.learner._optimisers[0]
    expected = optimiser.parameters.clone().requires_grad_()
    expected.grad = torch.randn_like(expected)
    torch.optim.AdamW([expected], lr=0.1, weight_decay=0.5).step()
    optimiser.step(expected.grad.clone(), *map(torch.tensor, (1.0, 9.0, 0.1, 1.0, True)))
    np.testing.assert_allclose(optimiser.parameters, expected.detach(), atol=1e-6)
