import math

import pytest
import torch
import toys

from noisyrl import Batch
from noisyrl.algos.dqn.distributions import compute_categorical_loss, compute_quantile_loss

SUPPORT = torch.tensor([-1.0, 0.0, 1.0])


@pytest.mark.parametrize(
    ("targets", "projected"),
    [
        ([-1.0, 0.0, 1.0], [0.5, 0.25, 0.25]),  # targets that lie on atoms lose no mass
        ([-0.25, 0.25, 0.75], [0.125, 0.625, 0.25]),
        ([-7.0, 0.5, 9.0], [0.5, 0.125, 0.375]),
    ],
)
def test_categorical_loss_is_the_cross_entropy_to_the_projected_targets(targets, projected):
    predicted = torch.tensor([[0.1, 0.3, 0.6]])
    loss = compute_categorical_loss(
        predicted.log() + 5, torch.tensor([targets]), torch.tensor([[0.5, 0.25, 0.25]]), SUPPORT
    )
    assert loss.item() == pytest.approx(-sum(p * math.log(q) for p, q in zip(projected, [0.1, 0.3, 0.6], strict=True)))


def test_quantile_loss():
    """The quantile at 1/4 is 0, with errors 0.5 and 3. The one at 3/4 is 2, with errors -1.5 and 1."""
    loss = compute_quantile_loss(torch.tensor([[0.0, 2.0]]), torch.tensor([[0.5, 3.0]]), torch.tensor([0.25, 0.75]))
    assert loss.item() == pytest.approx((0.25 * 0.125 + 0.25 * 2.5) / 2 + (0.25 * 1.0 + 0.75 * 0.5) / 2)


def test_dueling_head_centres_each_atom_over_the_actions():
    network = toys.build_components("qr_dqn", atoms=2, dueling=True).network
    toys.set_output(network.head, [1.0, 10.0, 2.0, 20.0, 6.0, 0.0])
    toys.set_output(network.value, [1.0, 3.0])
    observation = {"part0": torch.zeros(2)}
    assert network.outputs(observation).tolist() == [[-1, 3], [0, 13], [4, -7]]
    assert network(observation).tolist() == [1, 6.5, -1.5]


@pytest.mark.parametrize(
    ("double_q", "mask", "next_value"), [(False, [1, 1, 1], 5), (True, [1, 1, 1], 2), (False, [0, 1, 1], 4)]
)
def test_next_action_of_a_distributional_target(double_q, mask, next_value):
    run = toys.build_components("qr_dqn", atoms=2, double_q=double_q)
    toys.set_output(run.network.head, [1.0, 1.0, 3.0, 3.0, 0.0, 0.0])
    toys.set_output(run.learner.target.head, [5.0, 5.0, 2.0, 2.0, 4.0, 4.0])
    observation, one = {"part0": torch.zeros(1, 2)}, torch.ones(1)
    batch = Batch(
        observation,
        torch.tensor([2]),
        one,
        0.5 * one,
        observation | {"action_mask": torch.tensor([mask]).bool()},
        {},
        one,
    )
    assert (
        run.blueprint.algorithm.loss(run.network, run.learner.target, batch)["loss"].item()
        == 1 + 0.5 * next_value - 0.5
    )


@pytest.mark.parametrize("algorithm", ["c51", "qr_dqn"])
def test_mean_converges_to_the_true_value_with_truncation_and_the_default_reward_scale(algorithm):
    def make_single_state_env():
        env = toys.Constant(5, False, truncates=True, rewards=[1] * 5)
        env.action_space = toys.spaces.Discrete(1)
        return env

    fast_learning = {
        "lr": 0.03,
        "final_lr_factor": 0.01,
        "target_tau": 1.0,
        "updates_per_step": 1,
        "reward_scale": None,
    }
    network = toys.run_trainer(
        algorithm, make_single_state_env, train__total_steps=1200, **fast_learning
    ).learner.network
    assert (network({"part0": torch.tensor([1.0, -1.0])}) / network.reward_scale).item() == pytest.approx(10, abs=0.3)
