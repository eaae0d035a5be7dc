"""Saves the attributes of an environment and its wrappers, such as statistics that persist across episodes."""

import copy
import json
import logging
import re
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from noisyrl.envs.heap import NEW, OPAQUE, ROOT, UNREADABLE, Heap, compute_checksum, list_references
from noisyrl.envs.heap_loader import HeapLoader, NotRestorable
from noisyrl.envs.wrappers import Env

log = logging.getLogger(__name__)

# References to other layers, caches, and methods that noisyrl patches.
_UNTRACKED = {"env", "step", "reset", "observation", "spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata"}
_UNTRACKED_IN_VECTOR_ENV = _UNTRACKED - {"observation"} | {"env_fns", "episode_start_times", "time_queue"}
_STATE_DICT_ROOT = "state_dict()"
_SHARED = "shared:"
_TIMESTAMP_NAME = re.compile(r"time|clock|start|began|_at$|^t0$", re.IGNORECASE)
_IMPORT_TIMES = {read_clock: read_clock() for read_clock in (time.time, time.perf_counter, time.monotonic)}
_LIBRARIES = ("gymnasium", "noisyrl", "builtins", "typing", "abc")


class AttributeTracker:
    """Saves the attributes that differ from a baseline taken just after the first reset.

    Loaded data, connections and arguments are therefore neither saved nor overwritten. Root keys are
    `INDEX:Class.attribute`. Changes to class attributes and globals are reported but not saved, because all instances
    share them.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._all_layers = {f"{index}:{type(layer).__name__}": layer for index, layer in enumerate(reversed(layers))}
        # Gymnasium's single environments depend only on seeds and actions, and some hold large tables.
        self._tracked_layers = {
            layer_key: layer
            for layer_key, layer in self._all_layers.items()
            if isinstance(layer, VectorEnv) or not type(layer).__module__.startswith("gymnasium.envs.")
        }
        self._baseline = Heap(self._list_roots(), self._all_layers)
        self._checksums = {key: compute_checksum(part) for key, part in self._baseline.parts.items()}

    @property
    def has_opaque_state(self) -> bool:
        """Whether some attribute could not be saved at the time of the baseline."""
        return _has_opaque_parts(self._baseline)

    def copy_attributes(self) -> list[dict[str, Any]]:
        """A shallow copy, fast enough for every reset."""
        return [vars(layer).copy() for layer in self._tracked_layers.values()]

    def state_dict(self, before_reset: list[dict[str, Any]] | None) -> dict[str, Any]:
        """`before_reset` is `copy_attributes()` from before the current episode; its replay needs those counters."""
        heap = self._take_snapshot()
        changed = _find_changed_parts(heap.parts, self._baseline.parts)
        owners = {key: heap.owners[key] for key in changed}
        counters = {
            f"{layer_key}.{name}": value
            for layer_key, attributes in zip(self._tracked_layers, before_reset or (), strict=False)
            for name, value in attributes.items()
            if isinstance(value, int | float | str | np.number) and f"{ROOT}{layer_key}.{name}" in heap.parts
        }
        changed_counters = _find_changed_parts(Heap(counters, {}).parts, heap.parts)
        shared = sorted({owner for owner in owners.values() if owner.startswith(_SHARED)})
        has_opaque = _has_opaque_parts(heap)
        return {
            "changed": {key: part for key, part in changed.items() if owners[key] not in shared},
            "owners": owners,
            "before_reset": {key: changed_counters[ROOT + key] for key in counters if ROOT + key in changed_counters},
            "checksums": {key: self._checksums[key] for key in changed if key in self._checksums},
            "task": self._compute_task_checksum(),
            "shared": shared,
            "is_complete": len(self._tracked_layers) == len(self._all_layers) and not has_opaque and not shared,
        }

    def load_state_dict(self, state: dict[str, Any], before_reset: bool = False) -> list[str]:
        """Return the names of the attributes that could not be restored."""
        # A different initial value implies different arguments, which take precedence.
        saved = {
            key: part
            for key, part in state["changed"].items()
            if state["checksums"].get(key) == self._checksums.get(key)
        }
        counters = {ROOT + key: part for key, part in state["before_reset"].items()} if before_reset else {}
        self._restore(self._baseline.parts | saved | counters)
        differing = _find_changed_parts(state["changed"], self._take_snapshot().parts)
        owners = {*(state["owners"][key] for key in differing), *state["shared"]}
        return sorted(owner.partition(":")[2] for owner in owners)

    def can_restore_without_replay(self, state: dict[str, Any]) -> bool:
        """After a replay diverged: whether the saved attributes alone can restore the episode."""
        current_parts = self._take_snapshot().parts
        attributes_differ = any(current_parts.get(key, ...) != part for key, part in state["changed"].items())
        return state["is_complete"] and state["task"] == self._compute_task_checksum() and attributes_differ

    def _compute_task_checksum(self) -> int:
        return compute_checksum(sorted(self._checksums[key] for key in _list_instance_parts(self._baseline)))

    def _take_snapshot(self) -> Heap:
        return Heap(self._list_roots(), self._all_layers, self._baseline)

    def _list_roots(self) -> dict[str, Any]:
        """Shared roots come first, so they own any object that an instance attribute also references."""
        layers = [layer for layer in self._tracked_layers.values() if not _has_state_dict(layer)]
        classes = dict.fromkeys(base for layer in layers for base in type(layer).__mro__)
        roots = {_SHARED + name: value for base in classes for name, value in _list_shared_values(base)}
        for layer_key, layer in self._tracked_layers.items():
            roots |= {f"{layer_key}.{name}": value for name, value in _list_state(layer).items()}
        return roots

    def _restore(self, parts: dict[str, Any]) -> None:
        current = self._take_snapshot()
        modules = [vars(sys.modules.get(type(layer).__module__, object)) for layer in self._tracked_layers.values()]
        classes = {
            name: member
            for module in modules
            for name, member in module.items()
            if isinstance(member, type) and member.__module__ == module.get("__name__")
        }
        loader = HeapLoader(parts, current, classes)
        for key, part in parts.items():
            if key.startswith((NEW, ROOT)) or self._baseline.owners.get(key, "").startswith(_SHARED):
                continue
            if current.parts.get(key) != part or any(child.startswith(NEW) for child in list_references(part)):
                with suppress(NotRestorable):  # the caller detects this from a new snapshot
                    loader.fill_object(current.objects[key], part)
        for key, part in parts.items():
            layer_key, _, name = key.removeprefix(ROOT).partition(".")
            if key.startswith(ROOT) and (layer := self._tracked_layers.get(layer_key)) is not None:
                with suppress(NotRestorable):
                    value = loader.decode_value(part, vars(layer).get(name))
                    if name == _STATE_DICT_ROOT:
                        layer.load_state_dict(value)
                    elif value is not None or part is None:  # skip a private value that is unset in this process
                        vars(layer)[name] = value


def _has_opaque_parts(heap: Heap) -> bool:
    return bool(re.search(rf'\["({OPAQUE}|{UNREADABLE}|private)"', json.dumps(_list_instance_parts(heap))))


def _list_instance_parts(heap: Heap) -> dict[str, Any]:
    return {key: part for key, part in heap.parts.items() if not heap.owners[key].startswith(_SHARED)}


def _find_changed_parts(parts: dict[str, Any], reference: dict[str, Any]) -> dict[str, Any]:
    return {key: part for key, part in parts.items() if reference.get(key, ...) != part or part == [UNREADABLE]}


def _has_state_dict(layer: Env) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _list_state(layer: Any) -> dict[str, Any]:
    if _has_state_dict(layer):
        return {_STATE_DICT_ROOT: copy.deepcopy(layer.state_dict())}  # only `load_state_dict` may modify it
    untracked = _UNTRACKED_IN_VECTOR_ENV if isinstance(layer, VectorEnv) else _UNTRACKED
    return {key: value for key, value in vars(layer).items() if not (key in untracked or _is_timestamp(key, value))}


def _is_timestamp(name: str, value: Any) -> bool:
    """Whether `value` is a timestamp taken in this process, and so not reproducible."""
    if isinstance(value, datetime):
        return value.year > 1970 and _IMPORT_TIMES[time.time] <= value.timestamp() <= time.time()
    if type(value) is not float or not _TIMESTAMP_NAME.search(name) or value.is_integer():
        return False
    return any(start <= value <= read_clock() for read_clock, start in _IMPORT_TIMES.items())


def _list_shared_values(base: type) -> Iterator[tuple[str, Any]]:
    """Class attributes and globals of user classes only: a library's globals are mostly caches."""
    file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
    if base.__module__.partition(".")[0] in _LIBRARIES or "site-packages" in file:
        return
    for name, member in vars(base).items():
        if isinstance(member, FunctionType):
            yield from ((key, member.__globals__[key]) for key in member.__code__.co_names if key in member.__globals__)
        elif not (name.startswith("__") or name in _UNTRACKED or isinstance(member, gym.Space)):
            yield f"{base.__name__}.{name}", member


def compress_json(value: Any) -> NDArray[np.uint8]:
    """Returns an array, because a checkpoint's header has a size limit."""
    return np.frombuffer(zlib.compress(json.dumps(value).encode(), 1), np.uint8)


def decompress_json(array: NDArray[np.uint8]) -> Any:
    return json.loads(zlib.decompress(array.tobytes()))


def warn_of_unrestored_state(names: Iterable[str]) -> None:
    if unique_names := sorted(set(names)):
        log.warning(
            "The resumed run is not exact, because this state of the environment cannot be restored: %s. "
            "A class can save its own with state_dict() and load_state_dict().",
            ", ".join(unique_names),
        )
