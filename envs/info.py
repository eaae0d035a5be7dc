"""Reduces selected keys of each step's `info` to one number per game."""

import logging
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.validation import as_real_array
from noisyrl.errors import UsageError

log = logging.getLogger(__name__)

# Unlike the built-in max and min, NumPy's propagate a NaN from either argument.
REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "last": lambda total, value: value,
    "sum": operator.add,
    "mean": operator.add,
    "max": np.maximum,
    "min": np.minimum,
}
_MAX_LISTED_KEYS = 40
_VALIDATION_GAMES, _VALIDATION_STEPS = 3, 10_000  # whichever comes first; the steps are per environment


class InfoKey(NamedTuple):
    key: str  # a dot selects a nested mapping
    reduce: str = "last"
    default: float | None = None  # the value of a game in which no step reports it


class InfoAccumulator:
    """Holds the totals of each environment's current game.

    With `validates_keys`, it rejects a key that has no default and is absent from the first games.
    """

    def __init__(self, keys: Sequence[InfoKey], env_count: int, validates_keys: bool = False) -> None:
        self.keys = keys
        self._totals = np.zeros((len(keys), env_count))  # each key's reduced value
        self._counts = np.zeros((len(keys), env_count), np.int64)  # the steps that reported it
        self._unwarned_keys = {entry.key for entry in keys}
        self._unseen_keys = {entry.key for entry in keys if validates_keys}
        self._seen_keys: set[str] = set()
        self._step_count, self._game_counts = 0, np.zeros(env_count, np.int64)

    def add_step(self, env_index: int, info: Mapping[str, Any]) -> None:
        for key_index, (key, reduce, _) in enumerate(self.keys):
            if (reported := _get_nested_value(info, key)) is not None:
                value, cell = _convert_to_number(reported, key, info), (key_index, env_index)
                count = self._counts.item(cell)
                self._totals[cell] = REDUCTIONS[reduce](self._totals.item(cell), value) if count else value
                self._counts[cell] = count + 1
        if self._unseen_keys:
            self._record_seen_keys(_iterate_numeric_keys(info), 1)

    def add_steps(self, info: Mapping[str, Any], is_selected: NDArray[np.bool_]) -> None:
        """Adds a vector environment's `info`, in which `_K` marks the environments that report the key K."""
        env_count = len(is_selected)
        for totals, counts, (key, reduce, _) in zip(self._totals, self._counts, self.keys, strict=True):
            if (owner := _find_owner(info, key)) is not None:
                values, is_reported = _convert_to_numbers(*owner, env_count, key, info)
                is_reported = is_reported & is_selected
                with np.errstate(invalid="ignore"):
                    np.copyto(totals, np.where(counts, REDUCTIONS[reduce](totals, values), values), where=is_reported)
                counts += is_reported
        if self._unseen_keys:
            self._record_seen_keys(_iterate_numeric_keys(info, env_count), int(is_selected.sum()))

    def finish_game(self, env_index: int) -> dict[str, float]:
        return {key: values.item() for key, values in self.finish_games(np.array([env_index])).items()}

    def finish_games(self, env_indices: NDArray[np.intp]) -> dict[str, NDArray[np.float64]]:
        """A missing value is NaN, so that no mean silently excludes its game."""
        values = {}
        self._game_counts[env_indices] += 1
        # The first games to finish are the short ones, so it waits for a game of each environment.
        if self._unseen_keys and self._game_counts.all() and self._game_counts.sum() >= _VALIDATION_GAMES:
            self.validate_keys()
        for totals, counts, (key, reduce, default) in zip(
            self._totals[:, env_indices], self._counts[:, env_indices], self.keys, strict=True
        ):
            reduced = totals / np.maximum(counts, 1) if reduce == "mean" else totals
            reduced = np.where(counts, reduced, math.nan if default is None else default)
            if not (is_finite := np.isfinite(reduced)).all():
                reduced[~is_finite] = math.nan
                self._warn_of_missing_value(key, was_reported=bool(np.any(counts * ~is_finite)))
            values[key] = reduced
        self.discard_games(env_indices)
        return values

    def discard_games(self, env_indices: Any) -> None:
        self._counts[:, env_indices] = 0

    def validate_keys(self) -> None:
        unseen_keys, self._unseen_keys = self._unseen_keys, set()
        for entry in sorted(self.keys, key=lambda entry: entry.default is not None):
            if entry.key in unseen_keys:
                cause = f"step() reported no '{entry.key}' in the first episodes"
                report_missing_key(entry, sorted(self._seen_keys), cause)

    def get_totals(self, env_index: int) -> dict[str, tuple[float, int]]:
        cells = zip(self.keys, self._totals[:, env_index].tolist(), self._counts[:, env_index].tolist(), strict=True)
        return {entry.key: (total, count) for entry, total, count in cells if count}

    def set_totals(self, env_index: int, totals: Mapping[str, tuple[float, int]]) -> None:
        for key_index, entry in enumerate(self.keys):
            self._totals[key_index, env_index], self._counts[key_index, env_index] = totals.get(entry.key, (0.0, 0))

    def _record_seen_keys(self, keys: Iterator[str], step_count: int) -> None:
        self._seen_keys.update(keys)
        self._unseen_keys -= self._seen_keys
        self._step_count += step_count
        if self._step_count >= _VALIDATION_STEPS * len(self._game_counts):
            self.validate_keys()

    def _warn_of_missing_value(self, key: str, was_reported: bool) -> None:
        if key in self._unwarned_keys:
            self._unwarned_keys.remove(key)
            cause = "NaN or infinity for" if was_reported else "no"
            problem = f"An episode reported {cause} '{key}', so its cell is empty, and so is any mean that includes it."
            log.warning(problem if was_reported else f"{problem} {_format_default_hint(key)}")


