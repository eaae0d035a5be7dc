"""Inspects and adapts a Gymnasium vector environment and its wrappers. `layers` is ordered outermost first."""

import copy
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from noisyrl.envs.envpool_env import NO_TIME_LIMIT, PoolEnv
from noisyrl.envs.masks import METHOD_MASK, MaskMethodWrapper, has_mask_method
from noisyrl.envs.validation import SEQUENCE_TYPES, InvalidValue, convert_rewards
from noisyrl.envs.wrappers import list_layers
from noisyrl.errors import UsageError

Vector = VectorEnv[Any, Any, Any]

_SPACE_NAMES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
_STATELESS_WRAPPER_MODULE = "gymnasium.wrappers.vector.vectorize_"  # the prefix for observations, actions and rewards


def read_autoreset_mode(envs: Vector) -> AutoresetMode:
    mode = envs.metadata.get("autoreset_mode")
    if mode is None or envs.metadata is VectorEnv.metadata:  # ALE writes its mode to that dict, which classes share
        mode = getattr(envs.unwrapped, "autoreset_mode", mode)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise UsageError(
            f"{type(envs.unwrapped).__name__} has metadata['autoreset_mode']={mode!r}; expected NEXT_STEP, SAME_STEP "
            "or DISABLED of gymnasium.vector.AutoresetMode, since the mode determines where episodes start."
        ) from None


def has_known_partial_reset(core: Vector) -> bool:
    """Whether the innermost layer is known to honour `reset_mask`. Many ignore it, and reset every environment."""
    if type(core) is AsyncVectorEnv:
        return not keeps_pending_resets(core)
    return type(core) in (SyncVectorEnv, PoolEnv)


def keeps_pending_resets(core: Vector) -> bool:
    """Without shared memory, AsyncVectorEnv resets after an episode's end even if `reset` was called in between."""
    is_unshared = isinstance(core, AsyncVectorEnv) and not core.shared_memory
    return is_unshared and read_autoreset_mode(core) is AutoresetMode.NEXT_STEP


def supports_partial_reset(layers: Sequence[Vector]) -> bool:
    """A wrapper with state, such as NormalizeReward, would clear that of every environment."""
    if read_autoreset_mode(layers[0]) is AutoresetMode.DISABLED:
        return True
    wrappers = [layer for layer in layers[:-1] if not isinstance(layer, _MaskMethodVectorWrapper)]
    are_stateless = all(type(layer).__module__.startswith(_STATELESS_WRAPPER_MODULE) for layer in wrappers)
    return are_stateless and has_known_partial_reset(layers[-1])


def has_reset_steps(layers: Sequence[Vector]) -> bool:
    return read_autoreset_mode(layers[0]) is AutoresetMode.NEXT_STEP and not supports_partial_reset(layers)


def get_time_limit(core: Any) -> int | None:
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        return max(core.get_attr("_max_episode_steps")) if _have_attribute(core, "_max_episode_steps") else None
    limit = getattr(core, "max_episode_steps", None)
    return limit if isinstance(limit, int) and 0 < limit < NO_TIME_LIMIT else None


def set_time_limit(core: Any, step_count: int) -> None:
    """Replaces the limit that `get_time_limit` finds."""
    if get_time_limit(core) is None:
        return
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        core.set_attr("_max_episode_steps", step_count)
    elif "max_episode_steps" in vars(core) or not isinstance(type(core).max_episode_steps, property):
        core.max_episode_steps = step_count


def seed_spaces(layers: Sequence[Vector], seed: int) -> None:
    """`batch_space` seeds them from entropy, which would make the attributes of each instance differ."""
    for layer, name in itertools.product(layers, _SPACE_NAMES):
        if isinstance(space := getattr(layer, name, None), gym.Space):
            space.seed(seed)


def list_inner_wrapper_names(core: Vector) -> list[str]:
    """Returns the class names of the wrappers of each single environment, which may be in other processes."""
    if not isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        return []
    return re.findall(r"<(\w+)(?=<)", core.call("__str__")[0])


def adapt_outputs(envs: Vector) -> Vector:
    """Adds the result of any `action_masks()` to `info`, and protects final observations from being overwritten."""
    layers = list_layers(envs)
    core = layers[-1]
    if isinstance(core, SyncVectorEnv):
        if read_autoreset_mode(core) is AutoresetMode.SAME_STEP:
            core.envs = list(map(_FinalOutputCopier, core.envs))
        if has_mask_method(list_layers(core.envs[0])) and not has_mask_method(layers):
            core.envs = list(map(MaskMethodWrapper, core.envs))
    if has_mask_method(layers) or (isinstance(core, AsyncVectorEnv) and _have_attribute(core, "action_masks")):
        return _MaskMethodVectorWrapper(envs)
    return envs


def _have_attribute(core: Any, name: str) -> bool:
    return all(core.call("has_wrapper_attr", name))


class _FinalOutputCopier(gym.Wrapper[Any, Any, Any, Any]):
    """Same-step autoreset keeps a reference to the final observation, whose buffer `reset` may reuse."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


class _MaskMethodVectorWrapper(VectorWrapper[Any, Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._add_masks(self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> Any:
        return self._add_masks(self.env.step(actions))

    def _add_masks(self, result: Any) -> Any:
        if not (isinstance(result, SEQUENCE_TYPES) and result and isinstance(result[-1], Mapping)):
            return result
        owner = next((layer for layer in list_layers(self.env) if has_mask_method([layer])), None)
        if owner is None:
            masks: Any = np.fromiter(self.env.unwrapped.call("action_masks"), np.object_)  # type: ignore[attr-defined]
        else:
            masks = masks() if callable(masks := owner.action_masks) else masks
        return *result[:-1], {**result[-1], METHOD_MASK: masks}


class RawRewardRecorder:
    """Sums the rewards of the layer `task`, before outer wrappers transform them. It replaces that layer's `step`."""

    def __init__(self, task: Vector) -> None:
        self._step, self._env_count = task.step, task.num_envs
        self._total: Any = 0.0
        task.step = self.record_step  # type: ignore[method-assign]

    def record_step(self, actions: Any) -> Any:
        result = self._step(actions)
        try:
            if self._total is not None:
                self._total = self._total + convert_rewards(result[1], self._env_count).astype(float)
        except (InvalidValue, TypeError, LookupError):  # such as a vector of rewards, which a wrapper reduces
            self._total = None
        return result

    def pop_total(self, default: Any) -> Any:
        """Returns the sum since the last call, or `default` if the rewards were not one number per environment."""
        total, self._total = self._total, 0.0
        return default if total is None else total
