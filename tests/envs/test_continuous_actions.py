from functools import partial

import numpy as np
import pytest
import toys
from gymnasium.spaces import Box

import noisyrl
from noisyrl.envs.composite_actions import make_action_codec

ASYMMETRIC = Box(np.float32([0.1, -30, 2]), np.float32([0.7, -10, 2]))
UNBOUNDED = Box(np.float32([-np.inf, 100, -np.inf, 0]), np.float32([np.inf, np.inf, -5, 4]))
INTEGER = Box(-2, 5, (2,), np.int32)
MATRIX = Box(np.array([[0.0, 1], [2, 3]]), np.array([[1.0, 3], [6, 11]]), dtype=np.float64)
SCALAR = Box(1, 2, ())
BOUNDED = [ASYMMETRIC, INTEGER, MATRIX, SCALAR]


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (ASYMMETRIC, [-1, 0.5, 0.3], [0.1, -15, 2]),
        (ASYMMETRIC, [7, -7, 7], [0.7, -30, 2]),
        (INTEGER, [0.1, -0.8], [2, -1]),
        (MATRIX, [0, 0, -0.5, 0.5], [[0.5, 2], [3, 9]]),
        (SCALAR, [0.5], 1.75),
        (UNBOUNDED, [-70, -70, 70, 70], [-70, 100, -5, 4]),
        (UNBOUNDED, [0.5, 0.5, -0.5, 0.5], [0.5, 101.5, -6.5, 3]),  # the offset is at least 1 from a one-sided bound
        (Box(-5, np.inf, (1,)), [0.5], [0.5]),
        (Box(-np.finfo("f").max, np.finfo("f").max, (1,)), [0.5], [0.5]),
    ],
)
def test_decode_maps_network_actions_to_the_space(space, action, expected):
    np.testing.assert_allclose(make_action_codec(space).decode(action), expected, rtol=1e-6)


@pytest.mark.parametrize("space", [*BOUNDED, UNBOUNDED, Box(0, 255, (2,), np.uint8), Box(-0.3, 0.1, (2,), np.float16)])
def test_any_vector_decodes_to_a_valid_action(space):
    codec, rng = make_action_codec(space), np.random.default_rng(0)
    vectors = rng.normal(size=(200, codec.count)) * rng.choice([0.5, 1e6], size=(200, 1))
    assert all(space.contains(codec.decode(vector)) for vector in vectors.astype(np.float32).tolist())


class ActionSumEnv(toys.Sampled):
    """Observations and rewards depend on all previous actions, so a restore must replay them exactly."""

    def reset(self, **options):
        self.total = 0.0
        return super().reset(**options)

    def step(self, action):
        assert isinstance(action, np.ndarray)
        self.total += float(action.sum())
        observation, _, *rest = super().step(action)
        return observation, np.sin(self.total), *rest

    def get_observation(self):
        return np.array([self.total, self.time])


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [("td3", ASYMMETRIC), ("sac", MATRIX), ("ddpg", INTEGER), ("ppo", UNBOUNDED), ("a2c", SCALAR)],
)
def test_run_produces_valid_actions_resumes_exactly_and_loads(tmp_path, no_curves, algorithm, space):
    env = partial(ActionSumEnv, action_space=space, length=7)
    agent = noisyrl.load(toys.assert_resumes_exactly(tmp_path, algorithm, env, train__engine="eager").path)
    actions = [agent.act(np.array([total, 1.0])) for total in (-1e6, 0, 1e6)]
    assert all(isinstance(action, np.ndarray) and space.contains(action) for action in actions)
    assert np.array_equal(agent.act([0, 1]), actions[1])