def report_missing_key(entry: InfoKey, reported_keys: Sequence[str], cause: str, hint: str = "") -> None:
    """Raises UsageError if `entry` has no default, and otherwise logs a warning."""
    problem = f"env.info_keys: the environment's {cause}. {_describe_keys(reported_keys)}"
    if entry.default is None:
        advice = "The keys of a run cannot change, so correct them in a new run."
        raise UsageError(f"{problem} {advice} {hint or _format_default_hint(entry.key)}")
    log.warning("%s Episodes without it count as %g.", problem, entry.default)


def _get_nested_value(info: Any, key: str) -> Any:
    """Returns None if `key` is absent."""
    owner = _find_owner(info, key)
    return owner and owner[0][owner[1]]


def _find_owner(info: Any, key: str) -> tuple[Mapping[str, Any], str] | None:
    """Returns the mapping that holds `key`, and its name there. A dot selects a nested mapping, or is in a name."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return None if info[key] is None else (info, key)
    for index, character in enumerate(key):
        if character == "." and (owner := _find_owner(info.get(key[:index]), key[index + 1 :])) is not None:
            return owner
    return None


def _iterate_numeric_keys(info: Mapping[str, Any], env_count: int | None = None, prefix: str = "") -> Iterator[str]:
    """With `env_count`, `info` is from a vector environment."""
    for name, value in info.items():
        if not isinstance(name, str) or (env_count and name.startswith("_") and name[1:] in info):
            continue
        if isinstance(value, Mapping):
            yield from _iterate_numeric_keys(value, env_count, f"{prefix}{name}.")
        elif _is_number(value) if env_count is None else _read_numbers(value, env_count) is not None:
            yield prefix + name


def _describe_keys(names: Sequence[str]) -> str:
    listing = ", ".join(names[:_MAX_LISTED_KEYS]) + (", ..." if len(names) > _MAX_LISTED_KEYS else "")
    return f"It reports these numbers: {listing}." if names else "It reports no numbers."


def _format_default_hint(key: str) -> str:
    return f"If only some episodes report it, give the others a value: 'env.info_keys=[{{key: {key}, default: 0}}]'."


def _is_number(value: Any) -> bool:
    if hasattr(value, "shape") and hasattr(value, "item"):  # NumPy's scalars and arrays, and tensors
        return math.prod(value.shape) == 1 and isinstance(value.item(), Real)
    return isinstance(value, Real)


def _convert_to_number(value: Any, key: str, info: Mapping[str, Any]) -> float:
    if not _is_number(value):
        raise UsageError(
            f"env.info_keys: the environment's '{key}' is a {type(value).__name__}, not one number or flag. "
            f"{_describe_keys(list(_iterate_numeric_keys(info)))}"
        )
    return float(value.item() if hasattr(value, "item") else value)


def _read_numbers(value: Any, env_count: int) -> tuple[NDArray[np.float64], Any] | None:
    """Returns one number per environment, or one for all, and flags for those that are not None."""
    is_reported: Any = True
    if isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim == 1:  # as Gymnasium stores np.bool_
        is_reported = np.array([item is not None for item in value])
        value = np.where(is_reported, value, 0)
    array = as_real_array(value)
    if array is None or (array.ndim and (array.size != env_count or len(array) != env_count)):
        return None
    return array.astype(float).ravel(), is_reported


def _convert_to_numbers(
    owner: Mapping[str, Any], name: str, env_count: int, key: str, info: Mapping[str, Any]
) -> tuple[NDArray[np.float64], Any]:
    if (numbers := _read_numbers(owner[name], env_count)) is None:
        raise UsageError(
            f"env.info_keys: the environment's '{key}' is not one number or flag per environment. "
            f"{_describe_keys(list(_iterate_numeric_keys(info, env_count)))}"
        )
    return numbers[0], numbers[1] & np.asarray(owner.get(f"_{name}", True), bool)
