"""Tracks a run's code hashes, and the settings that changed between its training sessions."""

import json
import logging
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from noisyrl.framework.config.keys import find_mapping_key, is_under
from noisyrl.framework.config.kwargs import seal_settings
from noisyrl.framework.config.layers import make_override_layer
from noisyrl.framework.config.parsing import parse_yaml
from noisyrl.framework.config.resolve import to_yaml
from noisyrl.framework.config.schema import Config
from noisyrl.framework.launch.assembly import LoadedCheckpoint
from noisyrl.framework.runs.code import INIT_FROM
from noisyrl.framework.runs.identity import (
    ABSENT,
    PROVENANCE_PREFIXES,
    Settings,
    Sources,
    extract_settings,
    find_differing_keys,
)

log = logging.getLogger(__name__)

_STOP_CONDITION_KEYS = ("train.total_steps", "train.stop_at_return")


class Provenance:
    """Each item of `changes` has the `step` of a resume, and the previous values of the changed settings in `was`."""

    def __init__(self, hashes: dict[str, str], sources: Sources, checkpoint: LoadedCheckpoint | None) -> None:
        self._sources = sources
        self._step = checkpoint.weights["step"] if checkpoint else 0
        self._is_replay_dropped = checkpoint is not None and checkpoint.replay is None
        self._stored = json.loads(checkpoint.training["provenance"]) if checkpoint else {}
        self.hashes = dict(hashes)
        if checkpoint:  # keep the stored hash: the train.init_from run may have been deleted
            self.hashes.pop(INIT_FROM, None)
            self.hashes |= {name: digest for name, digest in self._stored["code_hashes"].items() if name == INIT_FROM}
        # Version 0.1.0 stored literal secrets.
        self.changes = [change | {"was": seal_settings(change["was"])} for change in self._stored.get("changes", [])]
        self._stored_settings = seal_settings(self._stored.get("settings", {}))
        self._settings: Settings = {}

    def record_config(self, values: dict[str, Any]) -> None:
        """Records this session's config `values`, and how they differ from the checkpoint's."""
        self._settings = new = _extract_comparable_settings(values, self.hashes)
        if not self._stored:
            return
        old = self._stored_settings
        if code_keys := [key for key in find_differing_keys(old, new) if key.startswith("code.")]:
            names = dict.fromkeys(map(self._sources.get_display_name, code_keys))
            log.warning("The code of %s has changed since this run was saved.", ", ".join(names))
        if self.changes and self.changes[-1]["step"] == self._step:  # no step was taken with those settings
            old = old | self.changes.pop()["was"]
        if keys := [key for key in find_differing_keys(old, new) if self._affects_result(key, old, new)]:
            self.changes.append({"step": self._step, "was": {key: old.get(key, ABSENT) for key in keys}})

    def find_changed_keys(self, config: Config) -> list[str]:
        """Returns the settings and code hashes that differ between `config` and the resumed checkpoint."""
        values = make_override_layer(parse_yaml(to_yaml(config).encode(), "The resolved config")).values
        return find_differing_keys(self._stored_settings, _extract_comparable_settings(values, self.hashes))

    def defines_environment(self, key: str) -> bool:
        code_keys = [f"code.{name}" for name in self._sources.of_env]
        return is_under(key, "env.id", "env.kwargs", "env.wrappers", "eval.env") or key in code_keys

    def to_dict(self) -> dict[str, Any]:
        return {"code_hashes": self.hashes, "code_sources": asdict(self._sources), "changes": self.changes}

    def to_json(self) -> str:
        """Stored in the checkpoint header, which can be read without torch."""
        return json.dumps(self.to_dict() | {"settings": self._settings, "versions": {"noisyrl": version("noisyrl")}})

    def _affects_result(self, key: str, old: Settings, new: Settings) -> bool:
        if key.startswith(PROVENANCE_PREFIXES):  # even at step 0, since it determined the initial weights
            return True
        is_comparable = find_mapping_key(key) or is_under(key, "eval.env") or (key in old and key in new)
        if not (self._step and is_comparable):
            return False
        if key == "train.stop_at_return" and new[key] is not None:  # it might have stopped the run earlier
            return True
        return key not in _STOP_CONDITION_KEYS or self._did_stop_affect_training(old)

    def _did_stop_affect_training(self, old: Settings) -> bool:
        """Whether finishing dropped the replay, truncated a rollout or added an evaluation."""
        interval, total_steps = old["eval.every_steps"], old["train.total_steps"]
        is_extra_evaluation = bool(old["eval.episodes"] and (not interval or total_steps % interval))
        is_mid_rollout = bool(self._step % (old["algo.rollout_steps"] * old["env.num_envs"]))
        return self._is_replay_dropped or (self._step >= total_steps and (is_extra_evaluation or is_mid_rollout))


def _extract_comparable_settings(values: dict[str, Any], hashes: dict[str, str]) -> Settings:
    settings = extract_settings(values, hashes, version("noisyrl"))
    settings["train.schedule_steps"] = settings["train.schedule_steps"] or settings["train.total_steps"]
    del settings["train.init_from"]  # a path, which differs between cluster nodes
    return settings
