"""Restores live objects to the state of a saved `Heap`."""

import base64
import collections
import copy
import json
import random
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from noisyrl.envs.heap import CONSTANT, NEW, OPAQUE, SEQUENCES, UNREADABLE, Encoded, Heap, list_references

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float, collections.Counter)}
_CONTAINERS |= {kind.__name__: kind for kind in (collections.OrderedDict, collections.defaultdict)}


class NotRestorable(Exception):
    """The saved value cannot be reconstructed in this process."""


class HeapLoader:
    """Modifies only baseline objects in place, each with its own saved contents.

    Other objects are reused if `current` has an equal one at the same path, and otherwise created. Only the user's
    `classes` and classes with an instance in `current` are instantiated.
    """

    def __init__(self, nodes: Mapping[str, Encoded], current: Heap, classes: Mapping[str, type]) -> None:
        self._nodes, self._current, self._classes = nodes, current, classes
        self._instances_by_class = {type(value).__name__: value for value in current.objects.values()}
        self._resolved: dict[str, Any] = {}

    def decode_value(self, encoded: Encoded, current: Any = None) -> Any:
        match encoded:
            case ["ref", key]:
                return self._resolve_reference(key)
            case ["float", text]:
                return float.fromhex(text)
            case ["scalar", *array]:
                return _decode_array(*array)[()]
            case ["tuple" | "frozenset" as kind, items]:
                return (tuple if kind == "tuple" else frozenset)(map(self.decode_value, items))
            case ["enum", class_name, name]:
                kind = type(current) if type(current).__name__ == class_name else self._classes.get(class_name)
                if not (kind and issubclass(kind, Enum) and name in kind.__members__):
                    raise NotRestorable
                return kind[name]
            case ["private", _]:
                return current
        return encoded

    def fill_object(self, target: Any, node: Encoded, previous: Any = None) -> None:
        """Private values are taken from `previous`, which defaults to `target`."""
        match node:
            case ["array", *array] if [target.dtype.str, list(target.shape)] == array[:2] and target.flags.writeable:
                target[...] = _decode_array(*array)
            case ["tensor", *array] if list(target.shape) == array[1]:
                target.detach().copy_(target.new_tensor(_decode_array(*array)))
            case ["generator", state, _]:
                _set_generator_state(target, json.loads(state))
            case ["dict" | "object" as kind, keys, values, *_]:
                mapping, previous_mapping = (
                    obj if kind == "dict" else getattr(obj, "__dict__", {}) for obj in (target, previous or target)
                )
                names = list(map(self.decode_value, keys))
                pairs = zip(names, values, strict=True)
                items = [(name, self.decode_value(value, previous_mapping.get(name))) for name, value in pairs]
                mapping.clear()
                for name, value in items:  # a Counter's `update` would add
                    mapping[name] = value
            case [kind, items, *_] if kind in SEQUENCES:
                values = list(map(self.decode_value, items))
                target.clear()
                (target.update if kind == "set" else target.extend)(values)
            case ["view", *_]:
                pass  # restored through its base array
            case _:
                raise NotRestorable

    def _resolve_reference(self, key: str) -> Any:
        if key not in self._resolved:
            node = self._nodes.get(key)
            if self._is_reusable(key, set()) or node is None or node[0] in (OPAQUE, UNREADABLE, CONSTANT):
                if key not in self._current.objects:
                    raise NotRestorable
                self._resolved[key] = self._current.objects[key]
            else:
                self._create_object(key, node)
        return self._resolved[key]

    def _is_reusable(self, key: str, visited: set[str]) -> bool:
        if not key.startswith(NEW) or key in visited:
            return True
        visited.add(key)
        node = self._nodes.get(key)
        is_unchanged = node == self._current.parts.get(key)
        return is_unchanged and all(self._is_reusable(child, visited) for child in list_references(node))

    def _create_object(self, key: str, node: Encoded) -> None:
        previous: Any = self._current.objects.get(key)
        match node:
            case ["array", *array]:
                self._resolved[key] = _decode_array(*array)
            case ["view", base, shape, dtype, offset, strides]:
                self._resolved[key] = np.ndarray(shape, _get_dtype(dtype), self.decode_value(base), offset, strides)
            case ["tensor", *array] if hasattr(previous, "new_tensor"):
                self._resolved[key] = previous.new_tensor(_decode_array(*array))
            case ["named tuple", items, name] if hasattr(kind := self._find_class(name), "_make"):
                self._resolved[key] = kind._make(map(self.decode_value, items))
            case _:
                self._resolved[key] = created = self._create_empty(node, previous)  # before filling, for cycles
                try:
                    self.fill_object(created, node, previous if type(previous) is type(created) else None)
                except NotRestorable:
                    del self._resolved[key]
                    raise

    def _create_empty(self, node: Encoded, previous: Any) -> Any:
        match node:
            case ["generator", state, "Generator"]:
                name = json.loads(state)["bit_generator"]
                kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
                return np.random.Generator(kinds[name]())
            case ["generator", _, "RandomState" | "Random" as name]:
                return np.random.RandomState() if name == "RandomState" else random.Random()
            case ["deque", _, "deque", max_length]:
                return collections.deque(maxlen=max_length)
            case ["dict", _, _, "defaultdict", factory] if factory in _CONTAINERS:
                return collections.defaultdict(_CONTAINERS[factory])
            case ["dict", _, _, name, None] | ["list" | "set", _, name, _] if name in _CONTAINERS:
                return _CONTAINERS[name]()
            case ["dict", _, _, name, _] if type(previous).__name__ == name:
                return copy.copy(previous)
            case ["object", _, _, name]:
                kind = self._find_class(name)
                try:
                    return kind() if kind.__name__ == "SimpleNamespace" else object.__new__(kind)
                except TypeError:  # a subclass of a C type has state outside its attributes
                    raise NotRestorable from None
        raise NotRestorable

    def _find_class(self, name: str) -> Any:
        if name in self._instances_by_class:
            return type(self._instances_by_class[name])
        if name not in self._classes:
            raise NotRestorable
        return self._classes[name]


def _get_dtype(name: str) -> np.dtype[Any]:
    if (dtype := np.dtype(name)).hasobject:  # its bytes would be interpreted as pointers
        raise NotRestorable
    return dtype


def _decode_array(dtype: str, shape: list[int], text: str) -> Any:
    return np.frombuffer(base64.b64decode(text), _get_dtype(dtype)).reshape(shape).copy()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))
