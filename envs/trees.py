"""Addresses the leaves of nested Dict and Tuple spaces, and of their values, by path."""

from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium import spaces

from noisyrl.envs.validation import InvalidValue, format_value

Path = tuple[str | int, ...]  # an integer indexes a Tuple


def iterate_leaf_spaces(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, member in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from iterate_leaf_spaces(member, (*path, key))
    else:
        yield path, space


def build_tree(paths: Sequence[Path], values: Sequence[Any]) -> Any:
    """Nests `values` in dicts and tuples."""
    if not paths[0]:
        return values[0]
    members: dict[str | int, tuple[list[Path], list[Any]]] = {}
    for path, value in zip(paths, values, strict=True):
        member_paths, member_values = members.setdefault(path[0], ([], []))
        member_paths.append(path[1:])
        member_values.append(value)
    tree = {key: build_tree(*member) for key, member in members.items()}
    return tuple(tree.values()) if list(tree) == list(range(len(tree))) else tree


def get_member(tree: Any, path: Path, root_name: str = "observation") -> Any:
    value = tree
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise InvalidValue(f"{format_path(root_name, path)} is missing from {format_value(tree)}.") from None
    return value


def format_path(root_name: str, path: Path) -> str:
    return root_name + "".join(f"[{key!r}]" for key in path)
