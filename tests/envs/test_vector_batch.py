"""Gymnasium vector environments, in each autoreset mode."""

from contextlib import closing
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector
from vector_toys import MODES, Clock, Clocks, compute_length, make_async, make_sync, make_wrapped

from noisyrl import UsageError
from noisyrl.envs.factory import make_factory
from noisyrl.envs.info import InfoAccumulator, InfoKey
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.validation import InvalidEnvOutput

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

ENV_COUNT = 3
INFO_KEYS = [InfoKey("time", "sum"), InfoKey("goal.is_reached", "last", 0)]
make_unshared = partial(make_async, shared_memory=False)


def open_batch(creator, kwargs=None, wrappers=(), step_cap=None, seed=0, info_keys=()):
    factory = make_factory(creator, kwargs or {}, wrappers)
    factory = factory.for_evaluation() if step_cap else factory
    batch = factory.batch(Spaces.from_sample(factory.sample()), ENV_COUNT, step_cap)
    if info_keys:
        batch.track_info(InfoAccumulator(info_keys, ENV_COUNT, validates_keys=True))
    batch.reset(np.random.SeedSequence(seed))
    return closing(batch)


def run_steps(batch, step_count):
    """Returns (observation before, result) for each step. It takes the first valid action."""
    steps = []
    for _ in range(step_count):
        before = deepcopy(batch.result.observation)
        actions = before["action_mask"].argmax(1) if "action_mask" in before else np.zeros(ENV_COUNT, int)
        steps.append((before, deepcopy(batch.step(actions))))
    return steps


def list_games(steps):
    return [
        (result.game_return[index], result.game_length[index])
        for _, result in steps
        for index in np.flatnonzero(result.is_game_over)
    ]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("creator", [Clocks, make_sync, make_async, make_unshared, make_wrapped])
def test_transitions_stay_within_episodes_and_statistics_are_exact(creator, mode):
    has_reset_steps = mode == "NextStep" and creator not in (make_sync, make_async)
    with open_batch(creator, {"mode": mode}, info_keys=INFO_KEYS) as batch:
        steps = run_steps(batch, 30)
        while not steps[-1][1].is_game_over.any():
            steps += run_steps(batch, 1)
        batch.reset(np.random.SeedSequence(1))  # while an autoreset is pending
        steps += run_steps(batch, 30)
    reset_step_count = 0
    for before, result in steps:
        assert (result.is_valid is not None) == has_reset_steps
        for index, (episode_id, time) in enumerate(before["part0"].tolist()):
            if has_reset_steps and not result.is_valid[index]:
                reset_step_count += 1
                assert (result.reward[index], result.observation["part0"][index, 1]) == (0, 0)
                assert (result.truncated[index], result.is_first[index], result.is_game_over[index]) == (1, 1, 0)
                continue
            length = compute_length(episode_id)
            is_last = time + 1 == length
            after = result.final_observation if is_last else result.observation
            assert time < length
            assert after["part0"][index].tolist() == [episode_id, time + 1]
            assert after["action_mask"][index].tolist() == [action != (time + 1) % 3 for action in range(3)]
            assert result.reward[index] == time + 1
            assert result.terminated[index] == (is_last and episode_id % 2 == 0)
            assert result.truncated[index] == (is_last and episode_id % 2 == 1)
            assert result.is_first[index] == result.is_game_over[index] == is_last
            if is_last:
                assert result.may_have_flags
                assert result.game_length[index] == length
                assert result.game_return[index] == result.game_info["time"][index] == length * (length + 1) / 2
                assert result.game_info["goal.is_reached"][index] == result.terminated[index]
    assert (reset_step_count > 20) == has_reset_steps
    assert len(list_games(steps)) > 30


@pytest.mark.parametrize("creator", [Clocks, make_sync])
def test_episodes_depend_on_the_seed(creator):
    def get_observations(seed):
        with open_batch(creator, seed=seed) as batch:
            return run_steps(batch, 20)[-1][0]["part0"][:, 0].tolist()

    assert get_observations(0) == get_observations(0) != get_observations(1)
    assert len(set(get_observations(0))) == ENV_COUNT


