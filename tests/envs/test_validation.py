"""Transforming one field of a step result either has no effect or raises an error that names the field."""

import sys
from contextlib import closing
from dataclasses import asdict
from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import noisyrl
from noisyrl.envs.factory import make_factory
from noisyrl.envs.spaces import Spaces

SPACES = {
    "vector": lambda: spaces.Box(-1, 1, (3,)),
    "pixels": lambda: spaces.Box(0, 255, (5, 5, 2), np.uint8),
    "category": lambda: spaces.Discrete(4, start=2),
    "categories": lambda: spaces.MultiDiscrete([2, 5]),
    "flags": lambda: spaces.MultiBinary(3),
}
FIELDS = ("observation", "reward", "terminated", "truncated", "info")


def make_first_entry_setter(value):
    def replace_entry(array):
        array = np.array(array, type(value))
        array.flat[0] = value
        return array

    return replace_entry


# Per field: transforms that preserve the value, and transforms that make it invalid.
EQUIVALENT = {
    "observation": [
        lambda x: np.asarray(x, float),
        lambda x: np.asarray(x).tolist(),
        lambda x: np.asarray(x)[None],
        torch.tensor,
    ],
    "reward": [np.float32, Fraction, torch.tensor, lambda x: np.array([x]), lambda x: [x]],
    "terminated": [int, float, np.bool_, lambda x: np.array([x])],
    "info": [lambda x: type("Info", (dict,), {})(x)],
}
CORRUPT = {
    "observation": [
        lambda x: None,
        lambda x: "1",
        lambda x: np.stack([x, x]),
        lambda x: np.concatenate([np.ravel(x), [0]]),
        make_first_entry_setter(np.nan),
        make_first_entry_setter(np.inf),
        make_first_entry_setter(1j),
    ],
    "reward": [lambda x, bad=bad: bad for bad in (None, "1", np.nan, -np.inf, 1e39, 1j, np.ones(2), {}, np.zeros(0))],
    "terminated": [lambda x, bad=bad: bad for bad in (None, "False", 2, 0.5, np.nan, [False, False], {})],
    "info": [lambda x, bad=bad: bad for bad in (None, [], "info")],
}
for transforms in (EQUIVALENT, CORRUPT):
    transforms["truncated"] = transforms["terminated"]
OUT_OF_RANGE = {
    "vector": [1e39],
    "pixels": [256, -1, 0.5],
    "category": [1, 6, 2.5],
    "categories": [2, -1, 0.5],
    "flags": [2, -1, 0.5],
}


class CorruptingEnv(gym.Env):
    """Episodes have 3 steps. Instance `bad_index` applies `transform` to `field` at step `bad_step`."""

    action_space = spaces.Discrete(2)

    def __init__(self, kind, nesting, index, bad_index=None, bad_step=None, field=None, transform=None):
        self.leaf_space = SPACES[kind]()
        self.wrap = {"none": lambda x: x, "dict": lambda x: {"key": x}, "tuple": lambda x: (x,)}[nesting]
        nested = {
            "none": self.leaf_space,
            "dict": spaces.Dict(key=self.leaf_space),
            "tuple": spaces.Tuple([self.leaf_space]),
        }
        self.observation_space = nested[nesting]
        self.bad_step, self.field, self.transform = bad_step if index == bad_index else None, field, transform
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        self.leaf_space.seed(seed)
        return self.wrap(self.leaf_space.sample()), {}

    def step(self, action):
        self.step_count += 1
        result = [self.leaf_space.sample(), self.step_count / 2, self.step_count % 3 == 0, False, {}]
        if self.step_count == self.bad_step:
            result[FIELDS.index(self.field)] = self.transform(result[FIELDS.index(self.field)])
        return self.wrap(result[0]), *result[1:]


def generate_steps(env_count, **kwargs):
    factory = make_factory(CorruptingEnv, kwargs, index_kwarg="index")
    with closing(factory.batch(Spaces.from_sample(factory.sample()), env_count)) as envs:
        envs.reset(np.random.SeedSequence(0))
        for _ in range(6):
            yield asdict(envs.step(np.zeros(env_count, int)))


@pytest.mark.filterwarnings("ignore:overflow")
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(list(SPACES)),
    nesting=st.sampled_from(["none", "dict", "tuple"]),
    field=st.sampled_from(["observation", "observation", *FIELDS]),
    env_count=st.integers(1, 3),
    bad_step=st.integers(1, 6),
    data=st.data(),
)
def test_transformed_field_yields_the_original_result_or_an_error_naming_it(
    kind, nesting, field, env_count, bad_step, data
):
    corrupt = CORRUPT[field] + list(map(make_first_entry_setter, OUT_OF_RANGE[kind])) * (field == "observation")
    transform, bad_index = (
        data.draw(st.sampled_from(EQUIVALENT[field] + corrupt)),
        data.draw(st.integers(0, env_count - 1)),
    )
    steps = generate_steps(
        env_count, kind=kind, nesting=nesting, bad_index=bad_index, bad_step=bad_step, field=field, transform=transform
    )
    if transform in corrupt:
        location = f"environment {bad_index}, at step {(bad_step - 1) % 3 + 1} of its episode"
        with pytest.raises(noisyrl.RunError, match=rf"^{field}\S* (is|holds) .*{location}"):
            list(steps)
    else:
        np.testing.assert_equal(list(steps), list(generate_steps(env_count, kind=kind, nesting=nesting)))


def test_float_outside_box_bounds_is_accepted():
    corruption = {"bad_index": 0, "bad_step": 1, "field": "observation", "transform": make_first_entry_setter(1.25)}
    assert next(generate_steps(1, kind="vector", nesting="none", **corruption))["observation"]["part0"][0, 0] == 1.25


class FaultyEnv(toys.Counter):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def step(self, action):
        result = super().step(action)
        return self.transform(result) if self.time == 3 else result


@pytest.mark.parametrize("kwargs", [{}, {"max_episode_steps": 9}])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda result: result[:4], r"step\(\) must return \(observation, reward, terminated, truncated, info\).*4"),
        (lambda result: (*result, 0), r"step\(\) must return"),
        (lambda result: (result[0], None, *result[2:]), "reward is None"),
        (lambda result: (*result[:4], None), "info is None"),
        (lambda result: (np.zeros(3), *result[1:]), r"observation is \[0., 0., 0.\], which has shape \(3,\)"),
        (lambda result: sys.exit(0), r"called sys.exit\(0\)"),
    ],
)
def test_invalid_step_result_error_includes_the_step(transform, message, kwargs, tmp_path):
    with pytest.raises(noisyrl.RunError, match=f"{message}.*step 3 of its episode. The run had taken 8 steps"):
        toys.train(tmp_path, "dqn", lambda: FaultyEnv(transform), env__kwargs=kwargs, train__engine="eager")


def test_env_exception_propagates_unchanged():
    with pytest.raises(ValueError, match="invalid literal"):
        toys.build_components("dqn", lambda: FaultyEnv(lambda result: int("x"))).collector.collect(4, 0, 0)


def test_evaluation_validates_env_output(tmp_path, no_curves):
    run = toys.train(tmp_path, "dqn", train__engine="eager")
    with pytest.raises(noisyrl.RunError, match=r"observation\[0\] is nan.*evaluation"):
        noisyrl.evaluate(run, 2, env=lambda: FaultyEnv(lambda result: (result[0] * np.nan, *result[1:])))
