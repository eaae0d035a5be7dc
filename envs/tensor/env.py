"""The base class of tensor environments."""

from typing import Any

import gymnasium as gym
from numpy.typing import NDArray
from torch import Tensor

State = dict[str, Tensor]


class TensorEnv:
    """A batch of environments, as pure torch functions of a state: a dict of tensors, each of shape [env, ...].

    The spaces describe one environment. Random numbers come from `torch.rand` or `torch.randn`. The framework handles
    the device, seeding, autoreset, the time limit, episode statistics and checkpoints.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None = None
    render_fps: float = 30

    def reset(self, env_count: int) -> State:
        """Returns `env_count` initial states."""
        raise NotImplementedError

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """Returns the next state, `reward` [env] and `terminated` [env]. `action` is in the units of `action_space`."""
        raise NotImplementedError

    def get_observation(self, state: State) -> Any:
        """Returns a tensor [env, ...], or a dict or tuple of them that mirrors `observation_space`."""
        raise NotImplementedError

    def is_truncated(self, state: State) -> Tensor | None:
        """Optional. Returns bool [env], true where the state after a step ends the episode but is not terminal."""
        return None

    def get_action_mask(self, state: State) -> Tensor | tuple[Tensor, ...] | None:
        """Optional. Returns bool [env, action], true for each valid action, or one per entry of a MultiDiscrete."""
        return None

    def get_info(self, state: State) -> dict[str, Tensor]:
        """Optional. Returns tensors [env] for `env.info_keys`, given the state after a step."""
        return {}

    def render(self, state: State) -> NDArray[Any]:
        """Optional. Returns a uint8 image [height, width, 3] of one environment, whose `state` has no env axis."""
        raise NotImplementedError
