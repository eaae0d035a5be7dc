import numpy as np
import pytest
from gymnasium import spaces

from noisyrl import UsageError
from noisyrl.envs.composite_actions import make_action_codec
from noisyrl.envs.masks import convert_mask


def make_int8_array(*values):
    return np.array(values, np.int8)


@pytest.mark.parametrize(
    ("space", "count"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.Discrete(3, dtype=np.uint8), 3),
        (spaces.MultiDiscrete([2, 3], start=[5, -2]), 6),
        (spaces.MultiDiscrete([[2, 1], [3, 2]], dtype=np.int32), 12),
        (spaces.MultiBinary(3), 8),
        (spaces.MultiBinary((2, 2)), 16),
    ],
)
def test_indices_map_one_to_one_to_actions(space, count):
    codec = make_action_codec(space)
    actions = [codec.decode(index) for index in range(codec.count)]
    assert all(space.contains(action) for action in actions)
    assert len({str(action) for action in actions}) == len(actions) == count


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(4, start=2), make_int8_array(0, 1, 1, 0)),
        (spaces.MultiDiscrete([3]), (make_int8_array(1, 0, 1),)),
        (spaces.MultiDiscrete([2, 3]), (make_int8_array(0, 1), make_int8_array(1, 0, 1))),
        (
            spaces.MultiDiscrete([[2, 3], [2, 2]]),
            ((make_int8_array(1, 1), make_int8_array(1, 0, 1)), (make_int8_array(0, 1), make_int8_array(1, 0))),
        ),
        (spaces.MultiBinary(3), make_int8_array(0, 2, 1)),
        (spaces.MultiBinary((2, 2)), make_int8_array([2, 2], [1, 0])),
    ],
)
def test_mask_allows_the_same_actions_as_space_sample(space, mask):
    codec = make_action_codec(space)
    space.seed(0)
    allowed = {str(codec.decode(index)) for index in np.flatnonzero(convert_mask(codec, mask, "mask")).tolist()}
    assert allowed == {str(space.sample(mask)) for _ in range(60)}


@pytest.mark.parametrize("mask", [[0, 0, 0, 1, 0, 1], (0, 0, 0, 1.0, 0, True), [[0, 1], [1, 0, 1]], [0, 1, 1, 0, 1]])
def test_mask_accepts_python_sequences(mask):
    assert convert_mask(make_action_codec(spaces.MultiDiscrete([2, 3])), mask, "mask").tolist() == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    "mask", [[1] * 4, (make_int8_array(1, 0, 1), make_int8_array(0, 1)), [[1, 1], [1]], np.ones((2, 3)), 1, []]
)
def test_mask_with_wrong_shape_is_rejected(mask):
    with pytest.raises(UsageError, match="each of the 6 actions"):
        convert_mask(make_action_codec(spaces.MultiDiscrete([2, 3])), mask, "mask")
