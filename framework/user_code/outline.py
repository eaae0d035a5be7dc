"""Serialises a definition in a script or notebook, with its dependencies in that script, as text to hash."""

import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import PurePath
from types import CellType, EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from noisyrl.framework.user_code.modules import is_script_module, is_user_module
from noisyrl.framework.user_code.syntax import describe_code, find_global_names

_Literal = str | bytes | int | float | complex | PurePath | Enum | range | slice | EllipsisType | None
_WRAPPED_ATTRIBUTES = ("fget", "fset", "__func__", "func", "args", "keywords")


def get_defining_module(definition: Any) -> str:
    return getattr(definition, "__module__", None) or "builtins"


def is_from_script(definition: Any) -> bool:
    return is_script_module(get_defining_module(definition))


def is_inline(definition: Any) -> bool:
    """A lambda, closure, partial or instance also holds values, so a file hash does not describe it fully."""
    is_named = isinstance(definition, type | FunctionType) and "<" not in definition.__qualname__
    return is_from_script(definition) or not is_named


class Outline:
    """`text` changes only if `definition` or a dependency is edited. `modules` are the modules that it uses."""

    def __init__(self, definition: Any) -> None:
        self.modules: set[str] = set()
        self._root = definition
        self._visited_definitions: set[int] = set()
        self._open_containers: set[int] = set()  # detects reference cycles
        self.text = self._describe_value(definition)

    def _describe_values(self, values: Iterable[Any]) -> str:
        return f"({','.join(map(self._describe_value, values))})"

    def _describe_value(self, value: Any) -> str:
        if isinstance(value, _Literal):
            return repr(value)
        match value:
            case ModuleType():
                self.modules.add(value.__name__)
                return value.__name__
            case type() | FunctionType():
                return self._describe_definition(value)
            case property() | cached_property() | staticmethod() | classmethod() | partial() | partialmethod():
                return self._describe_values(getattr(value, name, None) for name in _WRAPPED_ATTRIBUTES)
            case MethodType():
                owner = value.__self__
                return self._describe_values([value.__func__, owner, getattr(owner, "__dict__", None)])
            case dict() | list() | tuple() if id(value) not in self._open_containers:
                self._open_containers.add(id(value))
                text = self._describe_values(value.items() if isinstance(value, dict) else value)
                self._open_containers.remove(id(value))
                return text
            case set() | frozenset():
                return self._describe_values(sorted(map(self._describe_value, value)))
            case np.ndarray() | np.generic() if value.dtype.hasobject:
                return self._describe_value(value.tolist())
            case np.ndarray() | np.generic():
                digest = hashlib.sha256(value.tobytes()).hexdigest()
                return self._describe_values([str(value.dtype), value.shape, digest])
        attributes = getattr(value, "__dict__", {})
        if "__wrapped__" in attributes:  # as from `functools.cache`
            return self._describe_value(attributes["__wrapped__"])
        return self._describe_values([type(value), attributes if value is self._root else None])

    def _describe_definition(self, value: type | FunctionType) -> str:
        module = get_defining_module(value)
        if not is_from_script(value):
            self.modules.add(module)
        is_user_defined = is_from_script(value) or (is_user_module(module) and is_inline(value))
        if id(value) in self._visited_definitions or not is_user_defined:
            return value.__qualname__
        self._visited_definitions.add(id(value))
        if isinstance(value, type):
            members = [(name, member) for name, member in vars(value).items() if not _is_generated(name, member)]
            return self._describe_values([*value.__bases__, *members, *_list_fields(value)])
        code, namespace = value.__code__, value.__globals__
        used_globals = {name: namespace[name] for name in find_global_names(code) if name in namespace}
        used_globals.pop("__name__", None)  # a spawned worker has the same script under another name
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        return self._describe_values(
            [describe_code(code), value.__defaults__, value.__kwdefaults__, cells, used_globals]
        )


def _is_generated(name: str, member: Any) -> bool:
    """Whether Python generated a class member. Generated members differ between Python versions."""
    if name.startswith(("__annotate", "_abc_")):
        return True
    if not (name.startswith("_") and name.endswith("_")):
        return False
    function = inspect.unwrap(member) if hasattr(member, "__wrapped__") else member
    if not isinstance(function, FunctionType):
        return name.startswith("__") or not isinstance(member, _Literal)
    is_from_library = function.__globals__.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
    return is_from_library or function.__code__.co_qualname.startswith("__create_fn__")  # a dataclass's methods


def _list_fields(cls: type) -> list[tuple[Any, ...]]:
    """Returns the names and defaults from which a dataclass's methods are generated."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [
        (field.name, *(value for value in (field.default, field.default_factory) if value is not dataclasses.MISSING))
        for field in fields
    ]


def _is_filled(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is not cell
    return False
