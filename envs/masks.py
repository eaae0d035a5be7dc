"""Reads action masks from `info`, from `action_masks()`, or from the observation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from noisyrl.envs.actions import DiscreteActions
from noisyrl.envs.composite_actions import CompositeActions, MaskableActions
from noisyrl.envs.trees import Path, format_path
from noisyrl.envs.validation import SEQUENCE_TYPES, InvalidValue, as_real_array, format_value
from noisyrl.errors import UsageError

MASK = "action_mask"
METHOD_MASK = "action_masks()"  # the `info` key that `MaskMethodWrapper` adds

BoolArray = NDArray[np.bool_]
Rows = slice | NDArray[np.intp]  # all environments of a batch, or some


class MaskMethodWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Applied outside all user wrappers. A malformed result passes through, for the batch to report."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._add_mask(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        # A terminal state needs no mask, and many environments cannot compute one.
        terminated: Any = result[2] if isinstance(result, tuple) and len(result) == 5 else None
        return result if isinstance(terminated, (int, np.bool_)) and terminated else self._add_mask(result)

    def _add_mask(self, result: Any) -> Any:
        if not (isinstance(result, SEQUENCE_TYPES) and result and isinstance(result[-1], Mapping)):
            return result
        masks = self.env.get_wrapper_attr("action_masks")  # a method, or a property
        return *result[:-1], {**result[-1], METHOD_MASK: masks() if callable(masks) else masks}


def has_mask_method(layers: Sequence[Any]) -> bool:
    """Does not evaluate a property, which may raise before the first reset."""
    # Classes first. Avoid vars(), which slows CPython's later attribute access on the instance.
    return any(hasattr(owner, "action_masks") for owner in (*map(type, layers), *layers))


def check_mask_is_preserved(layers: Sequence[Any], info: Mapping[str, Any]) -> None:
    """Reject a wrapper that removes the only mask from the observation. `layers` is ordered outermost first."""
    spaces = [layer.observation_space for layer in layers]
    has_mask = [isinstance(space, gym.spaces.Dict) and MASK in space.spaces for space in spaces]
    action_space = layers[0].single_action_space if isinstance(layers[0], VectorEnv) else layers[0].action_space
    is_maskable = not isinstance(action_space, gym.spaces.Box)
    if is_maskable and any(has_mask) and not has_mask[0] and info.get(MASK) is None and METHOD_MASK not in info:
        raise UsageError(
            f"{type(layers[has_mask.index(True) - 1]).__name__} hides observation['{MASK}'], so invalid actions "
            f"would be taken. Remove that wrapper, as Dict observations need no flattening, or also set info['{MASK}']."
        )


def read_mask(actions: MaskableActions, sources: Mapping[str, Any]) -> BoolArray | None:
    """Return one flag per action. `sources` maps names to masks; those that are not None must be equal."""
    mask, first_name = None, ""
    for name, source in sources.items():
        if source is None:
            continue
        flags = convert_mask(actions, source, name)
        if mask is not None and not np.array_equal(mask, flags):
            raise InvalidValue(
                f"{first_name} allows the actions {format_value(np.flatnonzero(mask))}, "
                f"but {name} allows {format_value(np.flatnonzero(flags))}; expected equal masks."
            )
        mask, first_name = flags, name
    return mask


def read_masks(actions: MaskableActions, sources: Mapping[str, Any], env_count: int, rows: Rows) -> BoolArray:
    """`read_mask` for a vector environment. Returns [rows, action]; a row that has no mask allows every action.

    Each of `sources` is a pair: the masks of all environments, and None or flags for those that have one.
    """
    env_indices = np.arange(env_count)[rows]
    result, is_set = np.ones((len(env_indices), sum(actions.branch_counts)), bool), np.zeros(len(env_indices), bool)
    for name, (masks, is_present) in sources.items():
        positions = np.s_[:] if is_present is None else np.asarray(is_present)[rows]
        if masks is None or not len(selected := env_indices[positions]):
            continue
        flags = _convert_selected_masks(actions, masks, name, env_count, selected)
        if is_set.any() and (differs := is_set[positions] & (result[positions] != flags).any(1)).any():
            raise InvalidValue(f"{name} differs from another mask; expected equal masks.", selected[differs][0])
        result[positions], is_set[positions] = flags, True
    return result


def _convert_selected_masks(actions: MaskableActions, masks: Any, name: str, env_count: int, rows: Any) -> BoolArray:
    def select_rows(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(select_rows, part))
        if (array := as_real_array(part)) is None or array.shape[:1] != (env_count,):
            raise InvalidValue(f"{name} is {format_value(part)}; expected masks for {env_count} environments.")
        return array.take(rows, 0)

    if isinstance(masks, np.ndarray) and masks.dtype.hasobject:  # Gymnasium does not stack lists or tuples
        all_allowed = np.ones(sum(actions.branch_counts), bool)
        return np.array([all_allowed if mask is None else convert_mask(actions, mask, name) for mask in masks[rows]])
    if isinstance(actions, CompositeActions) and actions.paths != ((),) and isinstance(masks, Mapping | tuple):
        return np.array([convert_mask(actions, select_mask_row(masks, row, name), name) for row in rows])
    return convert_mask(actions, select_rows(masks), name, batch_ndim=1)


def select_mask_row(masks: Any, row: int, name: str) -> Any:
    """In a dict, Gymnasium flags the environments that have the key K under `_K`."""
    if isinstance(masks, Mapping):
        keys = [key for key in masks if not (str(key).startswith("_") and key[1:] in masks)]
        present = [key for key in keys if f"_{key}" not in masks or masks[f"_{key}"][row]]
        return {key: select_mask_row(masks[key], row, name) for key in present}
    if isinstance(masks, tuple):
        return tuple(select_mask_row(member, row, name) for member in masks)
    if masks is not None and not (hasattr(masks, "__len__") and len(masks) > row):
        raise InvalidValue(f"{name} holds {format_value(masks)}; expected a mask for each environment.")
    return None if masks is None else masks[row]


def convert_mask(actions: MaskableActions, mask: Any, name: str, batch_ndim: int = 0) -> BoolArray:
    """Returns a flag for each value of each branch."""
    if isinstance(actions, DiscreteActions):
        return _combine_entries(_split_entries(actions, mask, name, batch_ndim, may_be_joint=True))
    size = sum(actions.branch_counts)
    is_nested = isinstance(mask, Mapping) or (isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)))
    if actions.paths == ((),) or not is_nested:
        counts = actions.branch_counts
        root = actions.parts[0] if actions.paths == ((),) else DiscreteActions((0,) * len(counts), counts, (), "int64")
        assert isinstance(root, DiscreteActions)
        return np.concatenate(_split_entries(root, mask, name, batch_ndim, may_be_joint=False), -1)
    part_masks, flags, start = dict(_iterate_part_masks(actions.paths, mask, name)), np.ones(size, bool), 0
    for path, part in zip(actions.paths, actions.parts, strict=True):
        part_mask, label = part_masks.get(path), format_path(name, path)
        if isinstance(part, DiscreteActions):
            if part_mask is not None:
                entries = _split_entries(part, part_mask, label, 0, may_be_joint=False)
                flags[start : start + sum(part.counts)] = np.concatenate(entries)
            start += sum(part.counts)
        elif part_mask is not None:
            raise InvalidValue(f"{label} is {format_value(part_mask)}, but continuous actions cannot be masked.")
    return flags


def find_empty_branches(actions: MaskableActions, masks: BoolArray) -> BoolArray | None:
    """Returns the flags of `masks` that are in a branch with no allowed value, or None if there is no such branch."""
    if isinstance(actions, DiscreteActions):
        if masks.any() if masks.ndim == 1 else masks.any(1).all():
            return None
        return ~masks.any(-1, keepdims=True)
    has_value = np.logical_or.reduceat(masks, actions.branch_offsets, -1)
    return None if has_value.all() else ~has_value.repeat(actions.branch_counts, -1)


def is_allowed(actions: MaskableActions, mask: BoolArray, action: Any) -> bool:
    """`action` is the network's."""
    if isinstance(actions, DiscreteActions):
        return bool(mask[action])
    return bool(mask[actions.branch_offsets + action[: len(actions.branch_counts)].astype(int)].all())


