"""Resolving environment ids and creating environments."""

import fractions
import importlib.metadata
import math
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys

from noisyrl import UsageError
from noisyrl.envs.factory import make_factory


def test_unversioned_id_resolves_to_the_latest_version():
    assert make_factory("CartPole", {}).sample().time_limit == 500


def test_module_prefix_imports_and_registers_the_id(tmp_path, monkeypatch):
    (tmp_path / "registering.py").write_text("import gymnasium\ngymnasium.register('Custom-v0', 'toys:Counter')")
    monkeypatch.syspath_prepend(tmp_path)
    assert make_factory("registering:Custom-v0", {"length": 7}).make().unwrapped.length == 7
    del gym.registry["Custom-v0"], sys.modules["registering"]


@pytest.mark.parametrize("source", ["CartPole-v1", "toys:Counter", toys.Counter])
@pytest.mark.parametrize(("max_episode_steps", "expected_limit"), [(3, 3), (-1, None)])
def test_max_episode_steps_matches_gymnasium_make(source, max_episode_steps, expected_limit):
    assert make_factory(source, {"max_episode_steps": max_episode_steps}).sample().time_limit == expected_limit


def test_wrappers_apply_innermost_first():
    shift = {"name": "gymnasium.wrappers:TransformReward", "kwargs": {"func": lambda reward: reward + 10}}
    clip = {"name": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 2.0}}
    for wrappers, reward in [([shift, clip], 2), ([clip, shift], 11)]:
        env = make_factory(toys.Counter, {}, wrappers).make()
        env.reset(seed=0)
        assert env.step(0)[1] == reward


class NoSeedParameterEnv(toys.Counter):
    def reset(self):
        return super().reset()[0]


class LegacyResetEnv(toys.Counter):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


@pytest.mark.parametrize(
    ("source", "kwargs", "wrapper", "message"),
    [
        ("Cartpole-v1", {}, None, "Did you mean 'CartPole-v1'"),
        ("absent_module:Env", {}, None, "cannot import 'absent_module'"),
        ("toys:Absent", {}, None, "Unknown environment 'toys:Absent'"),
        ("CartPole-v1", {"colour": 1}, None, "rejected env.kwargs.*colour"),
        ("noisyrl/DeepSea-v0", {"size": 0}, None, "size must be at least 1"),
        (NoSeedParameterEnv, {}, None, "must take the keywords seed and options"),
        (lambda size: toys.Counter(size), {}, None, "needs more env.kwargs.*'size'"),
        (LegacyResetEnv, {}, None, r"must return \(observation, info\)"),
        (toys.Counter, {}, {"name": "ClipReward"}, "module:Class"),
        (toys.Counter, {}, {"name": "toys:Absent"}, "no wrapper 'Absent'"),
        (toys.Counter, {}, {"name": "toys:EpisodicLife", "kwargs": {"lives": 3}}, "EpisodicLife rejected its kwargs"),
    ],
)
def test_invalid_env_config_is_rejected_with_its_cause(source, kwargs, wrapper, message):
    with pytest.raises(UsageError, match=message):
        make_factory(source, kwargs, [wrapper] if wrapper else []).sample()


def test_continuous_action_error_suggests_a_wrapper():
    with pytest.raises(UsageError, match=r"dqn cannot handle .*Pendulum-v1.*DiscretizeAction"):
        toys.build_blueprint("dqn", "Pendulum-v1")
    bins = {"name": "gymnasium.wrappers:DiscretizeAction", "kwargs": {"bins": 5}}
    fragment = toys.build_components("dqn", "Pendulum-v1", env__wrappers=[bins], epsilon_start=1).collector.collect(
        20, 0, 0
    )
    assert set(fragment.actions.ravel()) == set(range(5))


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("PongNoFrameskip-v4", "ale_py", "atari"),
        ("MinAtar/Breakout-v1", "minatar.gym", "minatar"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("MiniGrid-DoorKey-5x5-v0", "minigrid", "minigrid"),
    ],
)
def test_missing_extra_error_names_the_install_command(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install '.*\[{extra}\]'"):
        make_factory(env_id, {})
    assert extra in importlib.metadata.metadata("noisyrl").get_all("Provides-Extra")


@pytest.mark.parametrize("reward_type", [int, np.float16, np.array, torch.tensor, fractions.Fraction])
def test_reward_accepts_any_type_convertible_to_float(reward_type):
    env = partial(toys.Counter, 2, np.True_, 0, rewards=[reward_type(2), reward_type(3)])
    fragment = toys.build_components("dqn", env, train__engine="eager").collector.collect(2, 0, 0)
    assert (fragment.rewards[:, 0].tolist(), fragment.episodes[0].score) == ([2, 3], 5)


def test_created_envs_are_closed_if_a_later_constructor_fails():
    created, closed = [], []

    class LimitedLicenceEnv(toys.Counter):
        def __init__(self):
            super().__init__(math.inf)
            if len(created) == 3:
                raise OSError("no licence left")
            created.append(self)

        def close(self):
            closed.append(self)

    with pytest.raises(OSError, match="no licence left"):
        toys.build_components("dqn", LimitedLicenceEnv)
    assert len(closed) == 3
