"""Read-only access to stored settings, without the algorithm's Settings class."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from noisyrl.errors import suggest_name
from noisyrl.framework.config.keys import find_mapping_key


@dataclass(frozen=True, eq=False, repr=False)
class ConfigView(Mapping[str, Any]):
    """A nested mapping whose keys are also attributes: `view.algo.lr` is `view["algo"]["lr"]`."""

    _tree: dict[str, Any]
    _origin: str = ""

    @classmethod
    def from_dotted_keys(cls, values: Mapping[str, Any], origin: str) -> "ConfigView":
        tree: dict[str, Any] = {}
        for key, value in values.items():
            depth = path.count(".") + 1 if (path := find_mapping_key(key)) else -1  # a kwarg may contain a dot
            *sections, name = key.split(".", depth)
            node = tree
            for section in sections:
                if not isinstance(node.get(section), dict):
                    node[section] = {}
                node = node[section]
            node.setdefault(name, value)
        return cls(tree, origin)

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self._tree)

    def __getitem__(self, name: str) -> Any:
        section, _, rest = str(name).partition(".")
        if name not in self._tree and isinstance(self._tree.get(section), dict):  # a dotted key, as in an override
            return self[section][rest]
        return _wrap_value(self._tree[name])

    def __getattr__(self, name: str) -> Any:
        tree = vars(self).get("_tree", {})  # absent during unpickling
        if name not in tree:
            raise AttributeError(f"The stored config has no key '{name}'. {suggest_name(name, map(str, tree))}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *map(str, self._tree)]

    def __repr__(self) -> str:
        return f"ConfigView({self._tree!r})"


def _wrap_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_wrap_value, value))
    return ConfigView(value) if isinstance(value, dict) else value
