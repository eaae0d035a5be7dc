import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensor_toys import Counter, make_factory

from noisyrl import UsageError
from noisyrl.envs.composite_actions import make_action_codec
from noisyrl.envs.info import InfoKey
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.tensor.codec import make_action_decoder

CPU = torch.device("cpu")


def make_stepper(source, size, keys=(), device=CPU, **kwargs):
    factory = make_factory(source, **kwargs)
    stepper = factory.make_stepper(Spaces.from_sample(factory.sample()), size, device)
    stepper.track_info(keys)
    stepper.reset()
    return stepper


def run_actions(stepper, *actions):
    return [stepper.step(torch.tensor(action)) for action in actions]


def test_episodes_end_by_termination_and_by_the_time_limit():
    stepper = make_stepper(Counter, 2)
    addresses = [tensor.data_ptr() for tensor in stepper.tensors.values()]
    assert stepper.is_first.all()
    results = run_actions(stepper, [1, 0], [1, 1], [1, 0], [1, 0])
    assert [result.reward.tolist() for result in results] == [[1, 0], [2, 1], [3, 1], [1, 1]]
    third, fourth = results[2:]
    assert (third.terminated.tolist(), third.truncated.tolist()) == ([True, False], [False, False])
    assert third.final_observation["part0"].tolist() == [[3], [1]]
    assert third.observation["part0"].tolist() == [[0], [1]]
    assert (third.game_return[0], third.game_length[0]) == (6, 3)
    assert (fourth.terminated.tolist(), fourth.truncated.tolist()) == ([False, False], [False, True])
    assert (fourth.game_return[1], fourth.game_length[1]) == (3, 4)
    assert fourth.game_return.dtype == torch.float64
    assert stepper.observation["part0"].tolist() == [[1], [0]]
    assert stepper.is_first.tolist() == fourth.is_game_over.tolist() == [False, True]
    assert addresses == [tensor.data_ptr() for tensor in stepper.tensors.values()]


def test_results_that_alias_the_input_state_survive_the_autoreset():
    class Swap(Counter):
        def reset(self, env_count):
            return {"count": torch.zeros(env_count), "spare": torch.full((env_count,), 7.0)}

        def step(self, state, action):
            return {"count": state["spare"], "spare": state["count"]}, state["spare"], action == 1

    first, second, third = run_actions(make_stepper(Swap, 1), [0], [0], [1])
    assert [result.reward.item() for result in (first, second, third)] == [7, 0, 7]
    assert (third.final_observation["part0"].item(), third.observation["part0"].item()) == (7, 0)


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("last", [1, 0]), ("sum", [2, 5]), ("mean", [2 / 3, 5 / 4]), ("max", [1, 2]), ("min", [0, 0])],
)
def test_info_is_reduced_over_each_episode(reduce, expected):
    stepper = make_stepper(Counter, 1, [InfoKey("distance", reduce)])
    results = run_actions(stepper, [1], [1], [1], [0], [0], [1], [1])  # distances 1 0 1, then 2 2 1 0
    assert [result.game_info["distance"].item() for result in results if result.is_game_over] == expected


def test_infinite_info_is_missing():
    class Infinite(Counter):
        def get_info(self, state):
            return {"ratio": 1 / state["count"]}

    (result,) = run_actions(make_stepper(Infinite, 2, [InfoKey("ratio")]), [0, 1])
    assert math.isnan(result.game_info["ratio"][0])
    assert result.game_info["ratio"][1] == 1


def test_an_unreported_info_key_needs_a_default():
    with pytest.raises(UsageError, match=r"get_info\(\) returns no 'speed'. .* numbers: distance.* add it to the"):
        make_stepper(Counter, 1, [InfoKey("speed")])
    (result,) = run_actions(make_stepper(Counter, 1, [InfoKey("speed", default=5)]), [0])
    assert result.game_info["speed"].item() == 5


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 0]]),
        spaces.MultiBinary(3),
        spaces.Box(np.float32([-2, 0, -np.inf]), np.float32([2, np.inf, np.inf])),
        spaces.Box(1, 4, (2, 2), np.float64),
        spaces.Box(0, 9, (2,), np.int64),
    ],
    ids=str,
)
def test_actions_decode_as_for_other_environments(space):
    codec, rng = make_action_codec(space), np.random.default_rng(0)
    actions = np.arange(codec.count) if codec.kind == "discrete" else rng.normal(size=(50, codec.count)).astype("f")
    decoded = make_action_decoder(codec, CPU)(torch.tensor(actions)).numpy()
    assert decoded.dtype == space.dtype
    np.testing.assert_allclose(decoded, list(map(codec.decode, actions)), atol=1e-6)


def test_constants_and_new_tensors_follow_the_device():
    class Table(Counter):
        increments = torch.tensor([0.0, 1.0])

        def __init__(self):
            self.goals, self.model = {"low": [torch.tensor([3.0])]}, torch.nn.Linear(1, 1)

        def step(self, state, action):
            count = state["count"] + self.increments[action] + torch.rand(len(action))
            return {"count": count}, self.model(count[:, None])[:, 0], count >= self.goals["low"][0]

    device = torch.device("meta")  # it rejects CPU operands, as a GPU does
    stepper = make_stepper(Table, 2, device=device)
    result = stepper.step(torch.zeros(2, dtype=torch.int64, device=device))
    assert {tensor.device for tensor in (*stepper.tensors.values(), result.reward, result.terminated)} == {device}
    assert not result.reward.requires_grad
    assert Table.increments.is_cpu
