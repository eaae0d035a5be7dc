"""Inspects and adapts user wrappers, without inserting a noisyrl wrapper inside them."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorObservationWrapper, VectorRewardWrapper
from gymnasium.wrappers import vector

from noisyrl.errors import UsageError

Env = gym.Env[Any, Any]

_REWARD_WRAPPERS = gym.RewardWrapper, gym.wrappers.NormalizeReward, VectorRewardWrapper, vector.NormalizeReward
_NORMALISERS = gym.wrappers.NormalizeObservation, vector.NormalizeObservation
_OBSERVATION_WRAPPERS = gym.ObservationWrapper, VectorObservationWrapper
_FLATTENERS = gym.wrappers.FlattenObservation, vector.FlattenObservation


def list_layers(env: Any) -> list[Any]:
    """Return `env` and every environment that it wraps, outermost first. It may be a vector environment."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def find_task_layer[Layer](env: Layer) -> Layer:
    """Return the outermost layer inside all reward-shaping and episodic-life wrappers."""
    training_wrappers = [
        layer
        for layer in list_layers(env)[:-1]
        if isinstance(layer, _REWARD_WRAPPERS) or "EpisodicLife" in type(layer).__name__
    ]
    return list_layers(training_wrappers[-1])[1] if training_wrappers else env


def set_time_limits(layers: Sequence[Env], step_count: int) -> None:
    for layer in layers:
        if isinstance(layer, gym.wrappers.TimeLimit):
            layer._max_episode_steps = step_count


def bypass_normalisation(layers: Sequence[Any]) -> bool:
    """Disable NormalizeObservation and return whether it was present. The agent normalises and saves the statistics."""
    found = [isinstance(layer, _NORMALISERS) and layer.update_running_mean for layer in layers]
    if not any(found):
        return False
    innermost = len(found) - 1 - found[::-1].index(True)
    for layer, is_normaliser in zip(layers[: innermost + 1], found, strict=False):
        if is_normaliser or _is_clipping(layer):
            setattr(layer, _get_transform_name(layer), _identity)
        elif isinstance(layer, _OBSERVATION_WRAPPERS) and not isinstance(layer, _FLATTENERS):
            raise UsageError(
                f"{type(layer).__name__} transforms the output of an inner NormalizeObservation, so a loaded "
                "agent could not apply the statistics. Apply NormalizeObservation last."
            )
    return True


def _identity(observation: Any) -> Any:
    return observation


def _get_transform_name(layer: Any) -> str:
    return "observations" if isinstance(layer, VectorObservationWrapper) else "observation"


def _is_clipping(layer: Any) -> bool:
    """The agent clips after standardising; clipping raw observations would destroy most of their range."""
    is_transform = type(layer) in (gym.wrappers.TransformObservation, vector.TransformObservation)
    if not is_transform or not layer.env.observation_space.shape:
        return False
    transform = getattr(layer, _get_transform_name(layer))
    ones: Any = np.ones(layer.env.observation_space.shape, np.float32)
    bound = float(np.max(transform(1e6 * ones)))
    return all(np.array_equal(transform(x * ones), np.clip(x * ones, -bound, bound)) for x in (-1e6, -1, 0.5))


def disable_life_resets(layers: Sequence[Env]) -> bool:
    """Clear `terminal_on_life_loss`, after which a reset restarts the emulator. Return whether it was set."""
    found = [layer for layer in layers if isinstance(layer, gym.wrappers.AtariPreprocessing)]
    was_enabled = any(layer.terminal_on_life_loss for layer in found)
    for layer in found:
        layer.terminal_on_life_loss = False
    return was_enabled


class LostLifeWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Terminates the episode at each lost Atari life; `reset` then continues without resetting the emulator."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._lives = 0
        self._next_start: tuple[Any, dict[str, Any]] | None = None

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        lives, self._lives = self._lives, self._count_lives()
        has_lost_life = self._lives < lives and not (terminated or truncated)
        self._next_start = (observation, info) if has_lost_life else None
        return observation, reward, terminated or has_lost_life, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result, self._next_start = self._next_start or self.env.reset(seed=seed, options=options), None
        self._lives = self._count_lives()
        return result

    def _count_lives(self) -> int:
        return self.env.get_wrapper_attr("ale").lives()


class StickyActionWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Clears MinAtar's sticky action on reset, so that an episode depends only on its seed."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.env.get_wrapper_attr("game").last_action = 0
        return self.env.reset(seed=seed, options=options)
