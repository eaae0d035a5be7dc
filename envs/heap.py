"""Encodes the object graph reachable from a set of roots as JSON, without pickle.

A value is encoded as itself, as a list tagged with its kind, or as `["ref", id]` if it has an identity. Each referenced
object has one node, so a snapshot distinguishes mutation from rebinding.
"""

import base64
import io
import json
import operator
import random
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from logging import Logger
from pathlib import PurePath
from types import GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from noisyrl.secret_names import is_secret_key

Encoded = Any

OPAQUE = "opaque"  # not serialisable; the node holds a checksum of its observable state
UNREADABLE = "unreadable"  # an iterator whose position is not observable
CONSTANT = "constant"
ROOT = "root "  # key prefix of the part that holds a root's value
NEW = "+"  # id prefix of an object that is not in the baseline
SEQUENCES = {"list": list, "deque": deque, "set": set}
_MAX_DEPTH, _MAX_ITEMS, _MAX_ARRAY_BYTES = 12, 100_000, 2**20
_HANDLE_NAME = re.compile(r"(^|_)(session|session_id|pid|port|fd)$", re.IGNORECASE)


def compute_checksum(encoded: Encoded) -> int:
    return zlib.crc32(json.dumps(encoded).encode())


def list_references(encoded: Encoded) -> Iterator[str]:
    if isinstance(encoded, list):
        if len(encoded) == 2 and encoded[0] == "ref":
            yield encoded[1]
        else:
            for part in encoded:
                yield from list_references(part)


