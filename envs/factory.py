"""Makes environments from an id or a function, keyword arguments and wrappers."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from noisyrl.envs.atari import AtariFactory, is_standard_atari
from noisyrl.envs.batch import EnvBatch
from noisyrl.envs.cartpole import CartPoleBatch
from noisyrl.envs.creation import Wrapper, call_first_reset, explain_creation_errors, read_spaces, require_new_instance
from noisyrl.envs.envpool_env import check_pool_task, is_pool_atari
from noisyrl.envs.episode_recorder import EpisodeRecorder
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.lookup import find_spec, is_pool_id
from noisyrl.envs.masks import MaskMethodWrapper, check_mask_is_preserved, has_mask_method
from noisyrl.envs.serial import SerialBatch
from noisyrl.envs.spaces import INTERFACE_VERSION, ResetSample, Spaces
from noisyrl.envs.vector_factory import PoolFactory, VectorFactory, make_native_envs, takes_env_count
from noisyrl.envs.wrappers import (
    Env,
    LostLifeWrapper,
    StickyActionWrapper,
    bypass_normalisation,
    disable_life_resets,
    find_task_layer,
    list_layers,
    set_time_limits,
)
from noisyrl.errors import UsageError

# Gymnasium's Acrobot causes this under NumPy 2.6, and a user cannot act on it.
warnings.filterwarnings("ignore", "np.append converted", FutureWarning, r"gymnasium\.envs\.")

_CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
_MIN_VECTOR_CARTPOLE_SIZE = 8
_USER_ENV_ID = "UserEnvironment"

Creator = Callable[..., Any] | EnvFactory  # the function returns a single, vector or tensor environment


def make_factory(
    source: str | Creator,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[Mapping[str, Any]] = (),
    index_kwarg: str | None = None,
    interface_version: int = INTERFACE_VERSION,
    backend: str = "auto",
) -> EnvFactory:
    if isinstance(source, EnvFactory):
        return source
    factory: EnvFactory
    if is_pool_id(source, backend):
        factory = _make_pool_factory(str(source), kwargs, wrappers, index_kwarg)
    else:
        spec = find_spec(source) if isinstance(source, str) else EnvSpec(_USER_ENV_ID, entry_point=source)
        if is_standard_atari(spec, kwargs, interface_version) and not wrappers and index_kwarg is None:
            if backend == "serial":
                raise UsageError(f"env.backend=serial has none of the Atari preprocessing of {spec.id}. Use auto.")
            factory = AtariFactory(spec, kwargs, uses_envpool=backend == "envpool")
        else:
            factory = _make_gym_factory(spec, kwargs, wrappers, index_kwarg, backend)
    factory.interface_version = interface_version
    return factory


def _make_pool_factory(
    task_id: str, kwargs: Mapping[str, Any], wrappers: Sequence[Mapping[str, Any]], index_kwarg: str | None
) -> EnvFactory:
    if index_kwarg is not None:
        raise UsageError("env.backend=envpool cannot pass env.index_kwarg to its environments.")
    check_pool_task(task_id, kwargs)
    if is_pool_atari(task_id):
        raise UsageError(f"env.backend=envpool: for the Atari protocol, set env.id=ALE/{task_id}, not {task_id}.")
    return PoolFactory(task_id, kwargs, wrappers)


def _make_gym_factory(
    spec: EnvSpec,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[Mapping[str, Any]],
    index_kwarg: str | None,
    backend: str,
) -> EnvFactory:
    if backend in ("native", "envpool") and str(spec.entry_point).startswith("ale_py"):
        raise UsageError(
            f"env.backend={backend} needs a standard Atari id, with no env.wrappers, env.index_kwarg or obs_type."
        )
    if backend == "envpool":
        raise UsageError("env.backend=envpool needs one of EnvPool's ids as env.id, not a user's environment.")
    single_factory = GymFactory(spec, kwargs, wrappers, index_kwarg, backend)
    if spec.id == _USER_ENV_ID:
        assert callable(spec.entry_point)
        if not takes_env_count(spec.entry_point, kwargs):
            return single_factory  # its first instance shows whether it is a vector environment of a fixed size
        _require_vector_backend(backend)
        return VectorFactory(spec.entry_point, kwargs, wrappers, index_kwarg)
    if spec.entry_point is None:
        _require_vector_backend(backend)
    elif backend != "native" or single_factory.uses_vector_cartpole(1):
        return single_factory
    if spec.vector_entry_point is None:
        raise UsageError(f"env.backend=native: {spec.id} is registered with no vector_entry_point. Use auto.")
    return VectorFactory(partial(make_native_envs, spec), kwargs, wrappers, index_kwarg)


def _require_vector_backend(backend: str) -> None:
    if backend == "serial":
        raise UsageError("env.backend=serial needs single environments, but this is a vector environment. Use auto.")


class GymFactory(EnvFactory):
    def __init__(
        self,
        spec: EnvSpec,
        kwargs: Mapping[str, Any],
        wrappers: Sequence[Mapping[str, Any]],
        index_kwarg: str | None,
        backend: str = "auto",
    ) -> None:
        self._spec, self._backend = spec, backend
        self._kwargs, self._wrappers, self._index_kwarg = dict(kwargs), list(map(Wrapper, wrappers)), index_kwarg

    def sample(self) -> ResetSample:
        created: Any = self._make_unwrapped(0, False)
        if isinstance(created, VectorEnv):
            if self._backend == "serial":
                created.close()
            _require_vector_backend(self._backend)
            return self.get_vector_factory().sample_envs(created)
        env, requires_normalisation = self._adapt_env(created, None)
        with closing(env):
            if self._backend == "native" and not self.uses_vector_cartpole(1):
                raise UsageError(f"env.backend=native needs a vector environment, not a {type(created).__name__}.")
            observation, info = call_first_reset(env)
            spaces = read_spaces(env)
            if self.interface_version > 1:
                check_mask_is_preserved(list_layers(env), info)
            time_limit = _get_time_limit(env)
            return ResetSample(*spaces, observation, info, time_limit, requires_normalisation, self.interface_version)

    def batch(self, spaces: Spaces, size: int, step_cap: int | None = None) -> EnvBatch:
        if spaces.vector is not None:
            return self.get_vector_factory().batch(spaces, size, step_cap)
        if self.uses_vector_cartpole(size):
            return CartPoleBatch(spaces, size, step_cap or self._spec.max_episode_steps or 2**31 - 1)
        return SerialBatch(lambda env_index: self.make(step_cap, self.indices[env_index]), spaces, size)

    def get_vector_factory(self) -> VectorFactory:
        """For a creator that takes no `num_envs`, and returns a vector environment."""
        assert callable(self._spec.entry_point)
        factory = VectorFactory(self._spec.entry_point, self._kwargs, (), self._index_kwarg)
        factory.wrappers = self._wrappers
        factory.indices, factory.is_for_evaluation = self.indices, self.is_for_evaluation
        return factory

    def uses_vector_cartpole(self, size: int) -> bool:
        has_kwargs = self._kwargs or self._spec.kwargs or self._index_kwarg is not None
        is_customised = has_kwargs or self._wrappers or self._spec.additional_wrappers
        is_selected = self._backend == "native" or (self._backend == "auto" and size >= _MIN_VECTOR_CARTPOLE_SIZE)
        return self._spec.entry_point == _CARTPOLE and not is_customised and is_selected

    def make(self, step_cap: int | None = None, index: int = 0, should_render: bool = False) -> Env:
        """With `should_render`, the environment's `render` returns an image."""
        return self._adapt_env(self._make_unwrapped(index, should_render), step_cap)[0]

    def _adapt_env(self, env: Env, step_cap: int | None) -> tuple[Env, bool]:
        """Returns the environment, and whether the agent must replace a bypassed NormalizeObservation."""
        require_new_instance(env)
        task = find_task_layer(env)
        try:
            for wrapper in self._wrappers:
                env = wrapper.wrap_env(env)
            layers = list_layers(env)
            if not any(layer is task for layer in layers):
                raise UsageError(
                    "env.wrappers: each must return a gymnasium.Wrapper around the environment it is given."
                )
            outer_wrappers = list(takewhile(lambda layer: layer is not task, layers))
            EpisodeRecorder(task, outer_wrappers[::-1], step_cap)
            if step_cap and self.is_for_evaluation:
                set_time_limits(layers, step_cap)
            requires_normalisation = self.interface_version > 1 and bypass_normalisation(layers)
            if disable_life_resets(layers) and not self.is_for_evaluation:
                env = LostLifeWrapper(env)
            if self._spec.namespace == "MinAtar":
                env = StickyActionWrapper(env)
            if self.interface_version > 1 and has_mask_method(layers):
                env = MaskMethodWrapper(env)
        except BaseException:
            env.close()
            raise
        return env, requires_normalisation

    def _make_unwrapped(self, index: int, should_render: bool) -> Env:
        kwargs = self._kwargs | ({self._index_kwarg: index} if self._index_kwarg else {})
        with explain_creation_errors(list(kwargs), self._index_kwarg is not None):
            return self._create_renderable(kwargs) if should_render else self._create_env(kwargs)

    def _create_renderable(self, kwargs: dict[str, Any]) -> Env:
        entry_point = self._spec.entry_point
        creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        metadata = getattr(creator, "metadata", None)  # on a wrapper's class, a property
        modes = metadata.get("render_modes") if isinstance(metadata, dict) else None
        if modes and "rgb_array" not in modes:
            raise UsageError(
                f"Cannot record the environment: metadata['render_modes'] is {modes}; expected 'rgb_array' in it."
            )
        with suppress(TypeError):  # many user classes and functions have no `render_mode` parameter
            return self._create_env(kwargs | {"render_mode": "rgb_array"})
        env = self._create_env(kwargs)
        if env.render_mode != "rgb_array":
            env.unwrapped.render_mode = "rgb_array"
        return env

    def _create_env(self, kwargs: dict[str, Any]) -> Any:
        kwargs = copy.deepcopy(kwargs)  # a constructor may mutate or retain its arguments
        if self._spec.id != _USER_ENV_ID:
            # The checker only warns, whereas a batch rejects invalid output. A batch also resets before its first step.
            return gym.make(replace(self._spec, order_enforce=False), **{"disable_env_checker": True, **kwargs})
        limit = kwargs.pop("max_episode_steps", None)
        assert callable(self._spec.entry_point)
        env = self._spec.entry_point(**kwargs)
        if isinstance(env, VectorEnv):
            if limit is not None:
                env.close()
                raise UsageError("env.kwargs.max_episode_steps cannot limit a vector environment of a fixed size.")
            return env
        if not isinstance(env, gym.Env):
            raise UsageError(
                f"Making the environment gave a {type(env).__name__}, not a gymnasium.Env or a "
                "gymnasium.vector.VectorEnv. If it is a TensorEnv, annotate the function with `-> noisyrl.TensorEnv`."
            )
        return env if limit in (None, -1) else gym.wrappers.TimeLimit(env, limit)


def _get_time_limit(env: Env) -> int | None:
    return env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else None
