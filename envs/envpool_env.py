"""Presents EnvPool as a Gymnasium vector environment with seeded and partial resets."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from noisyrl.errors import UsageError, suggest_name
from noisyrl.extras import require_extra

NO_TIME_LIMIT = 2**31 - 1
_RESERVED_OPTIONS = {"num_envs", "batch_size", "seed", "env_seed", "gym_reset_return_info", "max_num_players"}
_ATARI_OPTION_NAMES = {
    "frameskip": "frame_skip",
    "grayscale": "gray_scale",
    **{name: name for name in ("img_height", "img_width", "repeat_action_probability", "noop_max")},
    **{name: name for name in ("use_fire_reset", "full_action_space", "num_threads")},
}


class PoolEnv(VectorEnv[Any, Any, Any]):
    """EnvPool takes seeds only when it is created, so a seeded reset creates a new pool.

    Its partial reset returns only the rows that were reset, so this keeps the others from the last call.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"]}

    def __init__(self, pool_class: type, pool_spec: Any, render_mode: str | None = None) -> None:
        self._pool_class, self._spec_class, self._config = pool_class, type(pool_spec), pool_spec.config
        self.num_envs, self.render_mode = self._config.num_envs, render_mode
        if self._config.batch_size not in (0, self.num_envs) or self._config.max_num_players > 1:
            raise UsageError(
                f"EnvPool has batch_size={self._config.batch_size} and max_num_players={self._config.max_num_players}; "
                f"expected {self.num_envs} and 1. Asynchronous and multi-player pools are not supported."
            )
        with _ignore_precision_warnings():
            self.single_observation_space = pool_spec.gymnasium_observation_space
            self.single_action_space = pool_spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.max_episode_steps: int = self._config.max_episode_steps  # takes effect at the next seeded reset
        self._pool: Any = None
        self._output: Any = None  # the latest observations and info

    @classmethod
    def from_pool(cls, pool: Any) -> "PoolEnv":
        """Closes `pool`."""
        pool.close()
        return PoolEnv(type(pool), pool.spec, pool.render_mode)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            rows = np.flatnonzero(options["reset_mask"])
            self._output = _merge_rows(self._output, rows, self._pool.reset(rows))
            return self._output
        if seed is not None or self._pool is None:
            self._open_pool(np.arange(self.num_envs) + (seed or 0) if np.ndim(seed) == 0 else seed)
        with _ignore_precision_warnings():
            self._output = self._pool.reset()
        return self._output

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = self._pool.step(actions)
        del info["env_id"], info["players"]  # constant, and a partial reset would have to merge them
        self._output = observation, info
        return observation, reward, terminated, truncated, info

    def render_env(self, env_index: int) -> NDArray[np.uint8]:
        self._pool._render_mode = "rgb_array"
        return self._pool.render([env_index])[0]

    def close_extras(self, **kwargs: Any) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None  # its destructor stops the threads

    def _open_pool(self, seeds: NDArray[Any]) -> None:
        self.close_extras()
        config = self._config._replace(env_seed=seeds.tolist(), max_episode_steps=self.max_episode_steps)
        self._pool = self._pool_class(self._spec_class(config))


class AtariPoolEnv(PoolEnv):
    """Takes the options of ale-py's vector environment, and returns its layout of frames: [env, 1, height, width]."""

    def __init__(self, options: Mapping[str, Any], num_envs: int) -> None:
        if not options["maxpool"] or options["noop_max"] < 1 or options["frameskip"] < 2:
            raise UsageError("env.backend=envpool needs env.kwargs with maxpool=true, noop_max >= 1, frameskip >= 2.")
        pool_options = {pool_name: options[name] for name, pool_name in _ATARI_OPTION_NAMES.items()}
        pool_options["max_episode_steps"] = options["max_num_frames_per_episode"] // options["frameskip"]
        pool_options |= {"stack_num": 1, "reward_clip": False, "episodic_life": False, "num_envs": num_envs}
        task_id = f"{options['game'].title().replace('_', '')}-v5"
        check_pool_task(task_id, {})
        super().__init__(*_find_pool(task_id, pool_options))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        frames, info = super().reset(seed=seed, options=options)
        return self._convert_layout(frames), info

    def step(self, actions: Any) -> Any:
        frames, *others = super().step(actions)
        return self._convert_layout(frames), *others

    def _convert_layout(self, frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return frames if self._config.gray_scale else np.moveaxis(frames, 1, -1)[:, None]


def is_raw_pool(env: Any) -> bool:
    return any(base.__name__ == "GymnasiumEnvPoolMixin" for base in type(env).__mro__)


def check_pool_task(task_id: str, kwargs: Mapping[str, Any]) -> None:
    require_extra("env.backend=envpool", "envpool", "envpool")
    import envpool

    if task_id not in (task_ids := envpool.list_all_envs()):
        hint = suggest_name(task_id, task_ids)
        hint = hint if hint.startswith("Did") else "See envpool.list_all_envs()."
        raise UsageError(f"env.backend=envpool: EnvPool has no environment '{task_id}'. {hint}")
    options = set(_find_pool(task_id, {})[1].config._fields) - _RESERVED_OPTIONS if kwargs else set()
    for name in kwargs.keys() - options:
        raise UsageError(f"env.kwargs: EnvPool's {task_id} has no option '{name}'. {suggest_name(name, options)}")


def is_pool_atari(task_id: str) -> bool:
    from envpool.registration import registry

    return registry.specs[task_id][0] == "envpool.atari"


def make_pool_env(task_id: str, num_envs: int, render_mode: str | None = None, **options: Any) -> PoolEnv:
    if options.get("max_episode_steps") == -1:
        options["max_episode_steps"] = NO_TIME_LIMIT
    return PoolEnv(*_find_pool(task_id, options | {"num_envs": num_envs}), render_mode)


def _find_pool(task_id: str, options: Mapping[str, Any]) -> tuple[type, Any]:
    """Returns the class and the spec of a pool, and creates no environment."""
    import envpool
    from envpool.registration import registry

    module_name, class_name = registry.envpools[task_id]["gymnasium"]
    return getattr(import_module(module_name), class_name), envpool.make_spec(task_id, **options)


def _merge_rows(whole: Any, rows: NDArray[Any], part: Any) -> Any:
    """Returns a copy of `whole`, which is nested tuples and dicts of arrays, with `part` in `rows`."""
    if isinstance(whole, dict):
        return {key: _merge_rows(value, rows, part[key]) for key, value in whole.items()}
    if isinstance(whole, tuple):
        return tuple(_merge_rows(value, rows, item) for value, item in zip(whole, part, strict=True))
    merged = whole.copy()
    merged[rows] = part
    return merged


@contextmanager
def _ignore_precision_warnings() -> Iterator[None]:
    """EnvPool gives float64 bounds to float32 spaces."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered", UserWarning)
        yield
