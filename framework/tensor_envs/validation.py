"""Checks that each method of a tensor environment is pure, and returns the right keys, shapes, dtypes and device."""

import copy
import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

import torch
from gymnasium import Space, spaces
from torch import Tensor

from noisyrl.envs.actions import DiscreteActions
from noisyrl.envs.composite_actions import make_action_codec
from noisyrl.envs.masks import MASK
from noisyrl.envs.observations import list_leaves
from noisyrl.envs.tensor.adapter import stack_actions
from noisyrl.envs.tensor.device import CPU, move_env
from noisyrl.envs.tensor.env import State, TensorEnv
from noisyrl.errors import UsageError
from noisyrl.framework.engine.purity import NotTraceableError
from noisyrl.framework.engine.random_numbers import UnsupportedSamplerError
from noisyrl.framework.tensor_envs.independence import check_row_independence
from noisyrl.framework.tensor_envs.method_names import check_method_names
from noisyrl.framework.tensor_envs.purity import call_pure_function, get_advice

_ENV_COUNTS = (7, 1)  # few spaces have an axis of size 7, and `squeeze` removes an env axis of size 1
_BOOL = (torch.bool,)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_REALS = (torch.float32, torch.float64, torch.float16, *_INTEGERS)  # those that NumPy has, for checkpoints
_LOSSLESS_DTYPES = {"float32": _REALS, "int64": _INTEGERS, "uint8": (torch.uint8, torch.bool)}


def validate_tensor_env(env: TensorEnv, device: torch.device) -> None:
    """Raises a UsageError that names the method."""
    check_method_names(type(env))
    for env_count in _ENV_COUNTS:
        _Validator(move_env(env, device), env_count, device).check_methods()
    if device == CPU:
        check_row_independence(move_env(env, CPU))


