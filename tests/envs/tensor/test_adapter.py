import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from tensor_toys import Counter, Grid

from noisyrl import to_gymnasium

IDS = [env_id for env_id in gym.registry if env_id.startswith("noisyrl/")]


@pytest.mark.filterwarnings("ignore:.*Box (observation|action) space")
@pytest.mark.parametrize("env_id", IDS)
def test_registered_ids_pass_the_gymnasium_checker(env_id, monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    check_env(gym.make(env_id).unwrapped)


def test_steps_have_gymnasium_types_and_a_time_limit():
    env = to_gymnasium(Counter())
    env.reset()
    results = [env.step(action) for action in (1, 0, 0, 0)]
    assert [result[1:4] for result in results] == [(1, False, False)] * 3 + [(1, False, True)]
    observation, reward, terminated, truncated, info = results[0]
    assert (observation.tolist(), observation.dtype, info) == ([1], np.float32, {"distance": 1})
    assert (type(reward), type(terminated), type(truncated)) == (float, bool, bool)


def test_nested_observations_and_masks_fit_their_spaces():
    env = to_gymnasium(Grid())
    observation, info = env.reset(seed=0)
    for _ in range(20):
        assert observation in env.observation_space
        observation, _, terminated, truncated, info = env.step(env.action_space.sample(info["action_mask"]))
        if terminated or truncated:
            observation, info = env.reset()


def test_the_seed_alone_determines_an_episode_and_torch_keeps_its_state():
    env, state = gym.make("noisyrl/CartPole-v1"), torch.get_rng_state()
    observations = [env.reset(seed=seed)[0].tolist() for seed in (1, None, 2, 1)]
    assert observations[0] == observations[3]
    assert len(set(map(tuple, observations))) == 3
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("limit", "expected"), [(None, 200), (230, 230)])
def test_gymnasium_make_can_extend_the_time_limit(limit, expected):
    env = gym.make("noisyrl/MountainCar-v0", max_episode_steps=limit)
    env.reset(seed=0)
    assert next(step for step in range(1, 300) if env.step(1)[3]) == expected


def test_registering_the_ids_does_not_import_torch():
    code = "import sys, noisyrl.envs.factory, noisyrl.envs.rendering; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60, check=False).returncode == 0
