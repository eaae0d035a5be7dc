"""Parses the `schedules` section: a setting's value as a function of the fraction of the run that is done."""

import bisect
import math
import re
from dataclasses import dataclass, fields
from typing import Any

from noisyrl.errors import InvalidValueError, suggest_name
from noisyrl.framework.config.fields import Rule, get_rule
from noisyrl.framework.config.schema import Config

_RANGE = re.compile(r"(?P<start>.+?)\.\.(?P<end>[^@]+)(@(?P<fraction>.+))?")
_SYNTAX = (
    "a number, constant, linear:START..END, cosine:START..END, exponential:START..END (each optionally followed by "
    "@FRACTION), or piecewise:FRACTION=VALUE,FRACTION=VALUE"
)


@dataclass(frozen=True)
class Schedule:
    """Interpolates between `values` at `fractions` of the run, and is constant outside them."""

    shape: str
    fractions: tuple[float, ...]
    values: tuple[float, ...]

    def compute_value(self, progress: float) -> float:
        index = bisect.bisect_right(self.fractions, progress)
        if index in (0, len(self.values)):
            return self.values[max(0, index - 1)]
        (earlier, later), (start, end) = self.fractions[index - 1 : index + 1], self.values[index - 1 : index + 1]
        weight = (progress - earlier) / (later - earlier)
        if self.shape == "exponential":
            return start * (end / start) ** weight
        return start + (end - start) * ((1 - math.cos(math.pi * weight)) / 2 if self.shape == "cosine" else weight)


def find_scheduled_settings(config: Config) -> dict[str, str]:
    """Maps each name that `schedules` accepts to a field of `algo`."""
    rules = {field.name: get_rule(config.algo, field.name) for field in fields(config.algo)}
    return {
        rule.scheduling.name or name: name
        for name, rule in rules.items()
        if rule.scheduling and (rule.only_if is None or rule.only_if.is_met(config))
    }


def parse_schedule(config: Config, name: str, definition: Any) -> Schedule:
    key, settings = f"schedules.{name}", find_scheduled_settings(config)
    if name not in settings:
        raise InvalidValueError(
            f"{key}: with these settings, {config.algo.name} cannot schedule '{name}'. {suggest_name(name, settings)}",
            key,
        )
    try:
        schedule = _parse_definition(str(definition), getattr(config.algo, settings[name]))
    except ValueError:
        raise InvalidValueError(f"{key} cannot be {definition!r}: it must be {_SYNTAX}.", key) from None
    if requirement := _find_violation(schedule, get_rule(config.algo, settings[name])):
        raise InvalidValueError(f"{key} cannot be {definition!r}: {requirement}.", key)
    return schedule


def _parse_definition(text: str, setting_value: float) -> Schedule:
    shape, _, arguments = "".join(text.lower().split()).partition(":")
    if shape == "piecewise":
        points = [point.split("=") for point in arguments.split(",")]
        fractions, values = zip(*(map(float, point) for point in points), strict=True)
        return Schedule(shape, fractions, values)
    if shape in ("linear", "cosine", "exponential") and (match := _RANGE.fullmatch(arguments)):
        return Schedule(shape, (0, float(match["fraction"] or 1)), (float(match["start"]), float(match["end"])))
    return Schedule("constant", (0,), (float(arguments or setting_value) if shape == "constant" else float(text),))


def _find_violation(schedule: Schedule, rule: Rule) -> str | None:
    fractions, may_be_zero = schedule.fractions, rule.scheduling is not None and rule.scheduling.may_be_zero
    if list(fractions) != sorted(fractions) or not all(0 <= fraction <= 1 for fraction in fractions):
        return "fractions of the run must be in increasing order, from 0 to 1"
    if schedule.shape == "exponential" and min(schedule.values) <= 0:
        return "an exponential schedule needs values above 0"
    requirement = rule.find_violation([value for value in schedule.values if value or not may_be_zero])
    return requirement and f"each value must be {requirement}"
