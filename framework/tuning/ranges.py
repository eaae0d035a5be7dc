"""The search range of one key, and its syntax."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from noisyrl.errors import UsageError

RANGE_SYNTAX_HINT = "Write LOW..HIGH, log:LOW..HIGH, or choices such as [1,3,5]."
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
_INTERVAL = re.compile(rf"(log\s*:?)?\s*({_NUMBER})\s*\.\.(?!\.)\s*({_NUMBER})", re.IGNORECASE)


@dataclass(frozen=True)
class Interval:
    """A closed interval. It is an integer range if the bounds are of type `int`."""

    low: float
    high: float
    is_log: bool = False

    def __str__(self) -> str:
        return f"{'log:' * self.is_log}{self.low!r}..{self.high!r}"

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    def round_value(self, value: float) -> float:
        """Rounds to three significant digits of the range, so that sampled values are readable."""
        scale = min(value, self.high - self.low) if self.is_log else self.high - self.low
        return min(self.high, max(self.low, round(value, 2 - math.floor(math.log10(scale)))))

    def extend_to(self, value: Any) -> "Interval":
        if value is None or (self.is_log and value <= 0):
            return self
        return replace(self, low=min(self.low, value), high=max(self.high, value))


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def __str__(self) -> str:
        return format_override_value(self.values)

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    @property
    def extremes(self) -> list[Any]:
        return self.values

    def extend_to(self, value: Any) -> "Choices":
        return self if value in self else Choices([*self.values, value])


Range = Interval | Choices


def is_interval(spec: Any) -> bool:
    return isinstance(spec, str) and _INTERVAL.fullmatch(spec.strip()) is not None


def parse_range(key: str, spec: Any, number_type: type | None) -> Range:
    """`number_type` is the key's declared `int` or `float`. If None, it is inferred from the bounds' literals."""
    if isinstance(spec, list):
        values = [value for index, value in enumerate(spec) if value not in spec[:index]]
        if len(values) < 2:
            raise UsageError(f"{key} needs at least two choices. To fix it at one value, use an override.")
        return Choices(values)
    match = _INTERVAL.fullmatch(spec.strip()) if isinstance(spec, str) else None
    if match is None:
        raise UsageError(f"{key}: {spec} is not a range. {RANGE_SYNTAX_HINT}")
    is_log, low, high = bool(match[1]), float(match[2]), float(match[3])
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"{key}: the bounds of {spec} must be finite, with LOW < HIGH.")
    if is_log and low <= 0:
        raise UsageError(f"{key}: the bounds of the log range {spec} must be positive.")
    has_integer_literals = all(bound.lstrip("+-").isdigit() for bound in match.group(2, 3))
    if number_type is float or (number_type is None and not has_integer_literals):
        return Interval(low, high, is_log)
    if not (low.is_integer() and high.is_integer()):
        raise UsageError(f"{key} is an integer, so the bounds of {spec} must be integers.")
    return Interval(int(low), int(high), is_log)


def format_override_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(format_override_value, value))}]"
    return value if isinstance(value, str) else json.dumps(value)
