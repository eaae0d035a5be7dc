"""Converts network actions (indices or vectors) to environment actions."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from noisyrl.errors import UsageError

_INFINITE_BOUND = 1e18  # some environments use the dtype's maximum for infinity


@dataclass(frozen=True)
class DiscreteActions:
    """Indexes actions from 0. Each combination of a MultiDiscrete or MultiBinary space is one action."""

    kind: ClassVar[str] = "discrete"
    continuous_size: ClassVar[int] = 0
    is_bounded: ClassVar[bool] = True
    starts: tuple[int, ...]
    counts: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def branch_counts(self) -> tuple[int, ...]:
        """The number of values of each index that the network chooses."""
        return (self.count,)

    @property
    def is_binary(self) -> bool:
        return self.dtype == "int8" and set(self.counts) == {2} and not any(self.starts)

    def allocate(self, *batch_shape: int) -> NDArray[Any]:
        return np.zeros(batch_shape, np.int64)

    def decode(self, index: int) -> Any:
        if not self.shape:
            return index + self.starts[0]
        return np.add(np.unravel_index(index, self.counts), self.starts).astype(self.dtype).reshape(self.shape)

    def decode_batch(self, indices: NDArray[Any]) -> NDArray[Any]:
        if not self.shape:
            return (indices + self.starts[0]).astype(self.dtype, copy=False)
        entries = np.stack(np.unravel_index(indices, self.counts), -1) + self.starts
        return entries.astype(self.dtype).reshape(len(indices), *self.shape)


@dataclass(frozen=True)
class ContinuousActions:
    """Maps [-1, 1] linearly to [low, high] in each dimension, and clips, so every decoded action is valid.

    A dimension without both bounds is not scaled, only shifted so that [-1, 1] is valid.
    """

    kind: ClassVar[str] = "continuous"
    branch_counts: ClassVar[tuple[int, ...]] = ()
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def count(self) -> int:
        """The number of action dimensions."""
        return len(self.low)

    @property
    def continuous_size(self) -> int:
        return self.count

    @property
    def is_bounded(self) -> bool:
        return max(map(abs, self.low + self.high)) < _INFINITE_BOUND

    def allocate(self, *batch_shape: int) -> NDArray[Any]:
        return np.zeros((*batch_shape, self.count), np.float32)

    def decode(self, action: Any, batch_shape: tuple[int, ...] = ()) -> Any:
        low, high, offset, scale = self.ranges
        value = np.minimum(np.maximum(offset + scale * action, low), high)
        value = (value if self.dtype.startswith("float") else value.round()).astype(self.dtype)
        return value.reshape(batch_shape + self.shape)

    def decode_batch(self, actions: NDArray[Any]) -> NDArray[Any]:
        return self.decode(actions, actions.shape[:1])

    @functools.cached_property
    def ranges(self) -> NDArray[np.float64]:
        """Shape [4, count]: low, high, offset and scale."""
        rows = [(*bounds, *_get_offset_and_scale(*bounds)) for bounds in zip(self.low, self.high, strict=True)]
        return np.array(rows, float).T.copy()


def _get_offset_and_scale(low: float, high: float) -> tuple[float, float]:
    if max(-low, high) < _INFINITE_BOUND:
        return (high + low) / 2, (high - low) / 2
    return min(max(0.0, low + 1), high - 1), 1.0  # otherwise a one-sided bound could clip all initial actions


def make_leaf_codec(space: spaces.Space[Any], label: str) -> DiscreteActions | ContinuousActions:
    if isinstance(space, spaces.Box):
        low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
        return ContinuousActions(low, high, space.shape, str(space.dtype))
    if isinstance(space, spaces.Discrete):
        return DiscreteActions((int(space.start),), (int(space.n),), (), str(space.dtype))
    if isinstance(space, spaces.MultiDiscrete):
        starts, counts = space.start.ravel().tolist(), space.nvec.ravel().tolist()
    elif isinstance(space, spaces.MultiBinary):
        size = spaces.flatdim(space)
        starts, counts = [0] * size, [2] * size
    else:
        raise UsageError(
            f"The {label} is a {type(space).__name__} space. Supported: Box, Discrete, MultiDiscrete, "
            "MultiBinary, and Dict or Tuple of those. Convert it with env.wrappers."
        )
    return DiscreteActions(tuple(starts), tuple(counts), space.shape, str(space.dtype))
