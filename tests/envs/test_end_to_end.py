"""Real environments and every space type, from `train` to `Agent.act`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces
from torch import nn

import noisyrl

IMAGE_ONLY = [{"name": "minigrid.wrappers:ImgObsWrapper"}]
NESTED = spaces.Dict(
    camera=spaces.Box(0, 255, (40, 36, 3), np.uint8),
    state=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(speed=spaces.Box(-1, 1, (), np.float64))]),
    flags=spaces.MultiBinary(2),
)


def assert_agent_is_usable(run, env, convolution_count):
    agent, (observation, info) = noisyrl.load(run), env.reset(seed=0)
    assert run.summary["updates"] > 0
    assert np.isfinite(run.summary["best_return"])
    assert env.action_space.contains(agent.act(observation, info))
    assert sum(isinstance(module, nn.Conv2d) for module in agent.network.modules()) == convolution_count


@pytest.mark.parametrize(
    ("algorithm", "env_id", "wrappers", "module", "convolution_count"),
    [
        ("noisy_a3c", "CartPole-v1", [], None, 0),
        ("dqn", "Blackjack-v1", [], None, 0),
        ("noisy_dqn", "Taxi-v4", [], None, 0),
        ("noisy_dqn", "noisyrl/DeepSea-v0", [], None, 0),
        ("dqn", "noisyrl.envs.exploration:Chain", [], None, 0),
        ("noisy_dueling_dqn", "LunarLander-v3", [], "Box2D", 0),
        ("noisy_dqn", "MinAtar/Breakout-v1", [], "minatar", 1),
        ("noisy_dqn", "MiniGrid-DoorKey-5x5-v0", IMAGE_ONLY, "minigrid", 1),
    ],
)
def test_registered_environment(algorithm, env_id, wrappers, module, convolution_count, tmp_path):
    if module:
        pytest.importorskip(module)
    run = toys.train(tmp_path, algorithm, env_id, env__wrappers=wrappers, eval__max_episode_steps=20)
    _, factory = toys.build_blueprint(algorithm, env_id, env__wrappers=wrappers, env__backend="serial")
    assert_agent_is_usable(run, factory.make(), convolution_count)


def test_atari(tmp_path):
    pytest.importorskip("ale_py")
    overrides = {"env__num_envs": 1, "eval__episodes": 1, "eval__max_episode_steps": 20, "rollout_steps": 32}
    run = toys.train(tmp_path, "a3c", "ALE/Pong-v5", train__total_steps=64, **overrides)
    assert_agent_is_usable(run, toys.Sampled(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(6)), 3)


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space", "convolution_count"),
    [
        ("dqn", spaces.Box(0, 255, (3, 36, 40), np.uint8), spaces.Discrete(2, start=5), 3),
        ("a3c", spaces.Box(0, 1, (9, 8, 2), np.float64), spaces.MultiDiscrete([2, 3], start=[1, -1]), 1),
        ("noisy_dqn", NESTED, spaces.MultiBinary((2, 2)), 3),
    ],
)
def test_environment_from_a_callable(algorithm, observation_space, action_space, convolution_count, tmp_path):
    env = partial(toys.Sampled, observation_space, action_space)
    assert_agent_is_usable(toys.train(tmp_path, algorithm, env), env(), convolution_count)


def test_taxi_masks_apply_to_actions_and_targets():
    run, taxi = (
        toys.build_components("dqn", "Taxi-v4", epsilon_start=0.5, epsilon_end=0.5),
        gym.make("Taxi-v4").unwrapped,
    )
    q_values = [1.0, 1.0, 1.0, 1.0, 2.0, 9.0]  # the drop-off action has the highest value
    for network in (run.network, run.learner.target):
        toys.set_output(network.head, q_values)
    run.replay.add(run.collector.collect(250, 0, 0))
    arrays = run.replay.storage.gather(np.arange(1000), 1)
    assert all(
        taxi.action_mask(state)[action] for state, action in zip(arrays["obs/part0"], arrays["action"], strict=True)
    )
    batch = noisyrl.Batch.from_tensors(toys.to_tensors(arrays), 1, 0)
    values = run.blueprint.algorithm.compute_next_value(run.network, run.learner.target, batch).tolist()
    assert values == [max(taxi.action_mask(state) * q_values) for state in arrays["next_obs/part0"]]
    assert set(values) == {1, 2, 9}
