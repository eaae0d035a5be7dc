"""Small tensor environments whose trajectories can be computed by hand."""

import numpy as np
import torch
from gymnasium import spaces

from noisyrl import TensorEnv
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.tensor_envs.factory import make_tensor_factory
from noisyrl.framework.tensor_envs.lookup import find_tensor_spec


class Counter(TensorEnv):
    """Action 1 increments the count, which is also the reward. The episode terminates at `goal`."""

    observation_space = spaces.Box(0, 100, (1,), np.float32)
    action_space = spaces.Discrete(2)
    max_episode_steps = 4

    def __init__(self, goal=3):
        self.goal = goal

    def reset(self, env_count):
        return {"count": torch.zeros(env_count)}

    def step(self, state, action):
        count = state["count"] + action
        return {"count": count}, count, count >= self.goal

    def get_observation(self, state):
        return state["count"][:, None]

    def get_info(self, state):
        return {"distance": (state["count"] - 2).abs()}


class Grid(TensorEnv):
    """Has every optional method. A noisy observation has several parts, and an action moves along two axes."""

    observation_space = spaces.Dict(
        position=spaces.MultiDiscrete([4, 4]),
        sensors=spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,)), spaces.MultiBinary(2), spaces.Discrete(7)]),
    )
    action_space = spaces.MultiDiscrete([3, 3], start=[-1, -1])
    max_episode_steps = 9

    def __init__(self):
        self.rewards = torch.rand(4, 4)

    def reset(self, env_count):
        return {"position": (torch.rand(env_count, 2) * 3).long()}

    def step(self, state, action):
        position = state["position"] + action
        return {"position": position}, self.rewards[position[:, 0], position[:, 1]], (position == 3).all(1)

    def get_observation(self, state):
        position = state["position"]
        return {
            "position": position,
            "sensors": (position + torch.randn(position.shape), position > 1, position.sum(1)),
        }

    def get_action_mask(self, state):
        targets = state["position"][:, :, None] + torch.tensor([-1, 0, 1])
        return ((targets >= 0) & (targets < 4)).unbind(1)

    def get_info(self, state):
        return {"robot.row": state["position"][:, 0]}

    def render(self, state):
        frame = np.zeros((4, 4, 3), np.uint8)
        frame[tuple(state["position"].tolist())] = 255
        return frame


def make_factory(source, backend="auto", **kwargs):
    return make_tensor_factory(find_tensor_spec(source, kwargs), kwargs, backend=backend)


def make_batch(source, env_count, step_cap=None, seed=0, **kwargs):
    factory = make_factory(source, **kwargs).for_evaluation()
    batch = factory.batch(Spaces.from_sample(factory.sample()), env_count, step_cap)
    batch.reset(np.random.SeedSequence(seed))
    return batch
