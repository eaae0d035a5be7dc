import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from tensor_toys import make_factory

from noisyrl.envs.spaces import Spaces

# The bounds of the sampled states, which reach past each wall, velocity limit and terminal threshold.
STATE_BOUNDS = {
    "CartPole-v1": ([-2.6, -3, -0.25, -3], [2.6, 3, 0.25, 3]),
    "Acrobot-v1": ([-np.pi, -np.pi, -4 * np.pi, -9 * np.pi], [np.pi, np.pi, 4 * np.pi, 9 * np.pi]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-np.pi, -8], [np.pi, 8]),
}
pytestmark = pytest.mark.filterwarnings("ignore:np.append converted")


def step_both(env_id, states, actions, **kwargs):
    """Returns the observations, rewards and `terminated` flags of the tensor version, then of Gymnasium's."""
    env, reference = make_factory(f"noisyrl/{env_id}", **kwargs).make_tensor_env(), gym.make(env_id, **kwargs).unwrapped
    state, reward, terminated = env.step(
        dict(zip(env.VARIABLES, torch.tensor(states.T), strict=True)), torch.tensor(actions)
    )
    assert {part.dtype for part in (*state.values(), reward)} == {torch.float32}
    expected = []
    for row, action in zip(states, actions, strict=True):
        reference.reset()
        reference.state = row.astype(float)
        expected.append(reference.step(action)[:3])
    actual = [part.numpy() for part in (env.get_observation(state), reward, terminated)]
    return actual, list(map(np.array, zip(*expected, strict=True)))


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        *((env_id, {}) for env_id in STATE_BOUNDS),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("MountainCar-v0", {"goal_velocity": 0.03}),
        ("Pendulum-v1", {"g": 3.7}),
    ],
)
def test_steps_match_gymnasium_from_the_same_states(env_id, kwargs):
    rng, space = np.random.default_rng(0), gym.make(env_id).action_space
    states = rng.uniform(*STATE_BOUNDS[env_id], (600, len(STATE_BOUNDS[env_id][0]))).astype(np.float32)
    actions = rng.uniform(-3, 3, (600, 1)).astype(np.float32) if space.shape else rng.integers(space.n, size=600)
    actual, expected = step_both(env_id, states, actions, **kwargs)
    errors = np.abs(actual[0] - expected[0]).max(1)
    assert np.median(errors) < 5e-6
    assert errors.max() < (2e-2 if env_id == "Acrobot-v1" else 5e-6)  # near its velocity limits, RK4 is ill-conditioned
    np.testing.assert_allclose(actual[1], expected[1], atol=5e-6)
    np.testing.assert_array_equal(actual[2], expected[2])
    assert 0 < expected[2].mean() < 1 or env_id == "Pendulum-v1"


@pytest.mark.parametrize(
    ("env_id", "state", "action", "expected_terminated"),
    [
        ("CartPole-v1", [2.3999, 0, 0, 0], 1, False),
        ("CartPole-v1", [-2.3999, -0.01, 0, 0], 1, True),
        ("CartPole-v1", [0, 0, -0.2094, 0], 0, False),
        ("CartPole-v1", [0, 0, 0.2094, 0.01], 0, True),
        ("MountainCar-v0", [-1.19, -0.05], 0, False),  # the wall stops the car
        ("MountainCar-v0", [-1.2, 0], 2, False),
        ("MountainCar-v0", [0.49, 0.0101], 1, False),
        ("MountainCar-v0", [0.49, 0.0103], 1, True),
        ("MountainCar-v0", [0.59, 0.07], 2, True),
        ("MountainCar-v0", [0.55, -0.01], 0, False),  # past the goal, but moving left
        ("Pendulum-v1", [3.1, 7.9], [2.0], False),  # the angle wraps, and the velocity is clipped
        ("Acrobot-v1", [3.1, 0, 1, 0], 1, True),
    ],
)
def test_boundaries_match_gymnasium(env_id, state, action, expected_terminated):
    actions = np.array([action], np.float32 if isinstance(action, list) else np.int64)
    actual, expected = step_both(env_id, np.float32([state]), actions)
    np.testing.assert_allclose(actual[0], expected[0], atol=2e-6)
    assert actual[2].item() == expected[2].item() == expected_terminated


@pytest.mark.parametrize("env_id", STATE_BOUNDS)
def test_trajectories_match_gymnasium(env_id):
    env, reference = gym.make(f"noisyrl/{env_id}"), gym.make(env_id)
    env.reset(seed=0), reference.reset(seed=0), env.action_space.seed(0)
    reference.unwrapped.state = np.array([part.item() for part in env.unwrapped.state.values()])
    for _ in range(60):
        action = env.action_space.sample()
        actual, expected = env.step(action), reference.step(action)
        np.testing.assert_allclose(np.hstack(actual[:4]), np.hstack(expected[:4]), atol=1e-3)
        if expected[2]:
            break


@pytest.mark.parametrize("env_id", STATE_BOUNDS)
def test_spaces_time_limit_and_initial_states_match_gymnasium(env_id):
    factory, reference = make_factory(f"noisyrl/{env_id}"), gym.make(env_id)
    env, spec = factory.make_tensor_env(), gym.spec(f"noisyrl/{env_id}")
    assert (env.observation_space, env.action_space) == (reference.observation_space, reference.action_space)
    limits = {type(env).max_episode_steps, spec.max_episode_steps, Spaces.from_sample(factory.sample()).time_limit}
    assert limits == {reference.spec.max_episode_steps}
    assert (spec.reward_threshold, env.render_fps) == (
        reference.spec.reward_threshold,
        reference.metadata["render_fps"],
    )
    torch.manual_seed(0), reference.reset(seed=0)
    actual = env.get_observation(env.reset(2000)).numpy()
    expected = np.array([reference.reset()[0] for _ in range(2000)])
    assert ks_2samp(actual, expected).statistic.max() < 0.06
    np.testing.assert_allclose(np.cov(actual.T), np.cov(expected.T), atol=0.15 * expected.var(0).max())


@pytest.mark.parametrize("env_id", STATE_BOUNDS)
def test_frames_match_gymnasium(env_id, monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env, reference = (gym.make(name, render_mode="rgb_array") for name in (f"noisyrl/{env_id}", env_id))
    env.reset(seed=1), reference.reset(seed=2)
    reference.unwrapped.state = np.array([part.item() for part in env.unwrapped.state.values()])
    np.testing.assert_array_equal(env.render(), reference.render())
