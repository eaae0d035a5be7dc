"""Calls a method of an environment, or sets an attribute of it, during a run."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from noisyrl.errors import UsageError


class EnvCall(NamedTuple):
    """Plain data, so that a checkpoint can hold it. An assignment has one argument."""

    name: str
    is_assignment: bool
    arguments: Sequence[Any]
    keywords: dict[str, Any]


def apply_call(layers: Sequence[Any], call: EnvCall) -> list[Any]:
    """Uses the outermost of `layers` that has the attribute. Returns a result for each environment object."""
    name, is_assignment, arguments, keywords = copy.deepcopy(call)  # no two environments share a mutable value
    core = layers[-1]
    for owner in (*layers, getattr(core, "tensor_env", None)):
        if owner is not None and hasattr(owner, name):
            if is_assignment:
                setattr(owner, name, *arguments)
                return [None]
            if not callable(method := getattr(owner, name)):
                raise UsageError(f"{type(owner).__name__}.{name} is not a method.")
            return [method(*arguments, **keywords)]
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv) and all(core.call("has_wrapper_attr", name)):
        if not is_assignment:
            return list(core.call(name, *arguments, **keywords))
        core.set_attr(name, [copy.deepcopy(arguments[0]) for _ in range(core.num_envs)])
        return [None] * core.num_envs
    raise UsageError(f"Neither {type(core).__name__} nor a wrapper of it has an attribute '{name}'.")
