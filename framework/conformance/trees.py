"""Flattens nested state, so that two states can be compared entry by entry."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def flatten_tree(tree: Any, path: str = "") -> dict[str, NDArray[Any]]:
    """Returns a copy of each leaf as an array, keyed by its dotted path."""
    if not isinstance(tree, Mapping | list | tuple):
        return {path: np.array(tree.numpy(force=True) if isinstance(tree, Tensor) else tree)}
    leaves: dict[str, NDArray[Any]] = {}
    for key, subtree in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        leaves |= flatten_tree(subtree, f"{path}.{key}" if path else str(key))
    return leaves
