"""Converts stored data from format version 1 as it is read. The files stay as they are."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

FORMAT_VERSION = 2

Tree = dict[str, Any]

_ENV_KEYS = {"carts": "cart_states", "begun": "reset_count", "seed_lines": "seed_progressions"}
# By the path of a mapping, from the name of its part. `*` matches each item of a list or mapping.
_RENAMED_KEYS = {
    "grid.groups.*": {"folder": "directory_name"},
    "weights.spaces.observation.*": {"peak": "max_value"},
    "training.best.spaces.observation.*": {"peak": "max_value"},
    "training.trainer.noise_probe": {"due": "due_step", "kept": "slices"},
    "training": {"go_back": "should_roll_back"},
    "training.trainer": {"engine_elsewhere": "worker_engine_name"},
    "training.trainer.lag": {"fragments": "fragment_count", "most": "maximum"},
    "training.collectors.*.*.collector.envs": _ENV_KEYS,
    "training.evaluator.envs": _ENV_KEYS,
    "replay": {"waiting": "pending"},
    "replay.ring": {"walk": "transition_fields", "columns": "actions_and_extras"},
}


def migrate_part(part: str, tree: Tree, version: int) -> Tree:
    """`part` is that of a checkpoint, or "grid". Keys that a plugin has added are left as they are."""
    if version == FORMAT_VERSION:
        return tree
    root = {part: tree}
    for path, new_keys in _RENAMED_KEYS.items():
        for mapping in _find_mappings(root, path):
            mapping |= {new: mapping.pop(old) for old, new in new_keys.items() if old in mapping}
    for collector in _find_mappings(root, "training.collectors.*.*.collector", key="starting"):
        collector["is_first"] = np.isin(np.arange(len(collector["streams"])), collector.pop("starting"))
    for path in ("weights", "training.best", "training.trainer.exploration"):
        for normaliser in _find_mappings(root, f"{path}.normaliser", key="sums"):
            _split_normaliser(normaliser)
    for replay in _find_mappings(root, "replay", key="ring"):
        _split_replay(replay)
    return tree


def _split_normaliser(state: Tree) -> None:
    """Version 1 has no largest reward, so the largest return is the estimate of it."""
    state["moments"] = [{"sums": sums.reshape(3, -1), "summed_steps": state["count"]} for sums in state.pop("sums")]
    state["scaler"] = dict.fromkeys(("max_return", "max_reward"), state.pop("largest_return"))


def _split_replay(state: Tree) -> None:
    sampler_keys = {"generator": "generator", "weights": "weights", "highest": "max_weight"}
    state["storage"] = state.pop("ring")
    state["sampler"] = {new: state.pop(old) for old, new in sampler_keys.items() if old in state}
    state["schedule"] = {"step_count": state.pop("steps"), "update_count": state.pop("batches_given")}
    state["prefetched_batches"] = state.pop("stock")


def _find_mappings(root: Tree, path: str, key: str | None = None) -> list[Tree]:
    """Returns the mappings at `path`, or those of them that have `key`."""
    return [
        node
        for node in _iterate_nodes(root, path.split("."))
        if isinstance(node, dict) and (key is None or key in node)
    ]


def _iterate_nodes(node: Any, path: Sequence[str]) -> Iterator[Any]:
    if not path:
        yield node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            if path[0] in ("*", name):
                yield from _iterate_nodes(child, path[1:])
