"""Resolves environment ids and wrapper names, and imports the optional packages that they require."""

import importlib
import re
from collections.abc import Callable

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from noisyrl.envs.wrappers import Env
from noisyrl.errors import UsageError, suggest_name
from noisyrl.extras import require_extra

_ATARI_ID = r"ALE/.*|.*NoFrameskip-v\d"
# (id pattern, extra, module)
_EXTRAS = [
    (_ATARI_ID, "atari", "ale_py"),
    (r"MinAtar/.*", "minatar", "minatar.gym"),
    (r"(MiniGrid|BabyAI)-.*", "minigrid", "minigrid"),
    (r"(LunarLander|BipedalWalker|CarRacing).*", "box2d", "Box2D"),
]


def find_spec(env_id: str, backend: str = "auto") -> EnvSpec:
    """`env_id` is a registered id, `module:id` where importing the module registers it, or `module:Class`."""
    if is_pool_id(env_id, backend):
        return EnvSpec("EnvPool")
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        module = _import_module(module_name, "env.id")
        creator = getattr(module, name, None)
        if callable(creator):
            return EnvSpec("UserEnvironment", entry_point=creator)
    _load_extra(name)
    versions = [spec for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        hint = suggest_name(name, [*gym.registry, *(dir(module) if module_name else ())])
        if not hint.startswith("Did"):
            usage = "Expected a Gymnasium id, such as CartPole-v1, MinAtar/Asterix-v1 or ALE/Pong-v5, or file.py:Class."
            hint = f"{module_name} has no '{name}'." if module_name else usage
        raise UsageError(f"Unknown environment '{env_id}'. {hint}")
    return max(versions, key=lambda spec: spec.version or 0)


def is_pool_id(source: object, backend: str) -> bool:
    """Whether `source` is looked up among EnvPool's ids. An Atari game keeps Gymnasium's, which sets its protocol."""
    return (
        backend == "envpool" and isinstance(source, str) and not re.fullmatch(f"{_ATARI_ID}|noisyrl/.*|.*:.*", source)
    )


def find_wrapper(name: str) -> Callable[..., Env]:
    module_name, _, attribute = name.rpartition(":")
    if not module_name:
        raise UsageError(f"env.wrappers: '{name}' must have the form module:Class.")
    wrapper = getattr(_import_module(module_name, "env.wrappers"), attribute, None)
    if not callable(wrapper):
        raise UsageError(f"env.wrappers: module '{module_name}' has no wrapper '{attribute}'.")
    return wrapper


def _load_extra(env_id: str) -> None:
    for pattern, extra, module_name in _EXTRAS:
        if not re.fullmatch(pattern, env_id):
            continue
        require_extra(env_id, extra, module_name)
        if extra == "minatar" and "MinAtar/Breakout-v1" not in gym.registry:
            importlib.import_module(module_name).register_envs()


def _import_module(module_name: str, key: str) -> object:
    try:
        return importlib.import_module(module_name)
    except (ImportError, TypeError) as error:
        raise UsageError(f"{key}: cannot import '{module_name}': {error}. List its file under `plugins`.") from None
