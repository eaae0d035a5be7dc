"""Recognises the ids, classes and functions that make a tensor environment, without creating any other kind."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from noisyrl.envs import TENSOR_ENTRY_POINT
from noisyrl.envs.lookup import find_spec
from noisyrl.envs.tensor.env import TensorEnv
from noisyrl.framework.seeding import Seed, fork_global_rngs
from noisyrl.framework.user_code.modules import classify_module
from noisyrl.signatures import get_signature


def find_tensor_spec(source: Any, kwargs: Mapping[str, Any], index_kwarg: str | None = None) -> EnvSpec | None:
    """Returns a spec whose entry point returns a TensorEnv, or None if `source`, an id or a creator, has none."""
    spec = find_spec(source) if isinstance(source, str) else EnvSpec("UserEnvironment", entry_point=source)
    creator: Any = spec.entry_point
    spec_kwargs = dict(spec.kwargs)
    if creator == TENSOR_ENTRY_POINT:
        creator = spec_kwargs.pop("tensor_entry_point")
    if isinstance(creator, str) and classify_module(creator.partition(":")[0]) != "library":
        with suppress(Exception):  # creating the environment reports the error
            creator = load_env_creator(creator)
    first_kwargs = {**spec_kwargs, **kwargs, **({index_kwarg: 0} if index_kwarg else {})}
    is_tensor_env = _is_tensor_class(creator) or _returns_tensor_env(creator, first_kwargs)
    return replace(spec, entry_point=creator, kwargs=spec_kwargs) if is_tensor_env else None


def create_env(creator: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """The seed is fixed, so that constants that a constructor samples are equal in training, evaluation and workers."""
    with fork_global_rngs(Seed(0)):
        return creator(**kwargs)


def _is_tensor_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, TensorEnv)


def _returns_tensor_env(creator: Any, kwargs: dict[str, Any]) -> bool:
    """Calls only a function that names a tensor class, since another may start a simulator."""
    if not any(map(_is_tensor_class, _iterate_referenced_objects(creator))):
        return False
    kwargs.pop("max_episode_steps", None)
    try:
        env = create_env(creator, copy.deepcopy(kwargs))
    except Exception:  # creating the environment reports the error
        return False
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        env.close()
    return isinstance(env, TensorEnv)


def _iterate_referenced_objects(creator: Any) -> Iterator[Any]:
    """The return annotation of a function, and the variables and module attributes that its body names."""
    if isinstance(creator, partial):
        yield from (creator.func, *_iterate_referenced_objects(creator.func))
    elif isinstance(creator, FunctionType):
        annotation = get_signature(creator).return_annotation
        yield TensorEnv if str(annotation).rpartition(".")[2] == "TensorEnv" else annotation
        with suppress(ValueError):  # a variable of the enclosing scope is not bound yet
            variables = inspect.getclosurevars(creator)
            for value in (*variables.globals.values(), *variables.nonlocals.values()):
                yield value
                if isinstance(value, ModuleType):
                    yield from map(vars(value).get, creator.__code__.co_names)