OBSERVATION_SPACES = [
    spaces.Discrete(4, start=2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [1, 1]]),
    spaces.Box(0, 255, (6, 6, 3), np.uint8),
    spaces.Box(-1, 1, ()),
    spaces.Dict(flags=spaces.MultiBinary(3), pair=spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (3,))])),
]
ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3], start=[5, -1]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(np.float32([[0, -3]]), np.float32([[1, 5]])),
    spaces.Box(0, 9, (2,), np.int32),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("observation_space", "action_space"), list(zip(OBSERVATION_SPACES, ACTION_SPACES, strict=True))
)
def test_every_space_is_encoded_as_for_a_single_environment(observation_space, action_space, mode):
    calls = []

    class Recorded(toys.Sampled):
        def step(self, action):
            calls.append((action, (output := super().step(action))[0]))
            return output

    def make_envs(num_envs):
        return SyncVectorEnv([lambda: Recorded(observation_space, action_space, 2)] * num_envs, autoreset_mode=mode)

    run_spaces, rng = Spaces.from_sample(make_factory(make_envs, {}).sample()), np.random.default_rng(0)
    codec, expected = run_spaces.actions, run_spaces.observations.allocate(ENV_COUNT)
    with open_batch(make_envs) as batch:
        for time in range(4):
            is_discrete = codec.kind == "discrete"
            actions = rng.integers(codec.count, size=ENV_COUNT) if is_discrete else rng.normal(size=(ENV_COUNT, 2))
            result = batch.step(actions)
            for index, (action, observation) in enumerate(calls[-ENV_COUNT:]):
                np.testing.assert_array_equal(action, codec.decode(actions[index]))
                run_spaces.observations.write(expected, index, observation, {})
            np.testing.assert_equal(result.final_observation if time % 2 else result.observation, expected)


@pytest.mark.parametrize("source", ["info", "method", "async method"])
@pytest.mark.parametrize(
    ("action_space", "mask", "expected"),
    [
        (spaces.Discrete(3), [1, 0, 1], [1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), [0, 0, 0, 1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), np.int8([0, 1, 1, 0, 1]), [0, 0, 0, 1, 0, 1]),
        (spaces.MultiBinary(2), np.int8([1, 2]), [0, 0, 1, 1]),
    ],
)
def test_each_mask_format_is_read(action_space, mask, expected, source):
    members = {"get_info": lambda _: {"action_mask": mask}} if source == "info" else {"action_masks": lambda _: mask}
    creator = partial(type("Masked", (toys.Sampled,), members), action_space=action_space, length=2)
    vector_class = partial(gym.vector.AsyncVectorEnv, context="fork") if source == "async method" else SyncVectorEnv
    with open_batch(lambda num_envs: vector_class([creator] * num_envs)) as batch:
        for before, _ in run_steps(batch, 3):
            assert before["action_mask"].tolist() == [expected] * ENV_COUNT


def test_masks_come_from_a_batched_method_or_from_the_observation():
    class MethodClocks(Clocks):
        def make_info(self):
            return {}

        def action_masks(self):
            return super().make_info()["action_mask"]

    class DictClock(Clock):
        observation_space = spaces.Dict(state=Clock.observation_space, action_mask=spaces.MultiBinary(3))

        def reset(self, **options):
            observation, info = super().reset(**options)
            return {"state": observation, "action_mask": info["action_mask"]}, {}

        def step(self, action):
            observation, *others, info = super().step(action)
            return {"state": observation, "action_mask": info["action_mask"]}, *others, {}

    for creator in (MethodClocks, lambda num_envs: SyncVectorEnv([DictClock] * num_envs, autoreset_mode="SameStep")):
        with open_batch(creator) as batch:  # the environment asserts that no masked action is taken
            assert len(list_games(run_steps(batch, 20))) > 10


def test_a_simulator_that_returns_tensors_is_given_tensors():
    class TorchClocks(Clocks):
        def reset(self, **options):
            observation, info = super().reset(**options)
            return torch.tensor(observation), info

        def step(self, actions):
            *arrays, info = super().step(actions.numpy())
            return *map(torch.tensor, arrays), info | {"action_mask": torch.tensor(info["action_mask"])}

    with open_batch(TorchClocks) as batch, open_batch(Clocks) as reference:
        assert list_games(run_steps(batch, 20)) == list_games(run_steps(reference, 20))


@pytest.mark.parametrize("is_in_function", [False, True])
def test_scores_are_raw_beneath_reward_wrappers(is_in_function):
    wrappers = [] if is_in_function else [{"name": "gymnasium.wrappers.vector:ClipReward", "kwargs": {"max_reward": 1}}]
    creator = (lambda num_envs: vector.ClipReward(make_sync(num_envs), max_reward=1)) if is_in_function else make_sync
    with open_batch(creator, wrappers=wrappers) as batch:
        steps = run_steps(batch, 20)
    assert {reward for _, result in steps for reward in result.reward} == {1}
    assert set(list_games(steps)) == {(1, 1), (3, 2), (6, 3), (10, 4), (15, 5)}
    assert batch.result.is_valid is None  # a wrapper without state allows partial resets


