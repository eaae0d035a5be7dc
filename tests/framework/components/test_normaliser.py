from functools import partial
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces

import noisyrl
from noisyrl.framework.components.normaliser import Normaliser
from noisyrl.framework.data import Fragment
from noisyrl.framework.networks.encoder import Standardise
from noisyrl.framework.runs.migrations import migrate_part
from noisyrl.framework.runs.tree_file import read_tree, write_tree


def collect_and_normalise(env, lengths, **overrides):
    run = toys.build_components("dqn", env, train__engine="eager", **overrides)
    normaliser, observations = Normaliser(run.network, run.blueprint.config.algo), []
    for length in lengths:
        fragment = run.collector.collect(length, 0, 0)
        normaliser.update_statistics(fragment)
        observations.append(fragment.observations["part0"][1:])
    return run.network, np.concatenate(observations).astype(float)


def find_standardiser(network):
    return next(module for module in network.modules() if isinstance(module, Standardise))


@pytest.mark.parametrize(
    ("space", "axes"),
    [
        (spaces.Box(np.float32([-1e6, 1e4, 0]), np.float32([1e6, 1e4 + 0.01, 1e-8])), (0, 1)),
        (spaces.Box(0, 9, ()), (0, 1)),
        (spaces.Box(0, 9, (7, 7, 3), np.uint8), (0, 1, 2, 3)),
        (spaces.Box(0, 9, (3, 7, 7)), (0, 1, 3, 4)),
    ],
)
def test_statistics_cover_all_observations(space, axes):
    network, observations = collect_and_normalise(partial(toys.Sampled, space), [3, 1, 6])
    layer = find_standardiser(network)
    np.testing.assert_allclose(layer.mean.squeeze(), observations.mean(axes), rtol=1e-5)
    np.testing.assert_allclose(layer.inverse_std.squeeze(), 1 / observations.std(axes), rtol=1e-5)


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("shape", [(36, 36), (7, 7, 3), (3, 7, 7)])
def test_normalise_pixels_keeps_per_pixel_statistics(shape, frame_stack):
    env = partial(toys.Sampled, spaces.Box(0, 255, shape, np.uint8))
    network, observations = collect_and_normalise(env, [3, 6], normalise_pixels=True, env__frame_stack=frame_stack)
    convolution, inputs = network.encoder.parts["part0"].convolutions[0], []
    convolution.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    network.encoder({"part0": torch.tensor(observations[:frame_stack, 0]).byte().squeeze(0)[None]})
    expected = (observations[:frame_stack, 0] - observations.mean((0, 1))) / observations.std((0, 1))
    expected = np.moveaxis(expected, -1, 1) if shape[-1] == 3 else expected
    np.testing.assert_allclose(inputs[0], expected.reshape(inputs[0].shape), atol=1e-5)


def test_constant_feature_is_clipped_when_it_changes():
    network, _ = collect_and_normalise(toys.Constant, [4])
    assert find_standardiser(network)(torch.tensor([[1.0, -1.0], [1e9, 0.0]])).tolist() == [[0, 0], [10, 1]]


def create_fragment(observations, rewards, start=0, stop=None):
    """Steps `start` to `stop` of `observations` [time + 1, env, ...] and `rewards` [time, env]."""
    rewards = np.float32(rewards[start:stop])
    observations = {"part0": np.float32(observations[start : start + len(rewards) + 1])}
    flags = np.zeros(rewards.shape, bool)
    return Fragment(observations, flags, rewards, flags, flags, {}, tuple(range(rewards.shape[1])))


def create_normaliser(env=toys.Counter):
    blueprint, _ = toys.build_blueprint("dqn", env, train__engine="eager", reward_scale=None)
    network = blueprint.build_network()
    return Normaliser(network, blueprint.config.algo), network


@pytest.mark.parametrize("outlier", [1e3, -1e30])
@pytest.mark.parametrize("time", [1, 40, 900])
@pytest.mark.parametrize("shape", [(2,), (3, 7, 7)])
def test_an_outlier_in_all_environments_at_once_leaves_the_moments_intact(shape, time, outlier):
    """Observations alternate between 2 and 6, so the mean is 4 and the standard deviation 2."""
    normaliser, network = create_normaliser(partial(toys.Sampled, spaces.Box(-np.inf, np.inf, shape)))
    observations = np.full((1001, 4, *shape), 2.0)
    observations[:, ::2] = 6
    observations[time] = outlier
    for start in range(0, 1000, 100):
        normaliser.update_statistics(create_fragment(observations, np.zeros((1000, 4)), start, start + 100))
    np.testing.assert_allclose(find_standardiser(network).mean, 4, rtol=1e-3)
    np.testing.assert_allclose(find_standardiser(network).inverse_std, 1 / 2, rtol=1e-3)


