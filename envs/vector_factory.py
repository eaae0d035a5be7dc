"""Makes vector environments: a user's, Gymnasium's native ones, and EnvPool's."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv, VectorWrapper

from noisyrl.envs.creation import Wrapper, call_first_reset, explain_creation_errors, read_spaces, require_new_instance
from noisyrl.envs.envpool_env import PoolEnv, is_raw_pool, make_pool_env
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.masks import check_mask_is_preserved
from noisyrl.envs.spaces import ResetSample, Spaces, VectorProperties, check_env_count
from noisyrl.envs.vector_batch import VectorEnvBatch
from noisyrl.envs.vector_layers import (
    Vector,
    adapt_outputs,
    get_time_limit,
    has_reset_steps,
    list_inner_wrapper_names,
    set_time_limit,
)
from noisyrl.envs.wrappers import bypass_normalisation, find_task_layer, list_layers
from noisyrl.errors import UsageError
from noisyrl.signatures import get_signature

log = logging.getLogger(__name__)


def takes_env_count(creator: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `creator` has a `num_envs` parameter that is not already set, and so makes a vector environment."""
    is_single = isinstance(creator, type) and issubclass(creator, gym.Env) and not issubclass(creator, VectorEnv)
    is_set = "num_envs" in kwargs or (isinstance(creator, partial) and "num_envs" in creator.keywords)
    return not (is_single or is_set) and "num_envs" in _list_parameters(creator)


def _list_parameters(creator: Callable[..., Any]) -> list[str]:
    try:
        return list(get_signature(creator).parameters)
    except ValueError:  # a native class may have no signature
        return []


class VectorFactory(EnvFactory):
    """`creator` returns a vector environment. If it takes no `num_envs`, or ignores it, the size is fixed."""

    def __init__(
        self,
        creator: Callable[..., Any],
        kwargs: Mapping[str, Any],
        wrappers: Sequence[Mapping[str, Any]] = (),
        index_kwarg: str | None = None,
    ) -> None:
        self._creator, self._kwargs, self._index_kwarg = creator, dict(kwargs), index_kwarg
        self.wrappers = list(map(Wrapper, wrappers))
        self._takes_env_count = takes_env_count(creator, kwargs)

    def sample(self) -> ResetSample:
        return self.sample_envs(self._create_envs(1))

    def sample_envs(self, created: Vector) -> ResetSample:
        """`created` is what the creator returned, for one environment if it takes a number. This closes it."""
        envs, _, requires_normalisation = self._adapt_envs(created)
        with closing(envs):
            layers = list_layers(envs)
            _check_inner_wrappers(envs.unwrapped)
            spaces = read_spaces(envs, "single_")
            is_fixed = not self._takes_env_count or envs.num_envs != 1
            vector = VectorProperties(has_reset_steps(layers), envs.num_envs if is_fixed else None)
            observation, info = call_first_reset(envs)
            check_mask_is_preserved(layers, info)
            observation, time_limit = copy.deepcopy(observation), get_time_limit(envs.unwrapped)  # before `close`
            return ResetSample(*spaces, observation, info, time_limit, requires_normalisation, vector=vector)

    def batch(
        self, spaces: Spaces, size: int, step_cap: int | None = None, should_render: bool = False
    ) -> VectorEnvBatch:
        if size > len(self.indices):
            raise UsageError(f"env.max_instances is too low for another vector environment of size {size}.")
        envs, task, _ = self._adapt_envs(self._create_envs(size, should_render))
        try:
            check_env_count(envs.num_envs, size)
            if step_cap and self.is_for_evaluation:
                set_time_limit(envs.unwrapped, step_cap)
            return VectorEnvBatch(envs, task, spaces, step_cap)
        except BaseException:
            envs.close()
            raise

    def _get_options(self, size: int) -> dict[str, Any]:
        """The creator's arguments that do not come from the user."""
        return {"num_envs": size} if self._takes_env_count else {}

    def _create_envs(self, size: int, should_render: bool = False) -> Vector:
        index = {self._index_kwarg: self.indices[0]} if self._index_kwarg else {}
        kwargs = self._get_options(size) | copy.deepcopy(self._kwargs) | index
        if should_render and "render_mode" in _list_parameters(self._creator):
            kwargs["render_mode"] = "rgb_array"
        with explain_creation_errors([*self._kwargs, *index], bool(index)):
            envs = self._creator(**kwargs)
        if not isinstance(envs, VectorEnv):
            raise UsageError(
                f"Making the environment gave a {type(envs).__name__}. "
                "A function that takes num_envs must return a gymnasium.vector.VectorEnv."
            )
        return envs

    def _adapt_envs(self, envs: Vector) -> tuple[Vector, Vector, bool]:
        """Returns the outermost layer, the task's layer, and whether a NormalizeObservation was bypassed."""
        require_new_instance(envs)
        try:
            if not isinstance(getattr(envs, "num_envs", None), int):
                raise UsageError(f"{type(envs.unwrapped).__name__} must set the attribute num_envs to an integer.")
            envs = _replace_raw_pool(envs)
            task = find_task_layer(envs)
            for wrapper in self.wrappers:
                envs = _wrap_envs(envs, wrapper)
            requires_normalisation = bypass_normalisation(list_layers(envs))
            adapted = adapt_outputs(envs)
        except BaseException:
            envs.close()
            raise
        return adapted, adapted if task is envs else task, requires_normalisation


