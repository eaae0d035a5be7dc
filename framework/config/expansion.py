"""Bounds the expanded size of a config's interpolations without expanding them."""

import re
from functools import cache
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework.config.parsing import MAX_BYTES, MAX_DEPTH, MAX_VALUE_COUNT

_INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{(\.*)([\w.\[\]]+)\}")
_MIN_VALUE_BYTES = MAX_BYTES // MAX_VALUE_COUNT  # so that one limit covers both long strings and many values

_Path = tuple[Any, ...]


def check_expansion(tree: dict[str, Any]) -> None:
    """`tree` has all layers merged, since a value in one layer can repeat a value in another."""

    @cache
    def measure_copies(path: _Path) -> int:
        """Returns the bytes that the interpolations at or under `path` add."""
        if path in active_paths or len(active_paths) > 4 * MAX_DEPTH:
            raise UsageError(f"{_join_path(path)}: its interpolation refers to itself, or is nested too deeply.")
        active_paths.add(path)
        value = _get_value(tree, path)
        size = sum(measure_copies((*path, name)) for name in _list_children(value))
        for dots, key in _INTERPOLATION.findall(value) if isinstance(value, str) else ():
            base = path[: -len(dots)] if dots else ()
            if (target := _find_target(tree, base, key)) is not None:
                size += measure_copies(target) + _measure_literal(_get_value(tree, target))
            if size > MAX_BYTES:
                break
        if size > MAX_BYTES:
            raise UsageError(
                f"{_join_path(path) or 'The config'}: interpolations may expand to at most {MAX_BYTES // 1024} KiB "
                f"or {MAX_VALUE_COUNT:,} values."
            )
        active_paths.remove(path)
        return size

    active_paths: set[_Path] = set()
    measure_copies(())


def _find_target(tree: dict[str, Any], path: _Path, key: str) -> _Path | None:
    """A key that passes through another interpolation counts as its whole value. OmegaConf reports missing keys."""
    for segment in re.findall(r"\w+", key):
        value = _get_value(tree, path)
        if isinstance(value, str):
            break
        index = int(segment) if segment.isdecimal() and len(segment) < 20 else None
        names = _list_children(value)
        if segment not in names and index not in names:
            return None
        path = (*path, segment if segment in names else index)
    return path


def _measure_literal(value: Any) -> int:
    size = max(_MIN_VALUE_BYTES, len(value) if isinstance(value, str | bytes) else 0)
    return size + sum(len(str(name)) + _measure_literal(value[name]) for name in _list_children(value))


def _list_children(value: Any) -> Any:
    return value.keys() if isinstance(value, dict) else range(len(value) if isinstance(value, list | tuple) else 0)


def _get_value(tree: Any, path: _Path) -> Any:
    for name in path:
        tree = tree[name]
    return tree


def _join_path(path: _Path) -> str:
    return ".".join(map(str, path))