def test_normalisation_is_left_to_the_agent():
    def make_envs(num_envs):
        envs = vector.NormalizeObservation(make_sync(num_envs))
        return vector.TransformObservation(envs, lambda observation: np.clip(observation, -10, 10))

    assert make_factory(make_envs, {}).sample().requires_normalisation
    with open_batch(make_envs) as batch, open_batch(make_sync) as reference:
        np.testing.assert_equal(batch.result.observation, reference.result.observation)


def test_wrappers_of_single_environments_that_change_results_are_reported(caplog):
    def sample_envs(wrapper):
        make_factory(lambda num_envs: SyncVectorEnv([lambda: wrapper(Clock())] * num_envs), {}).sample()

    sample_envs(gym.wrappers.NormalizeReward)
    assert "Scores include the effect of NormalizeReward" in caplog.text
    with pytest.raises(UsageError, match="its own NormalizeObservation"):
        sample_envs(gym.wrappers.NormalizeObservation)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("creator", [Clocks, make_sync])
def test_restored_batch_continues_identically(creator, mode):
    options = {"kwargs": {"mode": mode}, "wrappers": [{"name": "gymnasium.wrappers.vector:NormalizeReward"}]}
    with (
        open_batch(creator, info_keys=INFO_KEYS, **options) as saved,
        open_batch(creator, info_keys=INFO_KEYS, **options) as restored,
    ):
        run_steps(saved, 13)
        assert not restored.restore(deepcopy(saved.state_dict())).any()
        for (before, result), (expected_before, expected) in zip(
            run_steps(restored, 9), run_steps(saved, 9), strict=True
        ):
            is_over = expected.is_game_over
            np.testing.assert_equal(
                (before, result.reward, result.is_valid), (expected_before, expected.reward, expected.is_valid)
            )
            np.testing.assert_equal(result.game_return[is_over], expected.game_return[is_over])
            np.testing.assert_equal(result.game_info["time"][is_over], expected.game_info["time"][is_over])


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_environments_from_make_vec_are_restored(mode):
    def make_envs(num_envs):
        return vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", num_envs, mode))

    with open_batch(make_envs) as saved, open_batch(make_envs) as restored:
        run_steps(saved, 25)
        assert not restored.restore(deepcopy(saved.state_dict())).any()
        np.testing.assert_equal(run_steps(restored, 25)[-1][0], run_steps(saved, 25)[-1][0])


def make_with_iterator(num_envs):
    envs = Clocks(num_envs)
    envs.source = map(int, "123")
    return envs


def make_box2d_envs(num_envs):
    pytest.importorskip("Box2D")
    return gym.make_vec("LunarLander-v3", num_envs, "sync")


def test_simulator_with_native_state_restarts():
    with open_batch(make_box2d_envs) as saved, open_batch(make_box2d_envs) as restored:
        run_steps(saved, 3)
        assert restored.restore(saved.state_dict()).all()


@pytest.mark.parametrize("creator", [make_async, make_with_iterator])
def test_state_that_cannot_be_saved_restarts_with_new_episodes(creator):
    with open_batch(creator) as saved, open_batch(creator) as restored:
        used_ids = {episode_id for before, _ in run_steps(saved, 7) for episode_id in before["part0"][:, 0]}
        assert restored.restore(saved.state_dict()).all()
        episode_ids, times = restored.result.observation["part0"].T
        assert not (times.any() or used_ids & set(episode_ids))


@pytest.mark.parametrize("step_cap", [7, 30])
@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_step_cap_replaces_the_time_limit_in_evaluation(mode, step_cap):
    def make_envs(num_envs):
        envs = gym.make_vec("CartPole-v1", num_envs, mode, max_episode_steps=10)
        for env in getattr(envs, "envs", [envs]):
            env.unwrapped.x_threshold = env.unwrapped.theta_threshold_radians = 1e6
        return envs

    assert make_factory(make_envs, {}).sample().time_limit == 10
    with open_batch(make_envs, step_cap=step_cap) as batch:
        assert list_games(run_steps(batch, 2 * step_cap + 1)) == [(step_cap, step_cap)] * 2 * ENV_COUNT


