from functools import partial

import numpy as np
import pytest
import toys

import noisyrl
from noisyrl.framework.components.reward_scaler import RewardScaler
from noisyrl.framework.data import Fragment


def compute_scale(episode, gamma=0.5, is_truncated=False, outlier_time=None):
    """Returns the scale after 4 environments have each repeated the rewards of `episode` for 4,000 steps."""
    rewards = np.resize(np.float32(episode), 4000)[:, None].repeat(4, 1)
    if outlier_time is not None:
        rewards[outlier_time] = -1e5
    ended = np.zeros(rewards.shape, bool)
    ended[len(episode) - 1 :: len(episode)] = True
    scaler = RewardScaler(gamma, max_scaled_return=10)
    scaler.add_fragment(
        Fragment({}, ended, rewards, ended & (not is_truncated), ended & is_truncated, {}, (0, 1, 2, 3))
    )
    return scaler.get_scale()


@pytest.mark.parametrize(
    ("episode", "gamma", "max_return"),
    [
        ([-400, -800, -400], 0.5, 1000),  # from the second step: -800 - 400 / 2
        ([-1] * 99 + [100], 0.99, 100),  # from the last step
        ([100] + [2] * 9, 0.5, 102 - 2**-8),  # from the first step
        ([100, -60], 0.5, 100),  # a reward above every return
        ([1] * 700, 1.0, 700),  # across several blocks
        ([1e4, 1e4], 0.5, 1.5e4),
        ([1e-6, 1e-6], 0.5, 1.5e-6),  # small, but dense
        ([0, 0, 1], 0.5, 1),  # sparse, but not small
    ],
)
def test_the_largest_return_from_any_step_is_scaled_to_ten(episode, gamma, max_return):
    assert compute_scale(episode, gamma) == pytest.approx(10 / max_return)


@pytest.mark.parametrize(
    ("episode", "max_return"),
    [
        ([-1], 1 / (1 - 0.9)),
        ([0, 1], 1 / (1 - 0.9**2)),
        ([0] * 18 + [1, 1], 1 / (1 - 0.9)),  # the time limit interrupts a constant reward
        ([0, 0, -1, -1], 1.9 / (1 - 0.9**4)),  # a negative final reward is not extrapolated
    ],
)
def test_a_return_continues_past_a_time_limit(episode, max_return):
    assert compute_scale(episode, 0.9, is_truncated=True) == pytest.approx(10 / max_return)


@pytest.mark.parametrize("outlier_time", [0, 15, 500, 3000])
@pytest.mark.parametrize(("episode", "expected"), [([1, 1], 10 / 1.5), ([0, 0, 1], 10), ([0], None)])
def test_an_outlier_does_not_change_the_scale(episode, expected, outlier_time):
    assert compute_scale(episode, outlier_time=outlier_time) == pytest.approx(expected)


@pytest.mark.parametrize(("episode", "expected"), [([0, 0.001], 1), ([0, -0.001], 1), ([0.25, 0] * 200, 10 / 50)])
def test_small_sparse_reward_is_never_scaled_up(episode, expected):
    assert compute_scale(episode, gamma=1.0) == pytest.approx(expected)


@pytest.mark.parametrize("env", ["noisyrl/Chain-v0", "noisyrl/DeepSea-v0"])
def test_distractor_reward_of_an_exploration_task_is_not_scaled(env):
    kwargs = {"length" if "Chain" in env else "size": 40}
    trainer = toys.run_trainer("dqn", env, env__kwargs=kwargs, reward_scale=None, epsilon_end=1, train__total_steps=800)
    assert trainer.updater.normaliser.state_dict()["scaler"]["max_reward"] > 0
    assert trainer.learner.network.reward_scale == 1


@pytest.mark.parametrize("value_range", [4.0, 10.0])
def test_the_categorical_support_covers_a_final_reward_after_step_costs(value_range):
    env = partial(toys.Counter, 20, rewards=[-1] * 19 + [50])
    overrides = {"reward_scale": None, "value_range": value_range, "train__total_steps": 400}
    network = toys.run_trainer("c51", env, **overrides).learner.network
    assert (network.support[-1] / network.reward_scale).item() == pytest.approx(50)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_run_with_the_automatic_scale_resumes_exactly(tmp_path, algorithm):
    run = toys.assert_resumes_exactly(tmp_path, algorithm, "CartPole-v1", reward_scale=None)
    assert noisyrl.load(run, "last").network.reward_scale != 1


@pytest.mark.slow
def test_dqn_with_its_defaults_solves_a_chain_of_twenty(tmp_path):
    overrides = {"env.id": "noisyrl/Chain-v0", "env.kwargs.length": 20, "train.stop_at_return": 11}
    assert noisyrl.train("dqn", overrides, tmp_path / "run", progress=False).summary["best_return"] == 11
