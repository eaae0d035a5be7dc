"""The search space: the algorithm's default ranges, overridden by the user's."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

from noisyrl.errors import InvalidValueError, UsageError
from noisyrl.framework import registry
from noisyrl.framework.config.fields import Condition, iterate_settings
from noisyrl.framework.config.keys import is_under
from noisyrl.framework.config.layers import Layer, Overrides, make_layer, make_override_layer
from noisyrl.framework.config.parsing import parse_override, read_yaml
from noisyrl.framework.config.resolve import resolve_config
from noisyrl.framework.config.schema import Config
from noisyrl.framework.tuning.ranges import RANGE_SYNTAX_HINT, Range, is_interval, parse_range

# Other keys change the task or its measurement, which would make trials incomparable.
_SEARCHABLE_PREFIXES = ("algo", "explorer", "components", "env.kwargs", "env.num_envs", "env.frame_stack")
_SCHEMA_KEYS = ("algo.name", "explorer.name")


@dataclass(frozen=True)
class Space:
    ranges: dict[str, Range]  # each key follows the key that its condition tests
    conditions: dict[str, Condition]  # only for keys whose condition tests a searched key

    def is_active(self, key: str, sampled: Mapping[str, Any]) -> bool:
        condition = self.conditions.get(key)
        return condition is None or (condition.key in sampled and condition.test(sampled[condition.key]))

    def get_values(self, config: Config) -> dict[str, Any]:
        known = {entry.key: entry.value for entry in iterate_settings(config) if entry.has_effect}
        known |= {f"env.kwargs.{name}": value for name, value in config.env.kwargs.items()}
        return {key: known[key] for key in self.ranges if key in known}


def read_searches(search: Overrides, file: str | os.PathLike[str] | None) -> list[Layer]:
    """Returns the user's unparsed ranges in order of increasing precedence: `file`, then `search`."""
    if not isinstance(search, Mapping):
        search = dict(map(_parse_search, [search] if isinstance(search, str) else search))
    search = {key: _to_choice_lists(value) for key, value in search.items()}
    if file is None:
        return [make_override_layer(search)]
    path = Path(file).expanduser()
    tree = read_yaml(path)
    if not tree:
        raise UsageError(f"{path} is empty.")
    return [make_layer(str(path), tree, path.parent), make_override_layer(search)]


def build_space(layers: Sequence[Layer], searches: Sequence[Layer], only: bool) -> Space:
    """`layers` are the source's layers followed by the overrides, whose keys are not searched."""
    fixed = layers[-1].values
    for key, value in fixed.items():
        if is_interval(value):
            raise UsageError(f"An override fixes a key at one value. To search it, write --search {key}={value}.")
    config = resolve_config(layers)
    requested = {key: (value, search.origin) for search in searches for key, value in search.values.items()}
    searched = [key for key, (value, _) in requested.items() if value is not None]
    ranges = {} if only else _get_default_ranges(config, searched)
    ranges = {key: key_range for key, key_range in ranges.items() if key not in fixed and key not in requested}
    for key, (value, origin) in requested.items():
        try:
            if value is None:
                _check_searchable(key, config, layers)
            elif key in fixed and not origin:
                raise UsageError(f"{key} is both fixed by an override and searched. Remove one of them.")
            elif key not in fixed:
                _check_searchable(key, config, layers)
                ranges[key] = parse_range(key, value, _get_number_type(config, key))
        except UsageError as error:
            raise UsageError(f"{origin}: {error}" if origin else str(error)) from None
    if not ranges:
        raise UsageError(f"There is nothing to search. Set a range with --search KEY=RANGE. {RANGE_SYNTAX_HINT}")
    rules = {entry.key: entry.rule.only_if for entry in iterate_settings(config)}
    conditions = {
        key: rule
        for key in ranges
        if (rule := rules.get(key))
        and rule.key in ranges
        and not (rule.alternative and rule.alternative.is_met(config))
    }
    ordered_keys = sorted(ranges, key=lambda key: _get_condition_depth(key, conditions))
    space = Space({key: ranges[key] for key in ordered_keys}, conditions)
    for key in ranges:
        _validate_range(key, space, layers, config, requested[key][1] if key in requested else None)
    return space


