"""Converts any supported observation to a flat dict of arrays, the only format that the framework uses."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from noisyrl.envs.composite_actions import MaskableActions
from noisyrl.envs.masks import MASK, METHOD_MASK, Rows, find_empty_branches, read_mask, read_masks
from noisyrl.envs.trees import Path, format_path, get_member, iterate_leaf_spaces
from noisyrl.envs.validation import InvalidValue, as_real_array, format_value
from noisyrl.errors import UsageError

Arrays = dict[str, NDArray[Any]]

_INTEGERS = frozenset([int, np.int64])
# Keyed by storage dtype. Rounding to float32 counts as lossless, since networks compute in float32.
_LOSSLESS_DTYPES = {
    stored: frozenset(map(np.dtype, codes))
    for stored, codes in {"uint8": "?B", "int64": "?bhilqBHI", "float32": "?bhilqBHILQefdg"}.items()
}
_MAX_PYTHON_SUM_SIZE = 32  # up to this size, Python's sum() is faster than a BLAS call
_UNEXPECTED_MASK = "Got an action mask, but the first reset() had none. Return it from reset() too."
_MIN_GRID_SIZE = 5
_MIN_GREY_IMAGE_SIZE = 32


@dataclass(frozen=True)
class Leaf:
    """The storage format of one array of an observation."""

    path: Path
    kind: Literal["vector", "image", "categories"]
    shape: tuple[int, ...]
    dtype: str
    starts: tuple[int, ...] = ()  # categories: the first value of each entry
    counts: tuple[int, ...] = ()  # categories: the value count of each entry
    max_value: float = 1.0  # the maximum pixel or flag value

    @property
    def label(self) -> str:
        return format_path("observation", self.path)

    @property
    def is_binary(self) -> bool:
        return self.dtype == "uint8" and self.max_value == 1

    @property
    def scalar_range(self) -> range:
        """The valid values of a scalar category; empty for any other leaf."""
        is_scalar = self.kind == "categories" and not self.shape
        return range(self.starts[0], self.starts[0] + self.counts[0]) if is_scalar else range(0)

    @property
    def array_bounds(self) -> tuple[Any, Any] | None:
        """(low, high) of each entry, for categories or flags. `low` is None for flags."""
        if self.kind == "categories" and self.shape:
            low = np.reshape(self.starts, self.shape)
            return low, low + np.reshape(self.counts, self.shape) - 1
        return (None, 1) if self.is_binary else None

    def convert_value(self, value: Any) -> NDArray[Any]:
        """Accept any dtype that converts losslessly, and any shape that differs only by axes of size 1."""
        array = self._convert_shape(value, self.shape)
        self._require_lossless(array)
        if self.scalar_range and int(array) not in self.scalar_range:
            raise InvalidValue(self.describe_invalid_category(array))
        return array

    def convert_rows(self, value: Any, env_count: int, rows: Rows) -> NDArray[Any]:
        """`convert_value` for `rows` of a vector environment's `value`."""
        array = self._convert_shape(value, (env_count, *self.shape))[rows]
        self._require_lossless(array)
        if (values := self.scalar_range) and (is_outside := (array < values[0]) | (array > values[-1])).any():
            raise InvalidValue(self.describe_invalid_category(array[is_outside][0]), int(is_outside.argmax()))
        return array

    def _convert_shape(self, value: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        array = as_real_array(value)
        if array is None:
            raise InvalidValue(f"{self.label} is {format_value(value)}; expected numbers.")
        if array.shape == shape:
            return array
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise InvalidValue(
                f"{self.label} is {format_value(value)}, which has shape {array.shape}, "
                f"but the observation space has shape {shape}."
            )
        return array.reshape(shape)

    def _require_lossless(self, array: NDArray[Any]) -> None:
        if array.dtype not in _LOSSLESS_DTYPES[self.dtype]:
            with np.errstate(invalid="ignore"):
                inexact = array[array.astype(self.dtype) != array]
            if inexact.size:
                raise InvalidValue(f"{self.label} holds {inexact[0]}, which is not representable as {self.dtype}.")

    def describe_invalid_category(self, value: Any) -> str:
        values = self.scalar_range
        return f"{self.label} is {value}, which is outside the observation space, {values[0]} to {values[-1]}."


class ObservationCodec:
    """The action mask is an additional array, so it is stored and indexed with its observation.

    `write` checks the dtype and shape of each value; `check_values` then checks whole arrays.
    """

    def __init__(self, leaves: list[Leaf], masked_actions: MaskableActions | None = None, frame_stack: int = 1) -> None:
        self.leaves = {f"part{index}": leaf for index, leaf in enumerate(leaves)}
        self.masked_actions = masked_actions
        self.frame_stack = frame_stack
        self.stacked_parts = set(self.leaves) if frame_stack > 1 else set()
        self.has_mask_part = any(leaf.path[:1] == (MASK,) for leaf in leaves)
        self._layouts = [
            (name, leaf, leaf.path, leaf.shape, _LOSSLESS_DTYPES[leaf.dtype], leaf.scalar_range)
            for name, leaf in self.leaves.items()
        ]
        self._float_parts = [name for name, leaf in self.leaves.items() if leaf.dtype == "float32"]
        self._bounded_parts = [(name, *bounds) for name, leaf in self.leaves.items() if (bounds := leaf.array_bounds)]
        self._tuple_lengths = {
            leaf.path[:depth]: key + 1 for leaf in leaves for depth, key in enumerate(leaf.path) if isinstance(key, int)
        }

    def allocate(self, *batch_shape: int, stacked: bool = False) -> Arrays:
        """`stacked` gives the network's input shapes, which have a frame axis if `frame_stack` > 1."""
        outer_shape = (*batch_shape, self.frame_stack) if stacked and self.stacked_parts else batch_shape
        arrays: Arrays = {name: np.zeros((*outer_shape, *leaf.shape), leaf.dtype) for name, leaf in self.leaves.items()}
        if self.masked_actions:
            arrays[MASK] = np.ones((*batch_shape, sum(self.masked_actions.branch_counts)), bool)
        return arrays

    def write(
        self, arrays: Arrays, row: int, observation: Any, info: Mapping[str, Any], is_final: bool = False
    ) -> None:
        """`is_final` is true for the last observation of an episode, in which no action is taken."""
        for name, leaf, path, shape, dtypes, scalar_range in self._layouts:
            value = get_member(observation, path) if path else observation
            if type(value) is np.ndarray:
                if value.shape != shape or value.dtype not in dtypes or scalar_range:
                    value = leaf.convert_value(value)
            elif type(value) not in _INTEGERS or int(value) not in scalar_range:
                value = leaf.convert_value(value)
            arrays[name][row] = value
        if self._tuple_lengths:
            self._check_tuples(observation)
        if self.masked_actions:
            arrays[MASK][row] = self._read_mask(self.masked_actions, observation, info, is_final)
        elif info and (info.get(MASK) is not None or info.get(METHOD_MASK) is not None):
            raise InvalidValue(_UNEXPECTED_MASK)

    def write_rows(
        self, arrays: Arrays, rows: Rows, observations: Any, info: Mapping[str, Any], is_final: Any = False
    ) -> None:
        """Writes and checks `rows` of a vector environment's output. `is_final` is one flag, or one for each row."""
        env_count = len(arrays["part0"])
        if self._tuple_lengths:
            self._check_tuples(observations, is_batch=True)
        try:
            for name, leaf in self.leaves.items():
                arrays[name][rows] = leaf.convert_rows(get_member(observations, leaf.path), env_count, rows)
            self.check_values(arrays if type(rows) is slice else {name: arrays[name][rows] for name in self.leaves})
        except InvalidValue as error:
            error.row = None if error.row is None else np.arange(env_count)[rows][error.row]
            raise
        if self.masked_actions:
            sources = {f"info['{MASK}']": MASK, METHOD_MASK: METHOD_MASK}
            pairs = {name: (info.get(key), info.get(f"_{key}")) for name, key in sources.items()}
            if self.has_mask_part:
                pairs[f"observation['{MASK}']"] = observations[MASK], None
            masks = read_masks(self.masked_actions, pairs, env_count, rows)
            if (is_empty := find_empty_branches(self.masked_actions, masks)) is not None:
                for row in np.arange(env_count)[rows][is_empty.any(1) & np.logical_not(is_final)][:1]:
                    raise InvalidValue("The action mask is all 0; expected it to allow at least one action.", row)
                masks |= is_empty
            arrays[MASK][rows] = masks
        elif info and (info.get(MASK) is not None or info.get(METHOD_MASK) is not None):
            raise InvalidValue(_UNEXPECTED_MASK)

    def check_values(self, arrays: Arrays) -> None:
        """Reject non-finite numbers and out-of-range categories in arrays of shape [rows, ...]."""
        for name in self._float_parts:
            array = arrays[name]
            total = sum(array.ravel().tolist()) if array.size <= _MAX_PYTHON_SUM_SIZE else np.vdot(array, array)
            if not math.isfinite(total):  # much faster than np.isfinite, but may overflow
                self._check_entries(name, array, np.isfinite(array), "a number that is finite in float32")
        for name, low, high in self._bounded_parts:
            array = arrays[name]
            if array.max() > 1 if low is None else ((array < low) | (array > high)).any():
                is_valid = (array >= (0 if low is None else low)) & (array <= high)
                self._check_entries(name, array, is_valid, "a value within the observation space")

    def _check_entries(self, name: str, array: NDArray[Any], is_valid: NDArray[np.bool_], expected: str) -> None:
        for row, *index in np.argwhere(~is_valid)[:1].tolist():
            label = self.leaves[name].label + (str(index) if index else "")
            raise InvalidValue(f"{label} is {array[row, *index]}; expected {expected}.", row)

    def _check_tuples(self, observation: Any, is_batch: bool = False) -> None:
        for path, length in self._tuple_lengths.items():
            if not isinstance(value := get_member(observation, path), Mapping) and len(value) != length:
                raise InvalidValue(
                    f"{format_path('observation', path)} is {format_value(value)}; expected {length} items."
                )
            if is_batch and hasattr(value, "shape"):  # its first axis could be the environments
                raise InvalidValue(
                    f"{format_path('observation', path)} is {format_value(value)}; expected a tuple of arrays."
                )

    def _read_mask(self, actions: MaskableActions, observation: Any, info: Mapping[str, Any], is_final: bool) -> Any:
        sources = {f"info['{MASK}']": info.get(MASK), METHOD_MASK: info.get(METHOD_MASK)}
        if self.has_mask_part:
            sources[f"observation['{MASK}']"] = observation[MASK]
        mask = read_mask(actions, sources)
        if mask is None:
            return True
        if (is_empty := find_empty_branches(actions, mask)) is None:
            return mask
        if not is_final:
            name = next(name for name, source in sources.items() if source is not None)
            raise InvalidValue(f"{name} is {format_value(sources[name])}; expected it to allow at least one action.")
        return mask | is_empty  # a final state often masks every action, but its value must be finite


def list_leaves(space: spaces.Space[Any]) -> Iterator[Leaf]:
    return (_make_leaf(leaf_space, path) for path, leaf_space in iterate_leaf_spaces(space))


def _make_leaf(space: spaces.Space[Any], path: Path) -> Leaf:
    if isinstance(space, spaces.Discrete):
        return Leaf(path, "categories", (), "int64", (int(space.start),), (int(space.n),))
    if isinstance(space, spaces.MultiDiscrete):
        starts, counts = tuple(space.start.ravel().tolist()), tuple(space.nvec.ravel().tolist())
        return Leaf(path, "categories", space.shape, "int64", starts, counts)
    if isinstance(space, spaces.MultiBinary):
        return Leaf(path, "vector", space.shape, "uint8")
    if isinstance(space, spaces.Box):
        return _make_box_leaf(space, path)
    raise UsageError(
        f"The {format_path('observation', path)} is a {type(space).__name__} space. Supported: Box, Discrete, "
        "MultiDiscrete, MultiBinary, and Dict or Tuple of those. Remove or convert it with env.wrappers."
    )


def _make_box_leaf(space: spaces.Box, path: Path) -> Leaf:
    dtype = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
    sides = sorted(space.shape)
    is_grey_image = len(sides) == 2 and dtype == "uint8" and sides[0] >= _MIN_GREY_IMAGE_SIZE
    is_image = is_grey_image or (len(sides) in (3, 4) and min(get_image_layout(space.shape)[1:]) >= _MIN_GRID_SIZE)
    high = float(np.max(space.high, initial=0)) if is_image or dtype == "uint8" else 1.0  # unused for other leaves
    max_value = high if 0 < high < 2**16 else 1.0
    return Leaf(path, "image" if is_image else "vector", space.shape, dtype, max_value=max_value)


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal axes are the height and width; otherwise the shorter outer axis is the channel axis."""
    if len(shape) == 2:
        return False
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last < first)


def get_image_layout(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """(channels, height, width). A leading axis of stacked frames counts as more channels."""
    height, width = shape[-3:-1] if is_channels_last(shape) else shape[-2:]
    return int(np.prod(shape)) // (height * width), height, width