class PoolFactory(VectorFactory):
    uses_threads = True

    def __init__(self, task_id: str, kwargs: Mapping[str, Any], wrappers: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(partial(make_pool_env, task_id), kwargs, wrappers)

    def _get_options(self, size: int) -> dict[str, Any]:
        return {"num_envs": size, "num_threads": min(size, self.thread_count)}


def make_native_envs(spec: EnvSpec, num_envs: int, render_mode: str | None = None, **kwargs: Any) -> Vector:
    if kwargs.get("max_episode_steps") == -1:
        kwargs["max_episode_steps"] = 2**31 - 1
    if render_mode is not None:
        kwargs["render_mode"] = render_mode
    return gym.make_vec(spec, num_envs, "vector_entry_point", **kwargs)


def _replace_raw_pool(envs: Vector) -> Vector:
    *wrappers, core = list_layers(envs)
    if not is_raw_pool(core):
        return envs
    if not wrappers:
        return PoolEnv.from_pool(core)
    wrappers[-1].env = PoolEnv.from_pool(core)
    return envs


def _wrap_envs(envs: Vector, wrapper: Wrapper) -> Vector:
    function = wrapper.function
    if not (isinstance(function, type) and issubclass(function, gym.Wrapper)):
        wrapped = wrapper.wrap_env(envs)
        if isinstance(wrapped, VectorWrapper) and any(layer is envs for layer in list_layers(wrapped)):
            return wrapped
    raise UsageError(
        f"env.wrappers: {function.__name__} does not wrap a vector environment; "
        "expected a gymnasium.vector.VectorWrapper, as in gymnasium.wrappers.vector."
    )


def _check_inner_wrappers(core: Any) -> None:
    names = list_inner_wrapper_names(core)
    if "NormalizeObservation" in names and any(core.get_attr("update_running_mean")):
        raise UsageError(
            f"Each environment of the {type(core).__name__} has its own NormalizeObservation, whose statistics a "
            "loaded agent would lack. Remove it: algo.normalise_observations=true does that work."
        )
    if shaping_names := [name for name in names if "Reward" in name or "EpisodicLife" in name]:
        log.warning(
            "Scores include the effect of %s, inside the %s. For raw scores, apply a vector wrapper around it instead.",
            ", ".join(shaping_names),
            type(core).__name__,
        )
