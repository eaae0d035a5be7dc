"""Holds the state of a batch of tensor environments, and steps it with code that a graph can capture."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from noisyrl.envs.batch import StepResult
from noisyrl.envs.info import InfoKey, report_missing_key
from noisyrl.envs.masks import MASK
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.tensor.branches import make_branches
from noisyrl.envs.tensor.codec import encode_observation, make_action_decoder
from noisyrl.envs.tensor.device import CPU, move_env, use_default_device
from noisyrl.envs.tensor.env import State, TensorEnv

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class TensorStepper:
    """Adds autoreset, the time limit, episode statistics and the codecs to `env`. `step_cap` replaces its time limit.

    `observation` and `is_first` describe the input of the next action. They, `state` and the statistics are all in
    `tensors`, at fixed addresses.
    """

    def __init__(
        self, env: TensorEnv, spaces: Spaces, size: int, device: torch.device, step_cap: int | None = None
    ) -> None:
        self.env = move_env(env, device)
        self._codec, self._size, self._device = spaces.observations, size, device
        self._decode_action = make_action_decoder(spaces.actions, device)
        self._branches = make_branches(spaces.actions)
        self._time_limit = step_cap or env.max_episode_steps
        with torch.random.fork_rng([]):  # on the CPU, so that the device's generator does not advance either
            cpu_env = move_env(env, CPU)
            example = cpu_env.reset(size)
            self._reported_keys = sorted(cpu_env.get_info(example))
        self.state = {name: torch.zeros(part.shape, dtype=part.dtype, device=device) for name, part in example.items()}
        self.observation = {
            name: torch.tensor(part, device=device) for name, part in self._codec.allocate(size).items()
        }
        self.is_first = torch.ones(size, dtype=torch.bool, device=device)
        self._return = torch.zeros(size, dtype=torch.float64, device=device)
        self._length = torch.zeros(size, dtype=torch.int64, device=device)
        self._info_keys: Sequence[InfoKey] = ()
        self.tensors = {
            **{f"state.{name}": part for name, part in self.state.items()},
            **{f"observation.{name}": part for name, part in self.observation.items()},
            "is_first": self.is_first,
            "return": self._return,
            "length": self._length,
        }

    def track_info(self, keys: Sequence[InfoKey]) -> None:
        """Fills `game_info` with `keys`. Call it before `reset`."""
        self._info_keys = keys
        for entry in keys:
            if entry.key not in self._reported_keys:
                hint = f"To record '{entry.key}', add it to the dict that get_info() returns."
                report_missing_key(entry, self._reported_keys, f"get_info() returns no '{entry.key}'", hint)
            elif entry.reduce in _REDUCTIONS:
                self.tensors[f"info.{entry.key}"] = torch.zeros_like(self._return)

    @torch.no_grad()
    def reset(self) -> None:
        """Draws from torch's default generator."""
        with use_default_device(self._device):
            state = self.env.reset(self._size)
            observation = encode_observation(self.env, state, self._codec)
        for tensor in self.tensors.values():
            tensor.zero_()
        self._store_state(state, observation, torch.ones_like(self.is_first))

    def step(self, action: Tensor) -> StepResult[Tensor]:
        """Takes the network's actions. No later step overwrites the result.

        `final_observation` is the next observation of every row, before any autoreset.
        """
        return self.step_with_final_state(action)[0]

    @torch.no_grad()
    def step_with_final_state(self, action: Tensor) -> tuple[StepResult[Tensor], State]:
        """Also returns the state that `final_observation` describes."""
        with use_default_device(self._device):
            state, reward, terminated = self.env.step(dict(self.state), self._decode_action(action))
            state = {name: self._copy_if_stored(part) for name, part in state.items()}
            reward, terminated = self._copy_if_stored(reward), self._copy_if_stored(terminated)
            truncated = self.env.is_truncated(state)
            final_observation = encode_observation(self.env, state, self._codec)
            info = self.env.get_info(state) if self._info_keys else {}
            initial_state = self.env.reset(self._size)
            initial_observation = encode_observation(self.env, initial_state, self._codec)
        game_return, game_length = self._return + reward, self._length + 1
        if self._time_limit:
            is_at_limit = game_length >= self._time_limit
            truncated = is_at_limit if truncated is None else truncated | is_at_limit
        is_over = terminated if truncated is None else terminated | truncated
        game_info = {entry.key: self._reduce_info(entry, info, game_length) for entry in self._info_keys}
        observation = _select_rows(is_over, initial_observation, final_observation)
        if (mask := final_observation.get(MASK)) is not None:
            # A final state often masks every action, but its value must be finite.
            final_observation[MASK] = self._branches.fill_empty_masks(mask)
        self._store_state(_select_rows(is_over, initial_state, state), observation, is_over)
        self._return.copy_(game_return.masked_fill(is_over, 0))
        self._length.copy_(game_length.masked_fill(is_over, 0))
        result = StepResult(
            observation=observation,
            reward=reward.float(),
            terminated=terminated,
            truncated=torch.zeros_like(terminated) if truncated is None else truncated,
            is_first=is_over,
            final_observation=final_observation,
            is_game_over=is_over,
            game_return=game_return,
            game_length=game_length,
            game_info=game_info,
            may_have_flags=True,
        )
        return result, state

    def restore(self, stored: Mapping[str, Any]) -> bool:
        """Loads `tensors`. Returns false if another kind of batch saved them, or the environment's code has changed."""
        shapes = [{name: tuple(part.shape) for name, part in parts.items()} for parts in (stored, self.tensors)]
        if shapes[0] != shapes[1]:
            return False
        for name, tensor in self.tensors.items():
            tensor.copy_(torch.asarray(stored[name], copy=True))
        return True

    def _store_state(self, state: State, observation: dict[str, Tensor], is_first: Tensor) -> None:
        for destination, source in (self.state, state), (self.observation, observation):
            for name, tensor in destination.items():
                tensor.copy_(source[name])
        self.is_first.copy_(is_first)

    def _copy_if_stored(self, tensor: Tensor) -> Tensor:
        """`env.step` may return a view of its input, which `_store_state` overwrites."""
        storage = tensor.untyped_storage()
        return tensor.clone() if any(storage is part.untyped_storage() for part in self.state.values()) else tensor

    def _reduce_info(self, entry: InfoKey, info: dict[str, Tensor], game_length: Tensor) -> Tensor:
        if entry.key not in info:
            return torch.full_like(self._return, entry.default or 0)
        value = info[entry.key].double()
        if (total := self.tensors.get(f"info.{entry.key}")) is not None:
            value = torch.where(self.is_first, value, _REDUCTIONS[entry.reduce](total, value))
            total.copy_(value)
        value = value / game_length if entry.reduce == "mean" else value
        return value.nan_to_num(torch.nan, torch.nan, torch.nan)  # as in `InfoAccumulator`, infinity counts as missing


def _select_rows(condition: Tensor, if_true: dict[str, Tensor], if_false: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: torch.where(condition[:, *[None] * (part.ndim - 1)] if part.ndim > 1 else condition, if_true[name], part)
        for name, part in if_false.items()
    }
