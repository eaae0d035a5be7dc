"""Declares a setting with its description and its valid values."""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# The search range in `noisyrl tune`: "0..1", "log:1e-4..1e-2", a list of choices, None for no search, or a function
# from the settings to one of those.
Search = str | list[Any] | Callable[[Any], str | list[Any] | None] | None


@dataclass(frozen=True)
class Condition:
    """When a setting has an effect, as a test of another key."""

    key: str
    requirement: str
    test: Callable[[Any], bool]
    alternative: "Condition | None" = None  # suffices too

    @property
    def text(self) -> str:
        return f"{self.key} is {self.requirement}" + (f", or {self.alternative.text}" if self.alternative else "")

    def is_met(self, config: Any) -> bool:
        """A key that the algorithm does not define is tested as None."""
        value = config
        for name in self.key.split("."):
            value = getattr(value, name, None)
        return self.test(value) or (self.alternative is not None and self.alternative.is_met(config))


@dataclass(frozen=True)
class Scheduling:
    """How an entry of `schedules` replaces a setting, and the settings that would otherwise make it change."""

    is_tensor: bool = True  # a graph reads it
    name: str = ""  # under `schedules`, if it is not the setting's
    end_fields: tuple[str, ...] = ()  # take the same value
    factor_fields: tuple[str, ...] = ()  # become 1
    may_be_zero: bool = False  # even if the setting may not


@dataclass(frozen=True)
class Rule:
    help: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    choices: Sequence[str] = ()
    only_if: Condition | None = None
    search: Search = None
    scheduling: Scheduling | None = None

    def find_violation(self, value: Any) -> str | None:
        """Returns the requirement that `value`, or an item of it, violates, or None."""
        if isinstance(value, list):
            return next(filter(None, map(self.find_violation, value)), None)
        if self.choices and value is not None and value not in self.choices:
            return f"one of {', '.join(self.choices)}"
        if not isinstance(value, int | float):
            return None
        if isinstance(value, float) and not math.isfinite(value):
            return "a finite number"
        if abs(value) >= 2**63:
            return "smaller than 2**63"
        comparisons = [
            ("at least", operator.ge, self.at_least),
            ("above", operator.gt, self.above),
            ("at most", operator.le, self.at_most),
        ]
        limits = [(label, compare, bound) for label, compare, bound in comparisons if bound is not None]
        if all(compare(value, bound) for _, compare, bound in limits):
            return None
        return " and ".join(f"{label} {bound}" for label, _, bound in limits)


def setting(
    default: Any,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: Sequence[str] = (),
    only_if: Condition | None = None,
    search: Search = None,
    scheduled: bool | Scheduling = False,
) -> Any:
    """A dataclass field whose range is checked before a run starts. `search` is its range in `noisyrl tune`.

    If it is `scheduled` and `schedules` names it, a loss reads it as a scalar tensor.
    """
    scheduling = Scheduling() if scheduled is True else scheduled or None
    metadata = {"rule": Rule(help, at_least, above, at_most, choices, only_if, search, scheduling)}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def get_rule(section: Any, name: str) -> Rule:
    """A subclass that only overrides a default inherits the rule of its base."""
    for base in type(section).__mro__:
        field = getattr(base, "__dataclass_fields__", {}).get(name)
        if field is not None and "rule" in field.metadata:
            return field.metadata["rule"]
    return Rule()


@dataclass(frozen=True)
class SettingEntry:
    key: str
    value: Any
    rule: Rule
    has_effect: bool


def iterate_settings(config: Any, prefix: str = "") -> Iterator[SettingEntry]:
    """Yields every setting whose dotted key starts with `prefix`."""
    section = operator.attrgetter(prefix.rstrip("."))(config) if prefix else config
    for field in dataclasses.fields(section):
        value, rule = getattr(section, field.name), get_rule(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from iterate_settings(config, f"{prefix}{field.name}.")
        else:
            yield SettingEntry(prefix + field.name, value, rule, rule.only_if is None or rule.only_if.is_met(config))
