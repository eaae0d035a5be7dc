import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import toys

LN2 = math.log(2)
HALF_AND_QUARTERS = [0.5 * LN2, 0.0, 0.0]  # Q-values whose policy, at a temperature of 0.5, has an entropy of 1.5 ln 2


def compute_td_error(online, target, mask=None, **overrides):
    """For action 2, with a reward of 1 and a discount of 0.5."""
    run = toys.build_with_q_outputs("soft_q", online, target, temperature=0.5, **overrides)
    return toys.compute_loss(run, toys.create_batch([2], [1.0], [0.5], mask))["priority"].item()


@pytest.mark.parametrize(("mask", "value"), [(None, 0.5 * math.log(2 + 1 + 1)), ([0, 1, 1], 0.5 * LN2), ([0, 0, 1], 0)])
def test_next_value_is_the_soft_maximum_over_unmasked_actions(mask, value):
    assert compute_td_error([9.0, 9.0, 0.25], HALF_AND_QUARTERS, mask) == pytest.approx(1 + 0.5 * value - 0.25)


@pytest.mark.parametrize(("mask", "value"), [(None, 1 + 1 + 2 + 0.75 * LN2), ([0, 1, 1], 2 + 4 + 0.5 * LN2)])
def test_double_q_weights_the_target_values_by_the_online_policy(mask, value):
    assert compute_td_error(HALF_AND_QUARTERS, [2.0, 4.0, 8.0], mask, double_q=True) == pytest.approx(1 + 0.5 * value)


def test_temperature_decays_geometrically():
    """Half way from 2 to 2 / 16 it is 0.5."""
    run = toys.build_with_q_outputs(
        "soft_q", [0.0] * 3, HALF_AND_QUARTERS, temperature=2, final_temperature_factor=1 / 16
    )
    batch = replace(toys.create_batch([2], [1.0], [0.5]), progress=torch.tensor(0.5))
    assert toys.compute_loss(run, batch)["priority"].item() == pytest.approx(1 + 0.5 * 0.5 * math.log(4))


def test_distributional_target_samples_the_action_and_adds_entropy():
    """Quantiles at 0 against a single target g above 1 have a loss of g - 0.5."""
    online, target = np.repeat(HALF_AND_QUARTERS, 2), np.repeat([2.0, 4.0, 8.0], 2)
    run = toys.build_with_q_outputs(
        "soft_q", online, target, temperature=0.5, double_q=True, distribution="quantile", atoms=2
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        loss = toys.compute_loss(run, toys.create_batch([2] * 4000, [1.0] * 4000, [0.5] * 4000))["loss"]
    losses, counts = loss.unique(return_counts=True)
    assert losses.tolist() == pytest.approx([1 + 0.5 * (value + 0.75 * LN2) - 0.5 for value in (2, 4, 8)])
    assert (counts / 4000).tolist() == pytest.approx([0.5, 0.25, 0.25], abs=0.02)


def test_categorical_target_is_shifted_by_the_entropy():
    """All three actions have their mass at 0, so the target is 0.5 ln 3 = 0.5493, between the atoms at 0 and 1."""
    online, target = np.log([0.25, 0.25, 0.5] * 3), [-50.0, 0.0, -50.0] * 3
    run = toys.build_with_q_outputs(
        "soft_q", online, target, temperature=1, distribution="categorical", atoms=3, value_range=1
    )
    loss = toys.compute_loss(run, toys.create_batch([0], [0.0], [0.5]))["loss"]
    assert loss.item() == pytest.approx(0.4507 * 2 * LN2 + 0.5493 * LN2, abs=1e-4)


def test_policy_samples_from_the_softmax_and_evaluates_greedily():
    run = toys.build_components(
        "soft_q", toys.Masked, temperature=0.5, final_temperature_factor=1, train__engine="eager"
    )
    toys.set_output(run.network.head, HALF_AND_QUARTERS)
    assert np.bincount(toys.sample_actions(run)) / 4000 == pytest.approx([0.5, 0.25, 0.25], abs=0.025)
    assert np.bincount(toys.sample_actions(run, mask=[1, 0, 1])) / 4000 == pytest.approx([2 / 3, 0, 1 / 3], abs=0.025)
    assert not toys.sample_actions(run, exploring=False).any()