class Corrupted(VectorWrapper):
    def __init__(self, env, index, change):
        super().__init__(env)
        self.index, self.change = index, change

    def step(self, actions):
        output = list(super().step(actions))
        output[self.index] = self.change(output[self.index])
        return output


@pytest.mark.parametrize(
    ("mode", "index", "change", "message"),
    [
        (
            "NextStep",
            0,
            lambda values: values * [[1], [np.nan], [1]],
            r"observation\[0\] is nan.*environment 1, in step",
        ),
        ("NextStep", 0, np.transpose, r"shape \(2, 3\), but the observation space has shape \(3, 2\)"),
        ("NextStep", 1, lambda _: [0, 0, 1e39], "reward is 1e.39.*environment 2"),
        ("NextStep", 1, np.sum, "reward is 3.; expected one for each of the 3 environments"),
        ("NextStep", 2, lambda _: [0, 2, 0], "terminated is 2; expected True or False. That was environment 1"),
        ("NextStep", 3, lambda _: [True] * 3, "expected a reset in that step"),
        ("NextStep", 4, lambda info: [info], "expected a dict"),
        ("NextStep", 4, lambda _: {"action_mask": np.zeros((3, 3))}, "allow at least one action"),
        ("NextStep", 4, lambda _: {"action_mask": np.ones((2, 3))}, "expected masks for 3 environments"),
        ("NextStep", 4, lambda info: info | {"final_obs": 0}, "but the autoreset_mode is NEXT_STEP"),
        ("SameStep", 4, lambda info: {"action_mask": info["action_mask"]}, "info has no 'final_obs'"),
        ("SameStep", 4, lambda info: info | {"final_obs": np.full((3, 2), np.inf)}, "is inf"),
    ],
)
def test_invalid_output_is_reported_with_its_field_and_environment(mode, index, change, message):
    corrupted = open_batch(lambda num_envs: Corrupted(Clocks(num_envs, mode), index, change))
    with corrupted as batch, pytest.raises(InvalidEnvOutput, match=message):
        run_steps(batch, 10)


def test_simulator_that_ignores_the_reset_mask_is_rejected():
    class FullyReset(Clocks):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    with open_batch(FullyReset, {"mode": "Disabled"}) as batch, pytest.raises(InvalidEnvOutput, match="outside the"):
        run_steps(batch, 20)


def make_without_mode(num_envs):
    envs = Clocks(num_envs)
    envs.metadata = {}
    return envs


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (make_without_mode, {}, r"Clocks has metadata\['autoreset_mode'\]=None"),
        (lambda num_envs: Clock(), {}, "takes num_envs must return a gymnasium.vector.VectorEnv"),
        (Clocks, {"kwargs": {"colour": 1}}, "rejected env.kwargs.*colour"),
        (Clocks, {"wrappers": [{"name": "gymnasium.wrappers:ClipAction"}]}, "ClipAction does not wrap a vector"),
        (Clocks, {"backend": "serial"}, "env.backend=serial needs single environments"),
        (lambda: Clocks(2), {"backend": "serial"}, "env.backend=serial needs single environments"),
        (lambda: Clocks(2), {"kwargs": {"max_episode_steps": 3}}, "max_episode_steps cannot limit"),
        (Clock, {"backend": "native"}, "env.backend=native needs a vector environment"),
        (Clock, {"backend": "envpool"}, "one of EnvPool's ids"),
        ("Acrobot-v1", {"backend": "native"}, "Acrobot-v1 is registered with no vector_entry_point"),
        ("CartPole-v1", {"backend": "native", "kwargs": {"colour": 1}}, "rejected env.kwargs.*colour"),
    ],
)
def test_invalid_config_is_rejected_with_its_cause(source, options, message):
    with pytest.raises(UsageError, match=message):
        make_factory(source, **{"kwargs": {}} | options).sample()


@pytest.mark.parametrize(
    ("backend", "kwargs", "size", "expected"),
    [
        ("serial", {}, 16, "SerialBatch"),
        ("native", {}, 1, "CartPoleBatch"),
        ("native", {"sutton_barto_reward": True}, 2, "VectorEnvBatch"),
    ],
)
def test_backend_selects_the_batch(backend, kwargs, size, expected):
    factory = make_factory("CartPole-v1", kwargs, backend=backend)
    with closing(factory.batch(Spaces.from_sample(factory.sample()), size)) as batch:
        assert type(batch).__name__ == expected
