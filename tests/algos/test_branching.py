"""Losses on actions with several branches, against hand-computed values and against the joint action's."""

import itertools
import math
from functools import partial

import pytest
import torch
import toys
from gymnasium import spaces

from noisyrl.envs.tensor.branches import MultipleBranches
from noisyrl.framework.networks.distributions import Categorical

ENV = partial(toys.Sampled, spaces.Box(-1, 1, (2,)), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]))
ONLINE, TARGET = [1.0, 3.0, 0.0, 4.0, 2.0], [6.0, 2.0, 8.0, 0.0, 4.0]


def compute_loss(algorithm, online, target, batch, **overrides):
    run = toys.build_with_q_outputs(algorithm, online, target, env=ENV, **overrides)
    return toys.compute_loss(run, batch)["loss"].item()


@pytest.mark.parametrize(
    ("double_q", "mask", "next_value"), [(False, None, 7), (True, None, 1), (False, [0, 1, 0, 1, 1], 3)]
)
def test_q_value_is_the_mean_of_the_branches(double_q, mask, next_value):
    batch = toys.create_batch([[0, 2]], [1.0], [0.5], mask)
    loss = compute_loss("dqn", ONLINE, TARGET, batch, double_q=double_q, td_loss="squared")
    assert loss == (1.5 - (1 + 0.5 * next_value)) ** 2


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [("soft_q", {}), ("soft_q", {"double_q": True}), ("dqn", {"munchausen": True}), ("qr_dqn", {"atoms": 2})],
)
def test_loss_equals_that_of_the_joint_action(algorithm, overrides):
    atom_count = overrides.get("atoms", 1)
    values = [torch.randn(5, atom_count, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1)]
    joint_values = [((value[:2, None] + value[2:]) / 2).flatten().tolist() for value in values]
    joint_env = partial(toys.Sampled, spaces.Box(-1, 1, (2,)), spaces.Discrete(6))
    joint = toys.build_with_q_outputs(algorithm, *joint_values, env=joint_env, **overrides)
    expected = toys.compute_loss(joint, toys.create_batch([5], [1.0], [0.5]))["loss"].item()
    batch = toys.create_batch([[1, 2]], [1.0], [0.5])
    loss = compute_loss(algorithm, *(value.flatten().tolist() for value in values), batch, **overrides)
    assert loss == pytest.approx(expected, rel=1e-5)


def test_factorised_distribution_is_the_product_of_its_branches():
    counts, logits = (2, 2, 3), torch.randn(7, generator=torch.Generator().manual_seed(0))
    actions = torch.tensor(list(itertools.product(*map(range, counts))))
    policy = Categorical(logits.expand(12, 7), MultipleBranches(counts))
    joint = Categorical((logits[:2, None, None] + logits[2:4, None] + logits[4:]).flatten())
    torch.testing.assert_close(policy.log_prob(actions), joint.log_probs)
    torch.testing.assert_close(policy.entropy()[0], joint.entropy())
    assert policy.mode()[0].tolist() == actions[joint.mode()].tolist()


def test_joint_q_gives_the_other_branches_their_best():
    assert MultipleBranches((2, 3)).compute_joint_q(torch.tensor(ONLINE)).tolist() == [2.5, 3.5, 1.5, 3.5, 2.5]


def test_discrete_sac_takes_the_exact_expectation_over_allowed_actions():
    """The policy is uniform over two allowed actions, whose target values are 2 and 6."""
    run = toys.build_components("sac", toys.Counter, critics=1, temperature=0.5)
    toys.set_output(run.network.actor.output, [0.0, 0.0, 9.0])
    toys.set_output(run.network.critics[0].output, [0.0, 1.0, 0.0])
    toys.set_output(run.learner.target.critics[0].output, [2.0, 6.0, 50.0])
    loss = toys.compute_loss(run, toys.create_batch([1], [3.0], [0.5], [1, 1, 0]))["loss"]
    assert loss.item() == pytest.approx((3 + 0.5 * (4 + 0.5 * math.log(2)) - 1) ** 2)