class _Validator:
    def __init__(self, env: TensorEnv, env_count: int, device: torch.device) -> None:
        self._env, self._env_count, self._device = env, env_count, device
        self._method = ""  # the last one called

    def check_methods(self) -> None:
        state = self._call_method("reset", self._env_count)
        if not (isinstance(state, dict) and state and all(isinstance(name, str) for name in state)):
            self._reject_method(f"returned {_describe_value(state)}; expected a dict of tensors by name.")
        for name, part in state.items():
            self._check_tensor(f"state[{name!r}]", part, getattr(part, "shape", ())[1:], _REALS)
        self._check_step(state)
        observation = self._call_method("get_observation", state)
        self._check_observation("observation", observation, self._env.observation_space)
        self._check_mask(state, observation)
        if (truncated := self._call_method("is_truncated", state)) is not None:
            self._check_tensor("truncated", truncated, (), _BOOL)
        info = self._call_method("get_info", state)
        if not (isinstance(info, dict) and all(isinstance(key, str) for key in info)):
            self._reject_method(f"returned {_describe_value(info)}; expected a dict of tensors by name.")
        for key, value in info.items():
            self._check_tensor(f"info[{key!r}]", value, (), _REALS)

    def _check_step(self, state: State) -> None:
        space = copy.deepcopy(self._env.action_space)
        space.seed(0)
        action = stack_actions(space, [space.sample() for _ in range(self._env_count)]).to(self._device)
        result = self._call_method("step", state, action)
        if not (isinstance(result, tuple | list) and len(result) == 3):
            self._reject_method(f"returned {_describe_value(result)}; expected (state, reward, terminated).")
        next_state, reward, terminated = result
        if not isinstance(next_state, dict) or next_state.keys() != state.keys():
            self._reject_method(
                f"returned a state that is {_describe_value(next_state)}; reset() has the keys {list(state)}."
            )
        for name, part in state.items():
            self._check_tensor(f"state[{name!r}]", next_state[name], part.shape[1:], [part.dtype], ", as from reset()")
        self._check_tensor("reward", reward, (), _REALS)
        self._check_tensor("terminated", terminated, (), _BOOL)

    def _check_observation(self, label: str, value: Any, space: Space[Any]) -> None:
        members: dict[Any, Space[Any]] = {}
        if isinstance(space, spaces.Dict):
            members = dict(space.spaces)
            if not isinstance(value, dict) or value.keys() != members.keys():
                self._reject_method(f"returned {label} as {_describe_value(value)}; expected the keys {list(members)}.")
        elif isinstance(space, spaces.Tuple):
            members = dict(enumerate(space.spaces))
            if not isinstance(value, tuple | list) or len(value) != len(members):
                self._reject_method(f"returned {label} as {_describe_value(value)}; expected {len(members)} values.")
        else:
            (leaf,) = list_leaves(space)
            dtypes = [*_LOSSLESS_DTYPES[leaf.dtype], *([torch.int8] if isinstance(space, spaces.MultiBinary) else [])]
            self._check_tensor(label, value, leaf.shape, dtypes, ", for its observation_space")
        for key, member in members.items():
            self._check_observation(f"{label}[{key!r}]", value[key], member)

    def _check_mask(self, state: State, observation: Any) -> None:
        actions = make_action_codec(self._env.action_space)
        is_observed = isinstance(observation, dict) and MASK in observation and actions.kind == "discrete"
        if is_observed:
            self._check_tensor(f"observation[{MASK!r}]", observation[MASK], [actions.count], _REALS)
        if (mask := self._call_method("get_action_mask", state)) is None:
            return
        if not isinstance(actions, DiscreteActions):
            self._reject_method("returned a mask, but continuous actions cannot be masked.")
        if not isinstance(mask, tuple):
            self._check_tensor("the mask", mask, [actions.count], _BOOL)
        elif len(mask) != len(actions.counts):
            self._reject_method(
                f"returned {len(mask)} masks; expected {len(actions.counts)}, one per entry of an action."
            )
        else:
            for index, (flags, count) in enumerate(zip(mask, actions.counts, strict=True)):
                self._check_tensor(f"mask {index}", flags, [count], _BOOL)

    def _call_method(self, method: str, *arguments: Any) -> Any:
        self._method, function = method, getattr(self._env, method)
        watched = {"self": self._env, "state": arguments[0], method: function}
        try:
            return call_pure_function(lambda: function(*arguments), watched, self._device)
        except NotTraceableError as reason:
            problem = "cannot be traced" if isinstance(reason, UnsupportedSamplerError) else "is not pure"
            self._reject_method(f"{problem}: {reason.describe_with_location()}. {get_advice(reason)}")
        except NotImplementedError:
            if getattr(type(self._env), method) is not getattr(TensorEnv, method):
                raise
            self._reject_method("is not defined.")
        except (TypeError, LookupError, RuntimeError) as error:
            error.add_note(
                f"{type(self._env).__name__}.{method}() had {self._env_count} environments on {self._device}."
            )
            raise

    def _check_tensor(
        self, label: str, value: Any, row_shape: Collection[int], dtypes: Collection[torch.dtype], reason: str = ""
    ) -> None:
        shape = [self._env_count, *row_shape]
        if not isinstance(value, Tensor):
            self._reject_method(f"returned {label} as {_describe_value(value)}; expected a tensor.")
        if list(value.shape) != shape:
            self._reject_method(
                f"returned {label} with shape {list(value.shape)} when env_count={self._env_count}; "
                f"expected {shape}{reason}."
            )
        if value.dtype not in dtypes:
            self._reject_method(
                f"returned {label} with dtype {value.dtype}; expected {' or '.join(map(str, dtypes))}{reason}."
            )
        if value.device.type != self._device.type:
            self._reject_method(
                f"returned {label} on the device {value.device}; expected {self._device}. "
                "Name no device, and keep constant tensors in attributes, which the framework moves."
            )

    def _reject_method(self, problem: str) -> NoReturn:
        raise UsageError(f"{type(self._env).__name__}.{self._method}() {problem}") from None


def _describe_value(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with the keys {reprlib.repr(list(value))}"
    return f"{len(value)} values" if isinstance(value, tuple | list) else f"an object of type {type(value).__name__}"
