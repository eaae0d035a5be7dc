"""An environment and its wrappers behave as they do in plain Gymnasium."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import wrappers

import noisyrl
from noisyrl.envs.factory import make_factory
from noisyrl.envs.wrappers import list_layers

pytestmark = pytest.mark.usefixtures("no_curves")
CLIP = {"name": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 1.0}}


def collect_episodes(env, **overrides):
    fragment = toys.build_components("dqn", env, train__engine="eager", **overrides).collector.collect(10, 0, 0)
    return {(episode.score, episode.length) for episode in fragment.episodes}


def test_each_instance_gets_a_copy_of_the_kwargs():
    kwargs = {"options": {"length": 2}, "rewards": np.array([1.0, 2.0])}

    def make_env(options, rewards):
        rewards *= 10
        return toys.Counter(options.pop("length"), rewards=list(rewards))

    factory = make_factory(make_env, kwargs)
    assert [(env.length, env.rewards) for env in (factory.make(), factory.make())] == [(2, [10, 20])] * 2
    assert (kwargs["options"], kwargs["rewards"].tolist()) == ({"length": 2}, [1, 2])


def test_no_framework_wrapper_is_inside_a_user_wrapper():
    factory = make_factory(lambda: wrappers.NormalizeReward(toys.Counter()), {}, [CLIP]).for_evaluation()
    layer_types = [type(layer) for layer in list_layers(factory.make(step_cap=3))]
    assert layer_types == [wrappers.ClipReward, wrappers.NormalizeReward, toys.Counter]


def test_stepping_a_deep_copy_does_not_affect_the_original():
    class Lookahead(gym.Wrapper):
        def step(self, action):
            copy.deepcopy(self.env).step(action)
            return self.env.step(action)

    assert collect_episodes(lambda: Lookahead(wrappers.ClipReward(toys.Counter(), max_reward=1.0))) == {(15, 5)}


def test_step_inside_reset_is_excluded_from_the_episode():
    class StepInResetEnv(toys.Counter):
        def reset(self, **options):
            super().reset(**options)
            return self.step(0)[0], {}

    assert collect_episodes(StepInResetEnv) == {(14, 4)}


def test_vector_reward_return_comes_from_the_scalarising_wrapper():
    def make_env():
        return wrappers.TransformReward(toys.Counter(2, rewards=[np.array([1.0, 2.0])] * 2), np.sum)

    assert collect_episodes(make_env, env__wrappers=[CLIP]) == {(6, 2)}


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_shared_instance_is_rejected(wrap):
    instance = toys.Counter()
    with pytest.raises(noisyrl.UsageError, match="instance of Counter that it had given before"):
        toys.build_components("dqn", lambda: wrap(instance))


@pytest.mark.parametrize(("max_episode_steps", "length"), [(None, 200), (150, 150), (300, 300)])
def test_evaluation_step_limit_overrides_the_registered_time_limit(max_episode_steps, length):
    run = toys.build_components("dqn", "MountainCar-v0", eval__max_episode_steps=max_episode_steps)
    toys.set_output(run.network.head, [0.0, 1.0, 0.0])
    tester = run.blueprint.build("tester", run.factory, run.network, 1)
    assert tester.evaluate(run.blueprint.seed("test")).lengths == [length]


def make_normalised_env():
    env = wrappers.NormalizeObservation(toys.Counter())
    return wrappers.TransformObservation(env, lambda observation: np.clip(observation, -10, 10), env.observation_space)


def test_agent_normaliser_replaces_the_wrapper_and_takes_raw_observations(tmp_path):
    overrides = {"normalise_observations": True, "train__engine": "eager"}
    wrapped = toys.assert_resumes_exactly(tmp_path, "dqn", make_normalised_env, **overrides)
    plain = toys.train(tmp_path / "plain", "dqn", train__schedule_steps=192, train__log_every_steps=16, **overrides)
    agents = [noisyrl.load(run, "last") for run in (wrapped, plain)]
    assert agents[0].network.encoder.parts["part0"].standardise.mean[0] > 10**5
    np.testing.assert_array_equal(*(agent.q_values([500_000, 2]) for agent in agents))


@pytest.mark.parametrize(
    ("env", "is_normalising", "message"),
    [
        (make_normalised_env, False, "Set algo.normalise_observations=true"),
        (
            lambda: wrappers.TransformObservation(make_normalised_env(), np.square, None),
            True,
            "NormalizeObservation last",
        ),
    ],
)
def test_irreplaceable_normalising_wrapper_is_rejected(env, is_normalising, message):
    with pytest.raises(noisyrl.UsageError, match=message):
        toys.build_blueprint("dqn", env, normalise_observations=is_normalising)
