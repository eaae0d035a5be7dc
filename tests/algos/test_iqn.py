import math

import gymnasium as gym
import pytest
import torch
import toys

from noisyrl.algos.dqn.distributions import compute_quantile_loss
from noisyrl.algos.dqn.network import FRACTIONS, FractionEmbedding


def test_embedding_of_two_fractions():
    embedding = FractionEmbedding(1)
    with torch.no_grad():
        embedding.weight.zero_()[0, 1] = 2  # 2 cos(pi tau) + 1
        embedding.bias.fill_(1)
    modulated = embedding.modulate_features(torch.tensor([[3.0]]), torch.tensor([[1 / 3, 1.0]]))
    assert modulated.flatten().tolist() == pytest.approx([6, 0])


def test_loss_weights_each_quantile_by_its_own_fraction():
    # The errors are 2 above the first estimate and 1 below the second, whose Huber losses are 1.5 and 0.5.
    loss = compute_quantile_loss(torch.tensor([[0.0, 3.0]]), torch.tensor([[2.0]]), torch.tensor([[0.1, 0.7]]))
    assert loss.item() == pytest.approx(0.1 * 1.5 + 0.3 * 0.5)


class CoinToss(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 10.0 * self.np_random.integers(2), True, False, {}


def test_learns_the_quantiles_of_a_coin_toss():
    settings = {"lr": 0.03, "batch_size": 64, "updates_per_step": 0.5, "train__total_steps": 1000, "final_lr_factor": 0}
    network = toys.run_trainer("iqn", CoinToss, **settings).learner.network
    observation = {"part0": torch.zeros(1, dtype=torch.int64)}
    quantiles = network.outputs(observation | {FRACTIONS: torch.tensor([[0.2, 0.8]])})
    assert quantiles.flatten().tolist() == pytest.approx([0, 10], abs=1)
    assert network(observation).item() == pytest.approx(5, abs=1)
    assert torch.equal(network(observation), network(observation))


@pytest.mark.parametrize(("action", "bonus"), [(0, 0.9 * 0.5 * math.log(3 / 4)), (1, 0.9 * -0.6)])
def test_munchausen_target(action, bonus):
    # At temperature 0.5, pi is (3/4, 1/4, 0), and the soft value is 0.5 log 4. 0.5 log(1/4) is below the floor.
    settings = {"munchausen": True, "munchausen_temperature": 0.5, "munchausen_floor": -0.6}
    run = toys.build_with_q_outputs("dqn", [0.0] * 3, [0.5 * math.log(3), 0.0, -99.0], **settings)
    terms = toys.compute_loss(run, toys.create_batch([action], [1.0], [0.5]))
    assert terms["priority"].item() == pytest.approx(1 + bonus + 0.5 * 0.5 * math.log(4))
