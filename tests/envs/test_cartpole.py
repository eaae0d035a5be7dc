"""The native vector CartPole is equivalent to a batch of single environments."""

import gymnasium as gym
import numpy as np
import pytest

from noisyrl.envs.cartpole import CartPoleBatch
from noisyrl.envs.factory import make_factory
from noisyrl.envs.serial import SerialBatch
from noisyrl.envs.spaces import Spaces

ENV_COUNT = 8


def make_batch(seed=0, size=ENV_COUNT, step_cap=None, kwargs=None, wrappers=()):
    factory = make_factory("CartPole-v1", kwargs or {}, wrappers)
    envs = factory.batch(Spaces.from_sample(factory.sample()), size, step_cap)
    envs.reset(np.random.SeedSequence(seed))
    return envs


def run_steps(envs, step_count, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(step_count):
        envs.step(rng.integers(2, size=ENV_COUNT))
    return envs.result.observation["part0"].copy()


def test_native_batch_requires_multiple_envs_and_no_kwargs_or_wrappers():
    assert isinstance(make_batch(), CartPoleBatch)
    assert isinstance(make_batch(size=1), SerialBatch)
    assert isinstance(make_batch(kwargs={"sutton_barto_reward": True}), SerialBatch)
    assert isinstance(make_batch(wrappers=[{"name": "gymnasium.wrappers:RecordEpisodeStatistics"}]), SerialBatch)


def test_steps_match_the_single_env_and_do_not_cross_episodes():
    envs, rng, reference = make_batch(step_cap=20), np.random.default_rng(0), gym.make("CartPole-v1").unwrapped
    lengths, initial_observations, terminated_flags = np.zeros(ENV_COUNT), [], set()
    for _ in range(700):
        previous, actions = envs.result.observation["part0"].copy(), rng.integers(2, size=ENV_COUNT)
        result = envs.step(actions)
        lengths += 1
        for env_index, observation in enumerate(envs.result.observation["part0"]):
            reference.state, reference.steps_beyond_terminated = previous[env_index].astype(float), None
            expected, reward, terminated, _, _ = reference.step(actions[env_index])
            truncated = lengths[env_index] == 20
            assert result.reward[env_index] == reward
            assert (result.terminated[env_index], result.truncated[env_index]) == (terminated, truncated)
            assert result.is_first[env_index] == result.is_game_over[env_index] == (terminated or truncated)
            if terminated or truncated:
                assert result.may_have_flags
                assert result.game_return[env_index] == result.game_length[env_index] == lengths[env_index]
                initial_observations.append(tuple(observation))
                terminated_flags.add(terminated)
                observation, lengths[env_index] = result.final_observation["part0"][env_index], 0
            assert observation == pytest.approx(expected, abs=1e-5)
    assert terminated_flags == {True, False}
    assert len(set(initial_observations)) == len(initial_observations) > 256
    assert np.abs(initial_observations).max() <= 0.05


def test_restored_batch_continues_identically():
    saved, restored = make_batch(), make_batch()
    run_steps(saved, 900)
    assert not restored.restore(saved.state_dict()).any()
    assert np.array_equal(run_steps(restored, 900, seed=1), run_steps(saved, 900, seed=1))
    assert not np.array_equal(run_steps(make_batch(seed=1), 1), run_steps(make_batch(), 1))


def test_state_from_another_batch_type_restarts_episodes():
    native, reference = make_batch(), make_batch(kwargs={"sutton_barto_reward": False})
    assert native.restore(reference.state_dict()).all()
    assert reference.restore(native.state_dict()).all()


def test_inactive_environment_sets_no_flag():
    envs, is_active = make_batch(step_cap=1), np.arange(ENV_COUNT) < 3
    result = envs.step(np.zeros(ENV_COUNT, int), is_active)
    assert result.is_first.tolist() == result.is_game_over.tolist() == is_active.tolist()