def _to_choice_lists(value: Any) -> Any:
    """Converts tuples and arrays to lists, so that they are parsed as choices and not as a single kwarg value."""
    if isinstance(value, Mapping):
        return {name: _to_choice_lists(item) for name, item in value.items()}
    return list(value) if isinstance(value, tuple | np.ndarray) else value


def _parse_search(text: str) -> tuple[str, Any]:
    """The outer brackets of a list of choices are optional."""
    key, _, value = (part.strip() for part in text.partition("="))
    if not (key and value):
        raise UsageError(f"--search {text} must have the form KEY=RANGE. {RANGE_SYNTAX_HINT}")
    if ".." in value and "," not in value:
        return key, value
    items = parse_override(f"{key}=[{value}]")[1]
    return key, items[0] if len(items) == 1 else items


def _get_default_ranges(config: Config, searched: Sequence[str]) -> dict[str, Range]:
    """Each range is extended to include the source config's value."""
    algorithm_ranges = registry.find_component("algorithm", config.algo.name).get_search_spaces()
    known = {entry.key: entry for entry in iterate_settings(config)}
    if unknown := algorithm_ranges.keys() - known.keys():
        raise UsageError(f"The `search` of {config.algo.name} names {min(unknown)}, which is not one of its keys.")
    ranges = {}
    for key, entry in known.items():
        declared = algorithm_ranges.get(key, entry.rule.search)
        if entry.has_effect or (entry.rule.only_if and entry.rule.only_if.key in searched):
            declared = declared(_get_section(config, key)) if callable(declared) else declared
            if declared is not None:
                ranges[key] = parse_range(key, declared, _get_number_type(config, key)).extend_to(entry.value)
    return ranges


def _get_section(config: Config, key: str) -> Any:
    return operator.attrgetter(key.rpartition(".")[0])(config)


def _get_number_type(config: Config, key: str) -> type | None:
    if key.startswith("env.kwargs."):
        return None
    hint = get_type_hints(type(_get_section(config, key)))[key.rpartition(".")[2]]
    return next((number_type for number_type in (float, int) if number_type in (hint, *get_args(hint))), None)


def _get_condition_depth(key: str, conditions: Mapping[str, Condition]) -> int:
    return 1 + _get_condition_depth(conditions[key].key, conditions) if key in conditions else 0


def _check_searchable(key: str, config: Config, layers: Sequence[Layer]) -> None:
    if key.rpartition(".")[2] in ("low", "high", "min", "max") and not key.startswith("env.kwargs."):
        raise UsageError(f"{key.rpartition('.')[0]}: a range is not a mapping. {RANGE_SYNTAX_HINT}")
    if key not in (entry.key for entry in iterate_settings(config)):
        resolve_config([*layers, Layer("", {key: None})])  # raises UsageError with the nearest key
    if not is_under(key, *_SEARCHABLE_PREFIXES) or key in (*_SCHEMA_KEYS, "env.kwargs"):
        raise UsageError(
            f"{key} cannot be searched, because trials would not be comparable. `noisyrl compare` can vary it."
        )


def _validate_range(key: str, space: Space, layers: Sequence[Layer], config: Config, origin: str | None) -> None:
    """`origin` is None for a default range. A value that is invalid only in combination fails its trial instead."""
    entry = next((entry for entry in iterate_settings(config) if entry.key == key), None)
    if entry is None:
        return
    key_range, prefix = space.ranges[key], f"{origin}: " if origin else ""
    if not entry.has_effect and key not in space.conditions:
        assert entry.rule.only_if
        raise UsageError(f"{prefix}{key} would be ignored: it applies only when {entry.rule.only_if.text}.")
    if isinstance(entry.value, list) and not all(isinstance(value, list) for value in key_range.extremes):
        raise UsageError(f"{prefix}{key} is a list, so its choices must be lists, as in [[64,64],[128,128]].")
    for value in key_range.extremes if origin is not None else ():
        try:
            resolve_config([*layers, Layer("", {key: value})])
        except UsageError as error:
            if isinstance(error, InvalidValueError) and error.key == key:
                raise UsageError(f"{prefix}{error}") from None