def test_persistent_range_shift_is_not_an_outlier():
    normaliser, network = create_normaliser()
    observations = np.zeros((2001, 4, 2))
    observations[1001:] = 1e6
    normaliser.update_statistics(create_fragment(observations, np.zeros((2000, 4))))
    np.testing.assert_allclose(find_standardiser(network).mean, 5e5, rtol=0.03)
    np.testing.assert_allclose(find_standardiser(network).inverse_std, 1 / 5e5, rtol=0.01)


def test_fragment_boundaries_and_checkpoints_do_not_change_the_statistics(tmp_path):
    rng = np.random.default_rng(0)
    observations, rewards = rng.standard_cauchy((3001, 4, 2)), rng.standard_cauchy((3000, 4))
    expected, expected_network = create_normaliser()
    expected.update_statistics(create_fragment(observations, rewards))
    actual, actual_network = create_normaliser()
    for start, stop in pairwise([0, 1, 2, 17, 511, 512, 513, 2000, 3000]):
        write_tree(tmp_path / f"{start}.safetensors", actual.state_dict())
        actual, actual_network = create_normaliser()
        actual.load_state_dict(read_tree(tmp_path / f"{start}.safetensors"))
        actual.update_statistics(create_fragment(observations, rewards, start, stop))
    np.testing.assert_equal(actual.state_dict(), expected.state_dict())
    torch.testing.assert_close(list(actual_network.buffers()), list(expected_network.buffers()), rtol=0, atol=0)


def test_version_1_statistics_are_loaded():
    """The state holds 4 observations with mean (3, 1) and variance (4, 1). The next 4 equal that mean."""
    normaliser, network = create_normaliser()
    sums = np.array([[1.0, 0.0], [8.0, 4.0], [32.0, 8.0]])
    state = {"sums": [sums], "count": 4, "published_count": 4, "running_returns": [[0, 1.0]], "largest_return": 50.0}
    normaliser.load_state_dict(migrate_part("weights", {"normaliser": state}, version=1)["normaliser"])
    normaliser.update_statistics(create_fragment(np.tile([3.0, 1.0], (2, 4, 1)), np.ones((1, 4))))
    assert find_standardiser(network).mean.tolist() == [3, 1]
    assert find_standardiser(network).inverse_std.tolist() == pytest.approx([2**-0.5, 2**0.5])
    assert network.reward_scale.item() == pytest.approx(10 / 50)


@pytest.mark.parametrize(("reward_scale", "expected_reward"), [(None, -20), (1.0, -1e5)])
def test_reward_outlier_is_clipped_unless_reward_scale_is_fixed(reward_scale, expected_reward):
    run = toys.build_with_q_outputs("dqn", [0.0] * 3, [0.0] * 3, reward_scale=reward_scale, td_loss="squared")
    batch = toys.collect_batch(run)
    run.learner.update(batch | {"reward": np.full_like(batch["reward"], -1e5)}, 0)
    assert run.learner.pop_metrics()["loss"] == pytest.approx(expected_reward**2)


class OutlierWrapper(gym.Wrapper):
    """Corrupts the reward or the observation in the 30th step of each instance."""

    def __init__(self, field):
        super().__init__(
            gym.wrappers.TransformObservation(toys.DiscreteBandit(), np.atleast_1d, spaces.Box(-np.inf, np.inf))
        )
        self.field, self.step_count = field, 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.step_count += 1
        if self.step_count == 30:
            observation, reward = (observation, -1e5) if self.field == "reward" else (observation + 1e9, reward)
        return observation, reward, *rest


@pytest.mark.parametrize("field", ["reward", "observation"])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "per_dqn"])
def test_an_agent_learns_despite_an_outlier(algorithm, field):
    replay_overrides = {} if algorithm == "ppo" else {"td_loss": "squared", "batch_size": 64, "epsilon_fraction": 0.8}
    overrides = {"gamma": 0.5, "lr": 0.01, "reward_scale": None, "train__total_steps": 2400} | replay_overrides
    network = toys.run_trainer(algorithm, partial(OutlierWrapper, field), **overrides).learner.network.eval()
    assert network.scores({"part0": torch.arange(3.0)[:, None]}).argmax(-1).tolist() == [0, 1, 2]


def test_statistics_are_saved_with_the_agent_and_frozen_in_it(tmp_path):
    expected = find_standardiser(toys.run_trainer("dqn").learner.network).state_dict()
    agent = noisyrl.load(toys.train(tmp_path, "dqn"), "last")
    for _ in range(3):
        agent.act(np.array([5e6, -3.0]))
    assert expected["mean"][1].item() == pytest.approx(2, abs=0.1)
    torch.testing.assert_close(find_standardiser(agent.network).state_dict(), expected, rtol=0, atol=0)
