"""The steps of creating an environment that single and vector environments share."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym

from noisyrl.envs.lookup import find_wrapper
from noisyrl.envs.validation import RESET_FIELDS, describe_env_error, unpack_result
from noisyrl.errors import UsageError
from noisyrl.signatures import get_signature

_MISSING_ARGUMENT = re.compile(r"missing \d+ required (positional|keyword-only) argument")

_instances: WeakValueDictionary[int, Any] = WeakValueDictionary()  # all live environments, by id()


class Wrapper:
    """An item of `env.wrappers`."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.function: Callable[..., Any] = find_wrapper(entry["name"])
        self._kwargs = entry.get("kwargs") or {}

    def wrap_env(self, env: Any) -> Any:
        kwargs = copy.deepcopy(self._kwargs)
        try:
            get_signature(self.function).bind(env, **kwargs)
        except TypeError as error:
            raise UsageError(f"env.wrappers: {self.function.__name__} rejected its kwargs: {error}") from None
        return self.function(env, **kwargs)


@contextmanager
def explain_creation_errors(kwarg_names: Sequence[str], has_index_kwarg: bool) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise UsageError(f"Making the environment called sys.exit({error.code!r}).") from None
    except (gym.error.Error, ImportError) as error:
        raise UsageError(f"The environment cannot be made: {error}") from None
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        reason = str(error).partition(" was raised from the environment creator")[0]  # gym.make appends this
        if _MISSING_ARGUMENT.search(reason):
            raise UsageError(f"The environment needs more env.kwargs: {reason}") from None
        if not kwarg_names or isinstance(error, UsageError):
            raise
        keys = "env.kwargs and env.index_kwarg" if has_index_kwarg else "env.kwargs"
        raise UsageError(f"The environment rejected {keys} ({', '.join(kwarg_names)}): {reason}") from None


def require_new_instance(env: Any) -> None:
    if _instances.get(id(env.unwrapped)) is env.unwrapped:
        raise UsageError(
            f"Making the environment gave an instance of {type(env.unwrapped).__name__} that it had given before. "
            "Each call must create a new one, since a batch steps each instance independently."
        )
    _instances[id(env.unwrapped)] = env.unwrapped


def call_first_reset(env: Any) -> tuple[Any, ...]:
    try:
        return unpack_result(env.reset(seed=0), "reset", RESET_FIELDS)
    except (TypeError, ValueError, SystemExit) as error:
        if (problem := describe_env_error(error, "reset", RESET_FIELDS)) is None:
            raise
        raise UsageError(f"{problem} That was the environment's first reset().") from None


def read_spaces(env: Any, prefix: str = "") -> tuple[gym.Space[Any], gym.Space[Any]]:
    names = f"{prefix}observation_space", f"{prefix}action_space"
    observation_space, action_space = (getattr(env, name, None) for name in names)
    if not (isinstance(observation_space, gym.Space) and isinstance(action_space, gym.Space)):
        raise UsageError(
            f"{' and '.join(names)} must be Gymnasium spaces, not {observation_space!r} and {action_space!r}."
        )
    return observation_space, action_space
