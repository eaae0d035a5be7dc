import numpy as np
import pytest
from gymnasium import spaces

from noisyrl import UsageError
from noisyrl.envs.observations import get_image_layout, list_leaves
from noisyrl.envs.spaces import ResetSample, Spaces


def make_codec(space, observation, info=None):
    return Spaces.from_sample(ResetSample(space, spaces.Discrete(3), observation, info or {}, None)).observations


@pytest.mark.parametrize(
    ("shape", "dtype", "stored_dtype", "layout"),
    [
        ((4,), "float64", "float32", None),
        ((128,), "uint8", "uint8", None),
        ((8, 8), "uint8", "uint8", None),
        ((64, 64), "float32", "float32", None),
        ((3, 3, 2), "int64", "float32", None),
        ((84, 84), "uint8", "uint8", (1, 84, 84)),
        ((4, 84, 84), "uint8", "uint8", (4, 84, 84)),
        ((210, 160, 3), "uint8", "uint8", (3, 210, 160)),
        ((3, 210, 160), "float64", "float32", (3, 210, 160)),
        ((10, 10, 10), "bool", "uint8", (10, 10, 10)),
        ((8, 8, 20), "bool", "uint8", (20, 8, 8)),
        ((4, 96, 96, 3), "uint8", "uint8", (12, 96, 96)),
    ],
)
def test_box_storage_dtype_and_image_layout(shape, dtype, stored_dtype, layout):
    (leaf,) = list_leaves(spaces.Box(0, 1, shape, dtype))
    assert (leaf.dtype, leaf.kind) == (stored_dtype, "image" if layout else "vector")
    assert layout is None or get_image_layout(shape) == layout


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Dict(name=spaces.Text(5)), {"name": "a"}, r"observation\['name'\] is a Text space.*env.wrappers"),
        (spaces.Sequence(spaces.Discrete(2)), (), "Sequence space"),
        (spaces.Dict(), {}, "empty"),
        (spaces.Box(0, 1, (2,)), np.array([0, np.nan]), r"observation\[1\] is nan.*first reset"),
        (spaces.Tuple([spaces.Discrete(2)]), (0, 1), "expected 1 items"),
        (spaces.Box(0, 1, (3,)), np.zeros(1), r"shape \(1,\), but the observation space has shape \(3,\)"),
        (spaces.Discrete(3), np.array([1, 1]), r"shape \(2,\), but the observation space has shape \(\)"),
        (spaces.Discrete(3, start=1), 0, "outside the observation space"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"observation\['a'\] is missing"),
    ],
)
def test_unsupported_space_or_invalid_observation_is_rejected(space, observation, message):
    with pytest.raises(UsageError, match=message):
        make_codec(space, observation)


@pytest.mark.parametrize("info", [{}, {"action_mask": None}, {"action_mask": [0, 0, 0]}])
def test_missing_mask_or_empty_final_mask_allows_all_actions(info):
    reset_info = {"action_mask": [0, 1, 0]}
    codec = make_codec(spaces.Discrete(2), 0, reset_info)
    arrays = codec.allocate(1)
    codec.write(arrays, 0, 0, reset_info)
    assert arrays["action_mask"].tolist() == [[0, 1, 0]]
    codec.write(arrays, 0, 1, info, is_final=True)
    assert arrays["action_mask"].all()


def test_mask_from_step_without_mask_from_reset_is_rejected():
    codec = make_codec(spaces.Discrete(2), 0)
    with pytest.raises(UsageError, match=r"Return it from reset\(\) too"):
        codec.write(codec.allocate(1), 0, 0, {"action_mask": [0, 1, 0]})
