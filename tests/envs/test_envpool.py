from contextlib import closing
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import tiny_runs
import toys

import noisyrl
from noisyrl import UsageError
from noisyrl.envs.factory import make_factory
from noisyrl.envs.spaces import Spaces
from noisyrl.framework import blueprint

envpool = pytest.importorskip("envpool")

ATARI_ID = "ALE/SpaceInvaders-v5"
ENV_COUNT = 4


def make_pool(num_envs):
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, max_episode_steps=12)


def run_steps(factory, step_count, seed=0, thread_count=1, size=ENV_COUNT, step_cap=None):
    """Returns (observation before, actions, result) for each step."""
    factory.thread_count, spaces, rng = thread_count, Spaces.from_sample(factory.sample()), np.random.default_rng(0)
    steps = []
    with closing(factory.batch(spaces, size, step_cap)) as batch:
        batch.reset(np.random.SeedSequence(seed))
        for _ in range(step_count):
            before, actions = batch.result.observation["part0"].copy(), rng.integers(spaces.actions.count, size=size)
            steps.append((before, actions, deepcopy(batch.step(actions))))
    return steps


@pytest.mark.parametrize("is_from_user", [False, True])
def test_steps_match_gymnasium_with_no_reset_step_and_depend_only_on_the_seed(is_from_user):
    kwargs = {"max_episode_steps": 12}
    factory = make_factory(make_pool, {}) if is_from_user else make_factory("CartPole-v1", kwargs, backend="envpool")
    steps, reference, lengths = run_steps(factory, 60), gym.make("CartPole-v1").unwrapped, np.zeros(ENV_COUNT)
    for before, actions, result in steps:
        lengths += 1
        assert result.is_valid is None
        for index, has_ended in enumerate(result.is_first):
            reference.state, reference.steps_beyond_terminated = before[index].astype(float), None
            expected, _, terminated, _, _ = reference.step(actions[index])
            actual = (result.final_observation if has_ended else result.observation)["part0"][index]
            assert actual == pytest.approx(expected, abs=1e-5)
            assert has_ended == (terminated or lengths[index] == 12)
            if has_ended:
                assert result.game_return[index] == result.game_length[index] == lengths[index]
                assert np.abs(result.observation["part0"][index]).max() <= 0.05
                lengths[index] = 0
    assert np.array_equal(steps[-1][0], run_steps(factory, 60, thread_count=3)[-1][0])
    assert not np.array_equal(steps[0][0], run_steps(factory, 1, seed=1)[0][0])


def test_step_cap_replaces_the_time_limit_in_evaluation():
    factory = make_factory("MountainCar-v0", {"max_episode_steps": 5}, backend="envpool").for_evaluation()
    assert [result.is_game_over[0] for *_, result in run_steps(factory, 9, step_cap=9)] == [False] * 8 + [True]


def test_run_on_an_id_that_only_envpool_has_resumes_and_evaluates(tmp_path, caplog):
    run = tiny_runs.train(tmp_path, {"env.id": "Catch-v0", "env.backend": "envpool", "train.total_steps": 80})
    tiny_runs.resume(run, {"train.total_steps": 120})
    assert "their episodes restart" in caplog.text
    assert noisyrl.evaluate(run, 9, seed=1) == noisyrl.evaluate(run, 9, seed=1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("Cartpole-v1", {}, "EnvPool has no environment 'Cartpole-v1'. Did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"kwargs": {"sutton_barto_reward": True}}, "no option 'sutton_barto_reward'"),
        ("CartPole-v1", {"kwargs": {"seed": 1}}, "no option 'seed'"),
        ("CartPole-v1", {"wrappers": [{"name": "gymnasium.wrappers:ClipAction"}]}, "ClipAction does not wrap"),
        ("CartPole-v1", {"index_kwarg": "index"}, "env.index_kwarg"),
        ("Pong-v5", {}, "set env.id=ALE/Pong-v5"),
        (ATARI_ID, {"kwargs": {"obs_type": "ram"}}, "needs a standard Atari id"),
        (ATARI_ID, {"kwargs": {"maxpool": False}}, "maxpool=true"),
        (ATARI_ID, {"backend": "serial"}, "none of the Atari preprocessing"),
        (lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), {"backend": "auto"}, "batch_size=2"),
    ],
)
def test_unsupported_setting_is_rejected_by_name(source, options, message):
    with pytest.raises(UsageError, match=message):
        make_factory(source, **{"kwargs": {}, "backend": "envpool"} | options).sample()


def test_atari_has_the_frames_and_raw_whole_game_scores_of_ale():
    kwargs = {"episodic_life": True, "repeat_action_probability": 0.0, "noop_max": 1}
    steps = run_steps(make_factory(ATARI_ID, kwargs, backend="envpool"), 700, size=1)
    results = [result for *_, result in steps]
    length = 1 + next(time for time, result in enumerate(results) if result.is_game_over[0])
    assert results[length - 1].game_length[0] == length
    assert results[length - 1].game_return[0] >= 5 * sum(result.reward[0] for result in results[:length]) > 0
    assert sum(result.terminated[0] for result in results[:length]) == 3
    ale_frame = run_steps(make_factory(ATARI_ID, kwargs), 11, size=1)[10][0]
    assert np.abs(steps[10][0].astype(int) - ale_frame).mean() < 1


def get_atari_frames(backend, thread_count=1, **kwargs):
    return run_steps(make_factory(ATARI_ID, kwargs, backend=backend), 50, 0, thread_count, 2)[-1][0]


@pytest.mark.parametrize("backend", ["native", pytest.param("envpool", marks=pytest.mark.slow)])
def test_atari_has_the_same_results_for_any_thread_count(backend):
    assert np.array_equal(get_atari_frames(backend), get_atari_frames(backend, 2))


@pytest.mark.slow
def test_atari_has_sticky_actions():
    assert not np.array_equal(get_atari_frames("envpool"), get_atari_frames("envpool", repeat_action_probability=0.0))


@pytest.mark.parametrize(("workers", "expected"), [(0, 8), (3, 2), (16, 1)])
def test_threads_are_the_cores_of_the_run_divided_among_its_workers(workers, expected, monkeypatch):
    monkeypatch.setattr(blueprint, "count_run_cores", lambda: 8)
    _, factory = toys.build_blueprint("dqn", "CartPole-v1", env__backend="envpool", runtime__workers=workers)
    assert factory.thread_count == expected
