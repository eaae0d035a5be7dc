"""Packs an action with several parts into one vector, so that its cost grows with the sum of the parts' sizes."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from noisyrl.envs.actions import ContinuousActions, DiscreteActions, make_leaf_codec
from noisyrl.envs.trees import Path, build_tree, format_path, get_member, iterate_leaf_spaces
from noisyrl.envs.validation import InvalidValue, as_real_array
from noisyrl.errors import UsageError

MAX_JOINT_ACTIONS = 4096


@dataclass(frozen=True)
class CompositeActions:
    """The vector has an index from 0 for each discrete entry, and then the continuous entries. Each entry is a branch.

    It holds integers unless it has continuous entries.
    """

    paths: tuple[Path, ...]
    parts: tuple[DiscreteActions | ContinuousActions, ...]

    @functools.cached_property
    def branch_counts(self) -> tuple[int, ...]:
        return tuple(count for part in self.parts if isinstance(part, DiscreteActions) for count in part.counts)

    @functools.cached_property
    def branch_offsets(self) -> NDArray[np.int64]:
        """The index of each branch's first value in a mask."""
        return np.cumsum((0, *self.branch_counts[:-1]))

    @functools.cached_property
    def continuous_size(self) -> int:
        return sum(part.continuous_size for part in self.parts)

    @property
    def kind(self) -> str:
        return "factorised" if not self.continuous_size else "mixed" if self.branch_counts else "continuous"

    @property
    def count(self) -> int:
        """The outputs of a network: one for each value of each branch, and then one for each continuous entry."""
        return sum(self.branch_counts) + self.continuous_size

    @property
    def is_bounded(self) -> bool:
        return all(part.is_bounded for part in self.parts)

    @functools.cached_property
    def entry_slices(self) -> list[slice]:
        """The entries of each part in the vector."""
        cursors, slices = {"discrete": 0, "continuous": len(self.branch_counts)}, []
        for part in self.parts:
            start = cursors[part.kind]
            cursors[part.kind] += len(part.counts) if isinstance(part, DiscreteActions) else part.count
            slices.append(slice(start, cursors[part.kind]))
        return slices

    def allocate(self, *batch_shape: int) -> NDArray[Any]:
        size = len(self.branch_counts) + self.continuous_size
        return np.zeros((*batch_shape, size), np.float32 if self.continuous_size else np.int64)

    def decode(self, action: Sequence[float]) -> Any:
        return build_tree(self.paths, list(self._decode_parts(np.array(action), ())))

    def decode_batch(self, actions: NDArray[Any]) -> Any:
        return build_tree(self.paths, list(self._decode_parts(actions, actions.shape[:1])))

    def _decode_parts(self, actions: NDArray[Any], batch_shape: tuple[int, ...]) -> Iterator[Any]:
        for part, entries in zip(self.parts, self.entry_slices, strict=True):
            if isinstance(part, ContinuousActions):
                yield part.decode(actions[..., entries], batch_shape)
            elif batch_shape or part.shape:
                yield (actions[..., entries] + part.starts).astype(part.dtype).reshape(batch_shape + part.shape)
            else:
                yield int(actions[entries.start]) + part.starts[0]


ActionCodec = DiscreteActions | ContinuousActions | CompositeActions
MaskableActions = DiscreteActions | CompositeActions


def make_action_codec(space: spaces.Space[Any], is_factorised: bool = False) -> ActionCodec:
    """`is_factorised` gives each entry of a MultiDiscrete or MultiBinary space a branch, as in a Dict or a Tuple."""
    leaves = list(iterate_leaf_spaces(space))
    if not leaves:
        raise UsageError("The action space is empty.")
    parts = tuple(make_leaf_codec(leaf, format_path("action", path)) for path, leaf in leaves)
    paths = tuple(path for path, _ in leaves)
    if paths != ((),) or (is_factorised and isinstance(parts[0], DiscreteActions) and parts[0].shape):
        return CompositeActions(paths, parts)
    return parts[0]


def encode_action(codec: ActionCodec, action: Any) -> NDArray[Any]:
    """The inverse of `codec.decode`. Raises InvalidValue for an action outside the space."""
    if not isinstance(codec, CompositeActions):
        entries = _encode_part(codec, action, "action")
        return (
            np.asarray(np.ravel_multi_index(tuple(entries), codec.counts))
            if isinstance(codec, DiscreteActions)
            else entries
        )
    vector = codec.allocate()
    for path, part, entry_slice in zip(codec.paths, codec.parts, codec.entry_slices, strict=True):
        vector[entry_slice] = _encode_part(part, get_member(action, path, "action"), format_path("action", path))
    return vector


def _encode_part(part: DiscreteActions | ContinuousActions, value: Any, label: str) -> NDArray[Any]:
    array = as_real_array(value)
    if array is None or array.size != math.prod(part.shape):
        raise InvalidValue(f"Expected {label} to be numbers of shape {part.shape}.")
    if isinstance(part, DiscreteActions):
        indices = array.ravel() - part.starts
        if ((indices >= 0) & (indices < part.counts) & (indices % 1 == 0)).all():
            return indices.astype(np.int64)
    else:
        low, high, offset, scale = part.ranges
        entries = array.ravel().astype(part.dtype) if part.dtype.startswith("float") else array.ravel()
        if ((low <= entries) & (entries <= high)).all():
            return (entries - offset) / np.where(scale, scale, 1)
    raise InvalidValue(f"Expected {label} to be within the action space.")
