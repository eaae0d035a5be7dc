import math

import numpy as np
import pytest
import torch
import toys
from torch.testing import assert_close

from noisyrl import Batch
from noisyrl.algos.returns import compute_lambda_returns


@pytest.mark.parametrize(
    ("lam", "expected"),
    [
        (1.0, [[6.5, 12, 2], [11, 22, 2], [18, 18, 18]]),
        (0.0, [[6, 6, 6], [12, 22, 2], [18, 18, 18]]),
        (0.5, [[6.375, 9, 4], [11.5, 22, 2], [18, 18, 18]]),
    ],
)
def test_lambda_returns(lam, expected):
    # Environment 0 continues. At the second step, environment 1 is truncated and environment 2 terminates.
    reward = torch.tensor([[1.0] * 3, [2.0] * 3, [3.0] * 3])
    discount = torch.tensor([[0.5] * 3, [0.5, 0.5, 0.0], [0.5] * 3])
    next_value = torch.tensor([[10.0] * 3, [20.0, 40.0, 40.0], [30.0] * 3])
    ended = torch.tensor([[False] * 3, [False, True, True], [False] * 3])
    assert compute_lambda_returns(reward, discount, next_value, ended, lam).tolist() == expected


def make_step_batch(reward, mask=None):
    observation = {"part0": torch.zeros(1, 1, 2)} | ({} if mask is None else {"action_mask": torch.tensor([[mask]])})
    step = map(torch.tensor, ([[0]], [[reward]], [[0.5]]))
    return Batch(observation, *step, observation, {"ended": torch.tensor([[False]])}, torch.zeros(()))


def make_known_run(value, **overrides):
    run = toys.build_components("a3c", value_coef=0.25, entropy_coef=0.1, **overrides)
    toys.set_output(run.network.logits, [math.log(2), 0.0, 0.0])
    toys.set_output(run.network.value, [value])
    return run


def test_loss_and_gradient_of_one_step():
    run = make_known_run(value=2.0)
    terms = toys.compute_loss(run, make_step_batch(reward=4.0))
    # The policy is (1/2, 1/4, 1/4), and the advantage 4 + 0.5 * 2 - 2 = 3.
    log2 = math.log(2)
    expected = {"policy_loss": 3 * log2, "value_loss": 9, "entropy": 1.5 * log2, "loss": 2.85 * log2 + 2.25}
    assert {name: value.item() for name, value in terms.items()} == pytest.approx(expected)
    terms["loss"].backward()
    assert run.network.value.bias.grad.item() == pytest.approx(0.25 * -2 * 3)
    from_entropy = 0.1 * log2 * torch.tensor([0.25, -0.125, -0.125])
    assert_close(run.network.logits.bias.grad, torch.tensor([-1.5, 0.75, 0.75]) + from_entropy)


def test_masked_action_has_zero_probability_and_gradient():
    run = make_known_run(value=2.0)
    terms = toys.compute_loss(run, make_step_batch(4.0, mask=[True, True, False]))
    assert terms["policy_loss"].item() == pytest.approx(-3 * math.log(2 / 3))
    assert terms["entropy"].item() == pytest.approx(math.log(3) - 2 / 3 * math.log(2))
    terms["loss"].backward()
    assert run.network.logits.bias.grad[2] == 0


def test_entropy_bonus_raises_entropy_at_zero_advantage():
    run = make_known_run(value=0.0)
    batch, entropies = toys.collect_batch(run), []
    batch["reward"][:] = 0
    for _ in range(5):
        run.learner.update(batch, 0)
        metrics = run.learner.pop_metrics()
        assert metrics["value_loss"] == 0
        entropies.append(metrics["entropy"])
    assert (np.diff(entropies) > 0).all()


def test_noisy_a3c_has_no_entropy_bonus():
    run = toys.build_components("noisy_a3c", value_coef=0.25)
    terms = toys.compute_loss(run, make_step_batch(4.0))
    assert_close(terms["loss"], terms["policy_loss"] + 0.25 * terms["value_loss"])


@pytest.mark.parametrize("noise", ["independent", "factorised"])
def test_update_uses_the_acting_noise_sample(noise):
    run = toys.build_components(
        "noisy_a3c", toys.Constant, noise=noise, sigma0=0.5, policy_sigma_factor=1, train__engine="eager"
    )
    acting_outputs, learning_outputs = [], []
    run.collector.policy.network.logits.register_forward_hook(lambda *call: acting_outputs.append(call[2]))
    run.network.logits.register_forward_hook(lambda *call: learning_outputs.append(call[2]))
    for _ in range(2):
        run.learner.update(toys.collect_batch(run), 0)
    assert_close(torch.cat(learning_outputs), torch.stack(acting_outputs))
    assert all(torch.equal(acting_outputs[0], later) for later in acting_outputs[1:4])
    assert (acting_outputs[4] - acting_outputs[0]).abs().max() > 0.1
    assert len(acting_outputs[0].unique(dim=0)) == 4


def test_policy_sigma_factor_scales_only_the_policys_last_layer():
    network = toys.build_components("noisy_a3c", hidden=[16], sigma0=2, policy_sigma_factor=0.25).network
    assert (network.logits.weight_sigma.unique().item(), network.value.weight_sigma.unique().item()) == (0.125, 0.5)


def test_lambda_returns_sum_each_step_up_to_the_episode_end():
    """Eleven rewards of 1, undiscounted. The seventh step is truncated, and every next value is 100."""
    ones, ended = torch.ones(11, 1), torch.arange(11)[:, None] == 6
    returns = compute_lambda_returns(ones, ones, 100 * ones, ended, 1.0)
    assert returns.flatten().tolist() == [107, 106, 105, 104, 103, 102, 101, 104, 103, 102, 101]


def test_gaussian_loss_and_gradient_of_one_step():
    run = toys.build_components(
        "a2c", lambda: toys.Sampled(action_space=toys.ContinuousBandit.action_space), first_std=0.5, entropy_coef=0.1
    )
    toys.set_output(run.network.logits, [0.5, 0.0])
    toys.set_output(run.network.value, [2.0])
    terms = toys.compute_loss(run, toys.create_batch([[[1.0, -1.0]]], [[4.0]], [[0.5]], ended=[[False]]))
    # The action is 1 and -2 std from the means, so its log-density is -2.5 + 2 ln 2 - ln 2 pi = -2.95158.
    # The advantage is 4 + 0.5 * 2 - 2 = 3, and the entropy 1 - 2 ln 2 + ln 2 pi = 1.45158.
    expected = {"policy_loss": 8.85475, "value_loss": 9, "entropy": 1.45158, "loss": 8.85475 + 4.5 - 0.145158}
    assert {name: value.item() for name, value in terms.items()} == pytest.approx(expected, abs=1e-4)
    terms["loss"].backward()
    assert run.network.logits.bias.grad.tolist() == pytest.approx([-3 * 2, -3 * -4])
    assert run.network.log_std.grad.tolist() == pytest.approx([-3 * (1 - 1) - 0.1, -3 * (4 - 1) - 0.1], abs=1e-5)


def test_gaussian_policy_samples_with_first_std_and_evaluates_the_mean():
    run = toys.build_components("a2c", toys.ContinuousBandit, first_std=0.25, train__engine="eager")
    toys.set_output(run.network.logits, [0.5, -2.0])
    sampled, evaluated = (toys.sample_actions(run, exploring) for exploring in (True, False))
    assert [*sampled.mean(0), *sampled.std(0)] == pytest.approx([0.5, -2, 0.25, 0.25], abs=0.02)
    assert (evaluated == [0.5, -2]).all()
