import copy
from dataclasses import asdict

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensor_toys import Counter, Grid, make_batch

from noisyrl.envs.info import InfoAccumulator, InfoKey
from noisyrl.envs.validation import InvalidEnvOutput


def select_valid_fields(result):
    fields = asdict(result)
    del fields["may_have_flags"]
    for name in ("final_observation", "game_return", "game_length", "game_info"):
        parts = fields[name] if isinstance(fields[name], dict) else {name: fields[name]}
        fields[name] = {key: array[result.is_first] for key, array in parts.items()}
    return fields


class MaskedCounter(Counter):
    observation_space = spaces.Dict(count=spaces.Discrete(4), action_mask=spaces.MultiBinary(2))

    def get_observation(self, state):
        count = state["count"]
        return {"count": count.long(), "action_mask": torch.stack([count < 2, count < 3], 1)}


@pytest.mark.parametrize(
    ("source", "key", "kwargs"),
    [
        (Counter, InfoKey("distance", "mean"), {"max_episode_steps": 6}),
        (Counter, InfoKey("distance", "min"), {"max_episode_steps": -1}),
        (Counter, InfoKey("distance", "max"), {"step_cap": 5, "goal": 4}),
        (MaskedCounter, InfoKey("distance", "sum"), {}),
        ("noisyrl/DeepSea-v0", InfoKey("treasure"), {"size": 2}),
    ],
)
def test_a_deterministic_task_matches_its_serial_adapter(source, key, kwargs, caplog):
    batches = [make_batch(source, 3, backend=backend, **kwargs) for backend in ("auto", "serial")]
    for batch in batches:
        batch.track_info(InfoAccumulator([key], 3))
        batch.reset(np.random.SeedSequence(0))
    episode_count = 0
    for actions in np.random.default_rng(0).integers(2, size=(30, 3)):
        actual, expected = (select_valid_fields(batch.step(actions)) for batch in batches)
        np.testing.assert_equal(actual, expected)
        episode_count += expected["is_game_over"].sum()
    assert episode_count > 8
    assert not caplog.records  # it did not fall back to the eager engine


def test_masks_of_entries_combine_with_the_last_entry_varying_fastest():
    observation = make_batch(Grid, 40).result.observation
    moves = np.array([(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1)])
    np.testing.assert_array_equal(observation["action_mask"], (observation["part0"][:, None] + moves >= 0).all(2))


def test_an_inactive_environment_sets_no_flag():
    result = make_batch(Counter, 2, goal=1).step(np.array([1, 1]), np.array([False, True]))
    assert result.terminated.tolist() == result.is_first.tolist() == result.is_game_over.tolist() == [False, True]


def run_steps(batch):
    return [select_valid_fields(batch.step(np.array([4, 4]))) for _ in range(12)]


def test_a_restored_batch_continues_exactly():
    batch, restored = make_batch(Grid, 2), make_batch(Grid, 2, seed=1)
    run_steps(batch)
    state = copy.deepcopy(batch.state_dict())
    assert not restored.restore(state).any()
    np.testing.assert_equal(run_steps(restored), run_steps(batch))
    assert not restored.restore({"tensors": state["tensors"]}).any()
    assert restored.result.observation["part1"].tolist() == state["tensors"]["observation.part1"].tolist()


def test_the_state_of_another_kind_of_batch_restarts_the_episodes():
    tensor_batch, serial_batch = (make_batch(Counter, 2, backend=backend) for backend in ("auto", "serial"))
    assert tensor_batch.restore(serial_batch.state_dict()).all()
    assert serial_batch.restore(tensor_batch.state_dict()).all()
    assert tensor_batch.restore(make_batch(Grid, 2).state_dict()).all()


class InfiniteReward(Counter):
    def step(self, state, action):
        state, reward, terminated = super().step(state, action)
        return state, 1 / (2 - reward), terminated


class NanObservation(Counter):
    def get_observation(self, state):
        return (1.5 - state["count"][:, None]).sqrt()


class NarrowSpace(Counter):
    observation_space = spaces.Discrete(2)

    def get_observation(self, state):
        return state["count"].long()


class EmptyMask(Counter):
    def get_action_mask(self, state):
        return (state["count"][:, None] < 2).expand(-1, 2)


@pytest.mark.parametrize(
    ("env", "goal", "message"),
    [
        (InfiniteReward, 3, "reward is inf"),
        (NanObservation, 3, r"observation\[0\] is nan"),
        (NanObservation, 2, r"observation\[0\] is nan"),  # a final observation
        (NarrowSpace, 3, "observation is 2, which is outside the observation space, 0 to 1"),
        (EmptyMask, 3, "The action mask is all false"),
    ],
)
def test_an_invalid_value_names_its_environment_and_step(env, goal, message):
    batch = make_batch(env, 3, goal=goal)
    batch.step(np.array([0, 1, 0]))
    with pytest.raises(InvalidEnvOutput, match=f"{message}.* That was environment 1, at step 2 of its episode"):
        batch.step(np.array([0, 1, 1]))
