import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys

import noisyrl
from noisyrl.algos.dqn.indexed import DIRECTION, INDICES, OFFSET
from noisyrl.errors import UsageError
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.networks.weights import export_weights

OBSERVATION = {"part0": torch.zeros(1, 2)}


def build_with_scales(scales, online=(1.0, 3.0, 0.0), target=(5.0, 2.0, 0.0), **overrides):
    """`scales` is [actions, index_size], for both networks."""
    settings = {"noise": "indexed", "index_size": len(scales[0]), "index_prior_scale": 0, "index_candidates": 1}
    settings |= {"index_target_noise": 0, "td_loss": "squared"}
    run = toys.build_with_q_outputs("dqn", online, target, **settings | overrides)
    for network in (run.network, run.learner.target):
        toys.set_output(network.noise.scale, np.ravel(scales).astype(float).tolist())
        network.resample_noise()
    return run


def test_noise_is_the_product_of_the_scales_and_the_index():
    network = build_with_scales([[1, 2], [0, -1], [3, 0]]).network
    assert network(OBSERVATION | {INDICES: torch.tensor([[[2.0, 1.0]]])}).tolist() == [[5, 2, 6]]
    assert network.eval()(OBSERVATION).tolist() == [[1, 3, 0]]


def test_each_action_takes_its_best_candidate():
    network = build_with_scales([[1, 2], [0, -1], [3, 0]], index_candidates=2).network
    assert network(OBSERVATION | {INDICES: torch.tensor([[[2.0, 1.0], [0.0, -4.0]]])}).tolist() == [[5, 7, 6]]


def test_the_threshold_shortens_the_scales_except_in_the_loss():
    network = build_with_scales([[3, 4], [0, -1], [0, 0]], index_prior_scale=5, index_threshold=0.5).network
    toys.set_output(network.noise.prior.output, [0.0] * 6)
    observation = OBSERVATION | {INDICES: torch.tensor([[[2.0, 1.0]]])}
    assert network(observation).tolist() == [[1 + 10 / 2, 3, 0]]
    assert network(observation | {OFFSET: torch.zeros(())}).tolist() == [[1 + 10, 3 - 1, 0]]


def test_the_prior_gives_each_value_the_set_standard_deviation():
    network = toys.build_components("hyper_dqn", index_prior_scale=2.5).network
    observation = {"part0": torch.randn(5, 2)}
    scales = network.noise.compute_scales(network.body(network.encoder(observation)), observation)
    torch.testing.assert_close(scales.norm(dim=-1), torch.full((5, 3), 2.5))


def test_loss_is_the_squared_error_plus_the_variance():
    run = build_with_scales([[3, 4], [0, 0], [0, 0]], index_pairs=1000)
    torch.manual_seed(0)
    terms = toys.compute_loss(run, toys.create_batch([0, 1], [3.0, 3.0], [0.0, 0.0]))
    assert terms["loss"].tolist() == pytest.approx([2**2 + 25, 0], rel=0.1)
    terms["loss"].sum().backward()
    assert run.network.head.bias.grad.tolist() == pytest.approx([2 * (1 - 3), 0, 0], abs=1e-4)  # the pairs cancel


@pytest.mark.parametrize("double_q", [False, True])
def test_an_uncertain_next_action_raises_the_target(double_q):
    run = build_with_scales([[0], [2], [0]], (0.0, 0.0, -99.0), (0.0, 0.0, -99.0), double_q=double_q)
    torch.manual_seed(0)
    terms = toys.compute_loss(run, toys.create_batch([0] * 4000, [0.0] * 4000, [1.0] * 4000))
    assert terms["priority"].mean().item() == pytest.approx(2 / math.sqrt(2 * math.pi), abs=0.06)  # E max(0, 2 z)


def test_scale_is_fitted_to_the_stored_direction():
    run = build_with_scales([[0.3, 0.4], [0, 0], [0, 0]], index_target_noise=0.5)
    batch = toys.create_batch([0, 0], [1.0, 1.0], [0.0, 0.0], **{DIRECTION: [[0.6, 0.8], [-0.6, -0.8]]})
    first, second = toys.compute_loss(run, batch)["loss"].tolist()
    assert first == pytest.approx(0, abs=1e-10)
    assert second > 1e-3


def test_training_shrinks_the_scale_only_where_it_has_data():
    settings = {"index_prior_scale": 1, "index_target_noise": 0, "lr": 0.01, "updates_per_step": 1, "batch_size": 32}
    network = toys.run_trainer("hyper_dqn", FirstStates, train__total_steps=600, **settings).learner.network
    observation = {"part0": torch.arange(6)}
    deviations = network.noise.compute_scales(network.body(network.encoder(observation)), observation).norm(dim=-1)
    assert deviations[:2].max() < 0.1 < 0.3 < deviations[2:].mean()


class FirstStates(gym.Env):
    observation_space, action_space = toys.spaces.Discrete(6), toys.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.integers(2)), {}

    def step(self, action):
        return 0, 0.0, True, False, {}


@pytest.mark.parametrize("algorithm", ["dueling_dqn", "rainbow", "qr_dqn", "iqn", "soft_q", "bootstrapped_dqn", "pqn"])
def test_every_q_agent_learns_with_it_and_keeps_its_prior(algorithm):
    settings = {"noise": "indexed", "index_candidates": 2, "index_target_noise": 0.1, "index_prior_scale": 1}
    settings |= {"gamma": 0.2, "lr": 0.02, "train__total_steps": 800}
    settings |= {} if algorithm == "pqn" else {"batch_size": 32, "n_step": 2, "munchausen": algorithm != "soft_q"}
    initial = export_weights(toys.build_components(algorithm, toys.DiscreteBandit, **settings).network)
    network = toys.run_trainer(algorithm, toys.DiscreteBandit, **settings).learner.network
    assert network.eval().scores({"part0": torch.arange(3)}).argmax(-1).tolist() == [0, 1, 2]
    is_changed = {name: (array != initial[name]).any() for name, array in export_weights(network).items()}
    assert {name for name in is_changed if is_changed[name] and name.startswith("noise.")} == {
        "noise.scale.weight",
        "noise.scale.bias",
    }


def test_the_index_is_held_for_an_episode_unless_set():
    assert load_config("dqn", ["algo.noise=indexed"]).algo.noise_hold == "episode"
    assert load_config("dqn", ["algo.noise=indexed", "algo.noise_hold=step"]).algo.noise_hold == "step"
    assert load_config("dqn", ["algo.noise=factorised"]).algo.noise_hold == "step"


@pytest.mark.parametrize(
    ("algorithm", "override", "message"),
    [("ppo", "algo.noise=indexed", "Q-values, which ppo lacks"), ("hyper_dqn", "algo.sigma0=1", "would be ignored")],
)
def test_unsupported_settings_are_rejected(algorithm, override, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        noisyrl.train(algorithm, [override], tmp_path)
