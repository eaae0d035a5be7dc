"""Presents a tensor environment as one Gymnasium environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator
from torch import Tensor
from torch.utils._pytree import tree_map

from noisyrl.envs.masks import MASK
from noisyrl.envs.tensor.device import CPU, move_env
from noisyrl.envs.tensor.env import State, TensorEnv
from noisyrl.envs.wrappers import Env
from noisyrl.errors import UsageError


class TensorEnvAdapter(gym.Env[Any, Any]):
    """Steps a batch of one, with no time limit. `state` has its env axis."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}

    def __init__(self, env: TensorEnv, render_mode: str | None = None) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, name, None), gym.Space):
                raise UsageError(f"{type(env).__name__}.{name} must be a Gymnasium space, not {space!r}.")
        self.tensor_env, self.render_mode = move_env(env, CPU), render_mode
        self.observation_space, self.action_space = env.observation_space, env.action_space
        can_render = type(env).render is not TensorEnv.render
        self.metadata = {"render_modes": ["rgb_array"] if can_render else [], "render_fps": env.render_fps}
        self.state: State = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        with self._seed_torch():
            self.state = self.tensor_env.reset(1)
            return self._get_observation(), self._get_mask_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env = self.tensor_env
        with self._seed_torch():
            self.state, reward, terminated = env.step(self.state, stack_actions(self.action_space, [action]))
            info = {key: value.item() for key, value in env.get_info(self.state).items()} | self._get_mask_info()
            return self._get_observation(), float(reward), bool(terminated), bool(env.is_truncated(self.state)), info

    def render(self) -> Any:
        if self.render_mode is None or not self.metadata["render_modes"]:
            return None
        return self.tensor_env.render({name: part[0] for name, part in self.state.items()})

    @contextmanager
    def _seed_torch(self) -> Iterator[None]:
        """Makes torch's draws depend on `np_random` alone, and leaves the caller's generator unchanged."""
        outer_state = torch.get_rng_state()
        torch.default_generator.manual_seed(self.np_random.bit_generator.random_raw())
        try:
            with torch.no_grad():
                yield
        finally:
            torch.set_rng_state(outer_state)

    def _get_observation(self) -> Any:
        return _extract_first_row(self.observation_space, self.tensor_env.get_observation(self.state))

    def _get_mask_info(self) -> dict[str, Any]:
        mask = self.tensor_env.get_action_mask(self.state)
        return {} if mask is None else {MASK: tree_map(lambda flags: flags[0].numpy().astype(np.int8), mask)}


def to_gymnasium(env: TensorEnv, render_mode: str | None = None) -> Env:
    """Returns one environment of `env` as a `gymnasium.Env`, in a `TimeLimit` if it has `max_episode_steps`."""
    adapter, limit = TensorEnvAdapter(env, render_mode), env.max_episode_steps
    if limit is not None and not (isinstance(limit, int | np.integer) and limit > 0):
        raise UsageError(
            f"max_episode_steps of {type(env).__name__} must be a positive integer or None, not {limit!r}."
        )
    return adapter if limit is None else gym.wrappers.TimeLimit(adapter, int(limit))


def make_registered_env(tensor_entry_point: str, render_mode: str | None = None, **kwargs: Any) -> Env:
    """The entry point of the `noisyrl/` ids. `gymnasium.make` adds the time limit, so that its caller can change it."""
    creator: Any = load_env_creator(tensor_entry_point)
    return TensorEnvAdapter(creator(**kwargs), render_mode)


# `gymnasium.make` reads this, to provide the modes "human" and "rgb_array_list".
make_registered_env.metadata = TensorEnvAdapter.metadata  # type: ignore[attr-defined]


def stack_actions(space: gym.Space[Any], actions: list[Any]) -> Tensor:
    """Returns [env, *space.shape], in the dtype of `space`."""
    if space.shape is None:
        raise UsageError(
            f"The action_space of a TensorEnv must be Discrete, MultiDiscrete, MultiBinary or Box: {space}."
        )
    return torch.from_numpy(np.array(actions, space.dtype).reshape(len(actions), *space.shape))


def _extract_first_row(space: gym.Space[Any], observation: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _extract_first_row(member, observation[key]) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_extract_first_row, space.spaces, observation))
    return int(observation) if isinstance(space, spaces.Discrete) else observation[0].numpy().astype(space.dtype)