def _iterate_part_masks(paths: Sequence[Path], mask: Any, name: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A part whose mask is absent or None allows every value."""
    if path in paths or mask is None:
        yield path, mask
        return
    keys = list(dict.fromkeys(other[len(path)] for other in paths if other[: len(path)] == path))
    members = dict(enumerate(mask)) if isinstance(mask, tuple | list) and len(mask) == len(keys) else mask
    if not (isinstance(members, Mapping) and members.keys() <= set(keys)):
        raise InvalidValue(f"{format_path(name, path)} is {format_value(mask)}; expected masks for the parts {keys}.")
    for key, member in members.items():
        yield from _iterate_part_masks(paths, member, name, (*path, key))


def _split_entries(
    actions: DiscreteActions, mask: Any, name: str, batch_ndim: int, may_be_joint: bool
) -> list[BoolArray]:
    """Returns the flags of each entry, or one array for a joint mask. Accepts the format of `space.sample(mask)`."""
    counts = actions.counts
    if actions.is_binary and isinstance(mask, np.ndarray) and mask.shape[batch_ndim:] == actions.shape:
        if mask.dtype == bool or not np.isin(mask, (0, 1, 2)).all():
            raise InvalidValue(
                f"{name} is {format_value(mask)}; for MultiBinary actions, expected integers as for sample(mask): "
                "0 or 1 fixes an entry, and 2 leaves it free."
            )
        entries = mask.reshape(*mask.shape[:batch_ndim], -1, 1)
        return list(np.moveaxis(entries != (1, 0), -2, 0))
    parts = _list_flag_arrays(mask, name)
    shapes = [part.shape[batch_ndim:] for part in parts]
    if shapes == [(count,) for count in counts]:
        return parts
    is_joint, is_concatenated = shapes == [(actions.count,)], shapes == [(sum(counts),)]
    if is_joint and is_concatenated:
        raise InvalidValue(
            f"{name} is {format_value(mask)}, which could have a flag for each combination of the entries or for each "
            "value of each entry. Return a tuple with an array of flags for each entry, or use a Discrete action space."
        )
    if is_concatenated:
        return np.split(parts[0], np.cumsum(counts)[:-1], -1)
    if is_joint and may_be_joint:
        return parts
    expected = f"one flag for each of the {actions.count} actions."
    if not may_be_joint:
        expected = f"a flag for each value of each entry, {sum(counts)} in all."
        expected += " A flag for each combination needs env.action_layout=joint." * is_joint
    raise InvalidValue(f"{name} is {format_value(mask)}; expected {expected}")


def _combine_entries(parts: list[BoolArray]) -> BoolArray:
    """The outer product over the last axis of `parts`, flattened."""
    joint = parts[0]
    for part in parts[1:]:
        joint = (joint[..., None] & part[..., None, :]).reshape(*part.shape[:-1], -1)
    return joint


def _list_flag_arrays(mask: Any, name: str) -> list[BoolArray]:
    if isinstance(mask, tuple | list) and not all(np.isscalar(part) for part in mask):
        return [flags for part in mask for flags in _list_flag_arrays(part, name)]
    array = mask if type(mask) is np.ndarray and mask.dtype.kind in "biuf" else as_real_array(mask)
    if array is not None:
        flags = array.astype(bool, copy=False)
        # Comparing bytes is several times faster than comparing arrays; they differ for values other than 0 or 1.
        if flags is array or flags.astype(array.dtype).tobytes() == array.tobytes() or (flags == array).all():
            return [flags]
    raise InvalidValue(
        f"{name} is {format_value(mask)}; expected flags, with 1 for a valid action and 0 for an invalid one, "
        "and not indices, logits or probabilities."
    )
