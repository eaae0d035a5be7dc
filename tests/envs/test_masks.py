"""Masks from `info`, from `action_masks()` and from the observation."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces

import noisyrl
from noisyrl.envs.composite_actions import make_action_codec
from noisyrl.envs.factory import make_factory
from noisyrl.envs.masks import convert_mask
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.runs.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("no_curves")


class MethodMaskEnv(toys.Masked):
    def get_info(self):
        return {}

    def action_masks(self):
        assert self.time < self.length, "a terminal state has no mask"
        return np.arange(3) != self.time % 3


class ObservationMaskEnv(toys.Masked):
    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), state=toys.Counter.observation_space)

    def get_info(self):
        return {}

    def get_observation(self):
        return {"state": super().get_observation(), **super().get_info()}


class PropertyMaskEnv(MethodMaskEnv):
    action_masks = property(MethodMaskEnv.action_masks)


class AllSourcesMaskEnv(ObservationMaskEnv):
    get_info = toys.Masked.get_info

    def action_masks(self):
        return self.get_info()["action_mask"].tolist()


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
@pytest.mark.parametrize("env", [MethodMaskEnv, PropertyMaskEnv, ObservationMaskEnv, AllSourcesMaskEnv])
def test_masked_actions_are_never_taken_in_training_or_evaluation(env, algorithm, tmp_path):
    run = toys.train(tmp_path, algorithm, env, train__engine="eager")  # `step` asserts that the mask allows the action
    assert run.summary["best_return"] == 15


def test_wrapper_that_removes_the_only_mask_is_rejected():
    with pytest.raises(noisyrl.UsageError, match=r"FlattenObservation hides observation\['action_mask'\]"):
        toys.build_blueprint("dqn", lambda: gym.wrappers.FlattenObservation(ObservationMaskEnv()))
    assert toys.build_blueprint("dqn", lambda: gym.wrappers.FlattenObservation(AllSourcesMaskEnv()))[
        0
    ].spaces.to_json()["masked"]


def test_loaded_agent_reads_the_observation_mask(tmp_path):
    agent, env = (
        noisyrl.load(toys.train(tmp_path, "dqn", ObservationMaskEnv, train__engine="eager")),
        ObservationMaskEnv(),
    )
    observation, _ = env.reset(seed=0)
    masks = np.eye(3, dtype=np.int8)
    assert [agent.act(observation | {"action_mask": mask}) for mask in masks] == [0, 1, 2]


def test_agent_trained_with_masks_requires_a_mask_or_true(tmp_path):
    agent, observation = noisyrl.load(toys.train(tmp_path, "dqn", MethodMaskEnv, train__engine="eager")), np.zeros(2)
    for call in (agent.act, agent.q_values, agent.predict, lambda observation: agent.act(observation, {})):
        with pytest.raises(noisyrl.UsageError, match="trained with action masks"):
            call(observation)
    best = agent.q_values(observation, True).argmax()
    assert agent.act(observation, True) == best == agent.predict(observation, deterministic=True, action_masks=True)[0]
    assert agent.predict(np.zeros((2, 2)), deterministic=True, action_masks=True)[0].tolist() == [best] * 2
    copied = pickle.loads(pickle.dumps(agent))
    np.testing.assert_array_equal(copied.q_values(observation, [1, 0, 1]), agent.q_values(observation, [1, 0, 1]))


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), [0, 1, 2], "not indices"),
        (spaces.Discrete(3), np.array([0, -np.inf, 0]), "logits"),
        (spaces.Discrete(3), np.array([0.5, 0, 0.5]), "probabilities"),
        (spaces.Discrete(3), {0: True}, "expected flags"),
        (spaces.MultiDiscrete([2, 2]), [1, 0, 1, 1], "for each combination of the entries or for each value"),
        (spaces.MultiBinary(3), np.array([True, False, True]), "2 leaves it free"),
    ],
)
def test_ambiguous_mask_is_rejected(space, mask, message):
    with pytest.raises(noisyrl.UsageError, match=message):
        convert_mask(make_action_codec(space), mask, "mask")


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"action_mask": [1, 1, 1]}, r"info\['action_mask'\] allows the actions \[0, 1, 2\], but action_masks\(\)"),
        ({}, r"action_masks\(\) is .*expected it to allow at least one action"),
    ],
)
def test_conflicting_or_empty_mid_episode_masks_are_rejected(info, message):
    class InconsistentMaskEnv(MethodMaskEnv):
        def get_info(self):
            return info if self.time == 2 else {}

        def action_masks(self):
            return super().action_masks() * (self.time != 2 or bool(info))

    with pytest.raises(noisyrl.RunError, match=f"{message}.*step 2 of its episode"):
        toys.build_components("dqn", InconsistentMaskEnv).collector.collect(4, 0, 0)


@pytest.mark.parametrize("env", [MethodMaskEnv, ObservationMaskEnv])
def test_interface_version_1_reads_masks_only_from_info(env):
    versioned_spaces = [
        Spaces.from_sample(make_factory(env, {}, interface_version=version).sample()) for version in (1, 2)
    ]
    assert [env_spaces.to_json()["masked"] for env_spaces in versioned_spaces] == [False, True]


def test_version_1_run_ignores_the_mask_method(tmp_path):
    class UnenforcedMaskEnv(toys.Counter):
        def action_masks(self):
            return [1, 1, 0]

    run = toys.train(tmp_path, "dqn", toys.Counter, train__engine="eager")
    checkpoints = Checkpoints(run.path)
    parts = {part: checkpoints.load("last", part) for part in ("weights", "training", "replay")}
    del parts["weights"]["spaces"]["interface_version"]
    checkpoints.save("last", parts["weights"]["step"], parts)
    assert noisyrl.evaluate(run, 1, checkpoint="last", env=UnenforcedMaskEnv).returns == [15]
    assert (
        noisyrl.resume(run, {"train.total_steps": 240}, env=UnenforcedMaskEnv, progress=False).summary["steps"] == 240
    )
