"""The identity of a run: its settings, its code hashes and the version of noisyrl. Imports no torch."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from noisyrl.framework.config.fields import iterate_settings
from noisyrl.framework.config.keys import MAPPING_KEYS, is_under
from noisyrl.framework.config.kwargs import seal_settings, strip_tags
from noisyrl.framework.config.schema import Config
from noisyrl.framework.user_code.plugins import get_module_name

Settings = dict[str, Any]  # by dotted key, with `code.MODULE`, `version.noisyrl` and `before_step_N.KEY`

SCRIPT = "script"  # the module name for definitions in a script or notebook, and for an anonymous `env=`
SCRIPT_ENV = "script_env"  # the subset of those that defines the environment
SYNTAX_HASH_PREFIX = "ast-"  # of those two hashes; the first release hashed bytecode, with no prefix
ABSENT = "-"
PROVENANCE_PREFIXES = ("code.", "version.")
HISTORY_PREFIX = "before_step_"
_MAX_LISTED_CHANGES = 5
_IGNORED_KEYS = (
    *("train.seed", "checkpoint", "recorders", "recorder_kwargs", "plugins"),
    *("runtime.address", "runtime.hang_seconds", "runtime.max_restarts"),
)
# Stored grids predate these keys, so each is part of an identity only when it differs from the value that they had.
_LATER_KEYS: dict[str, Any] = {
    "env.backend": "auto",
    "env.action_layout": "auto",
    "train.iteration": "auto",
    "eval.env.wrappers": None,
    "callbacks": [],
    "algo.target_kl": None,
    "algo.policy_sigma_factor": 1.0,
    "algo.encoder": "plain",
    "algo.recurrent": None,
    "algo.discrete_entropy": 0.2,
    "algo.munchausen": False,
    "algo.adam_beta1": 0.9,
    "algo.adam_epsilon": 1e-8,
    "algo.priority_beta_end": 1.0,
    "algo.epsilon_with_noise": False,
}


@dataclass(frozen=True)
class Sources:
    """The files behind a run's code hashes. Not part of the run's identity."""

    files: dict[str, str] = field(default_factory=dict)  # by module
    of_env: list[str] = field(default_factory=list)  # the modules that make up the environment

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Sources":
        files = {name: str(file) for name, file in stored["files"].items()}
        return cls(files, list(map(str, stored["of_env"])))

    def get_display_name(self, key: str) -> str:
        """Returns the display name of `key`: `rules.py` for `code.rules`."""
        return self.files.get(key.removeprefix("code."), key) if key.startswith("code.") else key


def extract_settings(values: Mapping[str, Any], hashes: Mapping[str, str], version: str) -> Settings:
    """`values` is a stored config, which omits keys with no effect. Outside `algo`, those take their defaults."""
    relevant = {
        key: value for key, value in (_get_defaults() | dict(values)).items() if not is_under(key, *_IGNORED_KEYS)
    }
    for key in MAPPING_KEYS:
        relevant.pop(key, None)  # present only when empty; otherwise each entry is a separate key
    for key, earlier_value in _LATER_KEYS.items():
        if key in relevant and relevant[key] == earlier_value:
            del relevant[key]
    code = {get_module_name(plugin): "unknown" for plugin in values.get("plugins", ())} | dict(hashes)
    settings = relevant | convert_hashes_to_settings(code) | {"version.noisyrl": version}
    return json.loads(json.dumps(settings, default=str))


def convert_hashes_to_settings(hashes: Mapping[str, str]) -> Settings:
    return {f"code.{name}": str(digest)[:12] for name, digest in sorted(hashes.items())}


def find_bytecode_hashes(settings: Settings) -> Settings:
    """Returns the script hashes from the first release, which cannot be compared with syntax tree hashes."""
    hashes = {key: settings[key] for key in (f"code.{SCRIPT}", f"code.{SCRIPT_ENV}") if key in settings}
    return {key: digest for key, digest in hashes.items() if not str(digest).startswith(SYNTAX_HASH_PREFIX)}


def extract_history(changes: Iterable[Mapping[str, Any]]) -> Settings:
    """Returns the values that a run had before each resume that changed them."""
    return {
        f"{HISTORY_PREFIX}{change['step']}.{key}": value
        for change in changes
        for key, value in seal_settings(change["was"]).items()
    }


@cache
def _get_defaults() -> dict[str, Any]:
    return {entry.key: entry.value for entry in iterate_settings(Config()) if not entry.key.startswith("algo.")}


def is_task_key(key: str) -> bool:
    """Wrappers and frame stacks belong to the agent, since reported returns always use raw rewards."""
    return is_under(key, "env.id", "env.kwargs", "eval.env.kwargs")


def compute_fingerprint(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def find_differing_keys(*group: Settings) -> list[str]:
    keys = dict.fromkeys(key for settings in group for key in settings)
    return [key for key in keys if len({compute_fingerprint(settings.get(key, ABSENT)) for settings in group}) > 1]


def describe_changes(previous: Settings, current: Settings, sources: Sources) -> str:
    def describe_change(key: str) -> str:
        name = sources.get_display_name(key)
        if name != key and key in previous:
            return f"{name} has changed"
        return f"{name} was {format_setting(previous, key)} and is now {format_setting(current, key)}"

    changes = list(dict.fromkeys(map(describe_change, find_differing_keys(previous, current))))
    suffix = f"; and {len(changes) - _MAX_LISTED_CHANGES} more" if len(changes) > _MAX_LISTED_CHANGES else ""
    return "; ".join(changes[:_MAX_LISTED_CHANGES]) + suffix


def format_value(value: Any) -> str:
    value = strip_tags(value)
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def format_setting(settings: Settings, key: str) -> str:
    return format_value(settings.get(key, ABSENT))


def format_qualified_name(name: str, values: Mapping[str, Any]) -> str:
    """As in `dqn lr=0.001 hidden=[64,64]`."""
    abbreviated = {key.removeprefix("algo.").removeprefix("env.kwargs."): value for key, value in values.items()}
    return " ".join([name, *(f"{key}={format_value(value)}" for key, value in abbreviated.items())])