class Heap:
    """A snapshot of `roots`. An object's id is the path by which it was first reached, in `baseline` if it was there.

    `parts` holds each object's node by its id, and each root's value. References to `fixed` objects are not followed.
    """

    def __init__(self, roots: Mapping[str, Any], fixed: Mapping[str, Any], baseline: "Heap | None" = None) -> None:
        self.objects: dict[str, Any] = dict(baseline.objects if baseline else fixed)
        self.parts: dict[str, Encoded] = {}
        self.owners: dict[str, str] = {}  # the root through which each part was reached
        self._fixed = fixed
        self._ids = {id(value): key for key, value in self.objects.items()}
        self._prefix = NEW if baseline else ""
        for root, value in roots.items():
            self._root, self._item_count = root, 0
            self.owners[ROOT + root] = root
            self.parts[ROOT + root] = self._encode_member(root.rpartition(".")[2], value, root, 0)

    def _encode_member(self, name: Any, value: Any, path: str, depth: int) -> Encoded:
        """Secrets must not be stored, and handles are invalid in another process."""
        if isinstance(name, str) and is_secret_key(name):
            return ["private", None]
        if isinstance(name, str) and isinstance(value, int | str) and _HANDLE_NAME.search(name):
            return ["private", compute_checksum(value)]
        return self._encode_value(value, path, depth)

    def _encode_value(self, value: Any, path: str, depth: int) -> Encoded:
        self._item_count += 1
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return ["float", value.hex()]  # so that NaN equals itself
        if isinstance(value, Enum):
            return ["enum", type(value).__name__, value.name]
        if isinstance(value, np.generic) and _is_numeric(value):
            return ["scalar", *_encode_array(value)]
        if type(value) in (tuple, frozenset) and len(value) <= _MAX_ITEMS and depth <= _MAX_DEPTH:
            return [type(value).__name__, self._encode_items(value, path, depth)]
        key = self._ids.setdefault(id(value), self._prefix + path)
        if key not in self.parts and key not in self._fixed:
            self.objects[key], self.parts[key], self.owners[key] = value, [OPAQUE, None], self._root
            size = len(value) if isinstance(value, dict | list | deque | set) else 0
            if depth <= _MAX_DEPTH and self._item_count + size <= _MAX_ITEMS:
                self.parts[key] = self._encode_node(value, key.removeprefix(NEW), depth + 1)
        return ["ref", key]

    def _encode_items(self, values: Any, path: str, depth: int) -> list[Encoded]:
        if isinstance(values, set | frozenset):
            values = sorted(values, key=repr)
        return [self._encode_value(item, f"{path}/{index}", depth + 1) for index, item in enumerate(values)]

    def _encode_mapping(self, mapping: Mapping[Any, Any], path: str, depth: int) -> list[Encoded]:
        items = enumerate(mapping.items())
        values = [self._encode_member(key, value, f"{path}/{index}", depth) for index, (key, value) in items]
        return [self._encode_items(list(mapping), f"{path}/keys", depth), values]

    def _encode_node(self, value: Any, path: str, depth: int) -> Encoded:
        name = type(value).__name__
        match value:
            case np.ndarray() if _is_numeric(value):
                return self._encode_array_node(value)
            case np.random.Generator() | np.random.RandomState() | random.Random() if name != "SystemRandom":
                return ["generator", json.dumps(_get_generator_state(value), default=np.ndarray.tolist), name]
            case dict():
                factory = getattr(getattr(value, "default_factory", None), "__name__", None)
                return ["dict", *self._encode_mapping(value, path, depth), name, factory]
            case list() | deque() | set():
                kind = next(kind for kind, sequence_type in SEQUENCES.items() if isinstance(value, sequence_type))
                return [kind, self._encode_items(value, path, depth), name, getattr(value, "maxlen", None)]
            case tuple() if hasattr(value, "_make"):
                return ["named tuple", self._encode_items(value, path, depth), name]
            case type() | ModuleType() | np.dtype() | PurePath() | Logger() | range():
                return [CONSTANT, zlib.crc32(repr(value).encode())]
        return self._encode_instance(value, path, depth)

    def _encode_array_node(self, array: Any) -> Encoded:
        base = array.base
        if isinstance(base, np.ndarray) and base.flags.c_contiguous and id(base) in self._ids:
            offset = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
            layout = [list(array.shape), array.dtype.str, offset, list(array.strides)]
            return ["view", self._encode_value(base, "", 0), *layout]
        if array.nbytes > _MAX_ARRAY_BYTES:
            return [OPAQUE, zlib.crc32(np.ascontiguousarray(array).data)]
        return ["array", *_encode_array(array)]

    def _encode_instance(self, value: Any, path: str, depth: int) -> Encoded:
        library = type(value).__module__.partition(".")[0]
        if library == "torch" and hasattr(value, "numpy"):
            tensor = value.detach().cpu()
            return ["tensor", *_encode_array((tensor.double() if tensor.is_floating_point() else tensor).numpy())]
        if library == "pandas" and hasattr(value, "iloc"):
            return [OPAQUE, _hash_dataframe(value)]
        if isinstance(value, GeneratorType):
            variables = list(value.gi_frame.f_locals.items()) if value.gi_frame else []
            return [OPAQUE, _hash_repr([pair for pair in variables if not is_secret_key(pair[0])])]
        if library in ("builtins", "functools") and callable(value):
            closure = getattr(value, "__closure__", None) or ()
            cells = [cell.cell_contents for cell in closure if "empty" not in repr(cell)]
            return [OPAQUE if cells else CONSTANT, _hash_repr([getattr(value, "__qualname__", ""), cells])]
        is_user_class = library == "__main__" or library not in sys.stdlib_module_names
        if (is_user_class or isinstance(value, SimpleNamespace)) and getattr(value, "__dict__", None):
            return ["object", *self._encode_mapping(vars(value), path, depth), type(value).__name__]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            remaining = operator.length_hint(value, -1)
            is_unreadable = remaining < 0 and " at 0x" in repr(value)
            return [UNREADABLE] if is_unreadable else [OPAQUE, _hash_repr([remaining, value])]
        return [OPAQUE, _hash_repr(value)]


def _is_numeric(array: Any) -> bool:
    return not array.dtype.hasobject and array.dtype.fields is None


def _encode_array(array: Any) -> list[Encoded]:
    return [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]


def _get_generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _hash_repr(value: Any) -> int:
    return zlib.crc32(re.sub(r"0x[0-9a-f]+", "", repr(value)).encode(errors="replace"))


def _hash_dataframe(table: Any) -> int:
    try:
        return int(sys.modules["pandas"].util.hash_pandas_object(table).sum())
    except TypeError:  # a cell holds a list
        return _hash_repr(table)
