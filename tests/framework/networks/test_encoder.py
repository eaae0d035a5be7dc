"""Any observation space works through the codec, the encoder and a network."""

import json

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from noisyrl.algos.dqn import DQNSettings, QNetwork
from noisyrl.envs.spaces import ResetSample, Spaces
from noisyrl.framework.components.normaliser import Normaliser
from noisyrl.framework.data import Fragment
from noisyrl.framework.networks.encoder import Encoder

SMALL_SHAPES = st.lists(st.integers(1, 4), max_size=5).map(tuple)
IMAGE_SHAPES = st.sampled_from([(36, 40), (3, 37, 36), (36, 37, 1), (7, 7, 3), (5, 5, 5), (2, 6, 9, 3), (2, 3, 8, 8)])
DTYPES = ["bool", "uint8", "int8", "uint16", "int32", "int64", "float16", "float32", "float64"]


@st.composite
def boxes(draw, shapes):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    bounds = {"b": [(0, 1)], "u": [(0, 1), (0, 255)], "i": [(-100, 100)], "f": [(0, 1), (-np.inf, np.inf)]}
    return spaces.Box(*draw(st.sampled_from(bounds[dtype.kind])), draw(shapes), dtype)


@st.composite
def multi_discretes(draw):
    shape, rng = draw(st.sampled_from([(1,), (3,), (2, 2)])), np.random.default_rng(draw(st.integers(0, 9)))
    return spaces.MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-3, 3, shape))


def nested_spaces(shapes):
    leaves = (
        boxes(shapes)
        | st.builds(spaces.Discrete, st.integers(1, 6), start=st.integers(-5, 300))
        | multi_discretes()
        | st.sampled_from([1, 4, (2, 3)]).map(spaces.MultiBinary)
    )
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from(["a", "b.c", "d/e", ""]), inner, min_size=1).map(spaces.Dict)
        ),
        max_leaves=4,
    )


def make_spaces(space, frame_count=1):
    space.seed(0)
    return Spaces.from_sample(ResetSample(space, spaces.Discrete(3), space.sample(), {}, None), frame_count)


def encode_observations(codec, observations):
    arrays = codec.allocate(len(observations))
    for row, observation in enumerate(observations):
        codec.write(arrays, row, observation, {})
    return arrays


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(nested_spaces(SMALL_SHAPES))
def test_features_equal_gymnasium_flatten(space):
    codec = make_spaces(space).observations
    observations = [space.sample() for _ in range(3)]
    features = Encoder(codec, normalise=False)(toys.to_tensors(encode_observations(codec, observations)))
    expected = np.array([spaces.flatten(space, observation) for observation in observations], np.float32)
    assert_close(features, torch.tensor(expected))


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
def repeat_frames(codec, arrays):
    return arrays | {name: arrays[name][:, None].repeat(codec.frame_stack, 1) for name in codec.stacked_parts}


@settings(derandomize=True, deadline=None, database=None)
@given(nested_spaces(SMALL_SHAPES | IMAGE_SHAPES), st.sampled_from([1, 3]), st.booleans())
def test_network_output_is_finite_and_independent_per_row(space, frame_count, normalise):
    env_spaces = Spaces.from_json(json.loads(json.dumps(make_spaces(space, frame_count).to_json())))
    codec, options = env_spaces.observations, DQNSettings(hidden=[8], normalise_observations=normalise, reward_scale=1)
    network = QNetwork(options, env_spaces)
    rows = encode_observations(codec, [space.sample() for _ in range(4)])
    time_major, zeros = {name: array[:, None] for name, array in rows.items()}, np.zeros((3, 1))
    Normaliser(network, options).update_statistics(Fragment(time_major, zeros, zeros, zeros, zeros, {}, (0,)))
    observed = toys.to_tensors(repeat_frames(codec, rows))
    q = network(observed)
    assert q.shape == (4, 3)
    assert q.isfinite().all()
    sequence_q = network({name: tensor.unflatten(0, (2, 2)) for name, tensor in observed.items()})
    assert_close(sequence_q.flatten(0, 1), q, atol=1e-3, rtol=1e-3)
    assert_close(network({name: tensor[2] for name, tensor in observed.items()}), q[2], atol=1e-3, rtol=1e-3)


def test_empty_box_adds_no_features():
    space = spaces.Tuple([spaces.Box(0, 1, (0,)), spaces.Discrete(2)])
    codec = make_spaces(space).observations
    assert Encoder(codec, normalise=True)(toys.to_tensors(encode_observations(codec, [(np.zeros(0), 1)]))).tolist() == [
        [0, 1]
    ]


def capture_convolution_input(shape, image, frame_count=1):
    codec = make_spaces(spaces.Box(0, 255, shape, np.uint8), frame_count).observations
    encoder, observed = Encoder(codec, normalise=True), []
    first_convolution = next(module for module in encoder.modules() if isinstance(module, nn.Conv2d))
    first_convolution.register_forward_pre_hook(lambda _, inputs: observed.append(inputs[0]))
    arrays = encode_observations(codec, [image])
    assert arrays["part0"].dtype == np.uint8
    encoder(toys.to_tensors(repeat_frames(codec, arrays)))
    return observed[0][0]


@pytest.mark.parametrize("frame_count", [1, 2])
@pytest.mark.parametrize("image_size", [(40, 40), (36, 50), (50, 36)])
def test_convolution_input_is_scaled_and_channels_first(image_size, frame_count):
    image = np.random.default_rng(0).integers(256, size=(3, *image_size), dtype=np.uint8)
    expected = (torch.tensor(image) / 255).repeat(frame_count, 1, 1)
    assert_close(capture_convolution_input((3, *image_size), image, frame_count), expected)
    assert_close(capture_convolution_input((*image_size, 3), np.moveaxis(image, 0, -1), frame_count), expected)


def test_atari_stack_yields_the_nature_dqn_feature_size():
    assert Encoder(make_spaces(spaces.Box(0, 255, (84, 84), np.uint8), 4).observations, True).size == 3136


def test_convolutions_are_configurable():
    # The height and width go from 10 to 4 to 3.
    network = toys.build_components("dqn", "MinAtar/Breakout-v1", convolutions=[[8, 4, 2], [5, 2, 1]]).network
    assert network.encoder({"part0": torch.zeros(2, 10, 10, 4)}).shape == (2, 5 * 3 * 3)
