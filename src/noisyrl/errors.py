"""The errors that the command line reports as one message, with no traceback."""

import difflib
import numbers
from collections.abc import Iterable


class UsageError(ValueError):
    """An invalid key, value, name or file. Exit status 2."""


class InvalidValueError(UsageError):
    """The value of the setting `key` has the wrong type or is out of range, regardless of other settings."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class MissingMetricError(UsageError):
    """The run at `path` has no value for a metric. `reason` is the message without the path."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


class RunError(RuntimeError):
    """The run cannot continue, for a known cause. Exit status 1."""


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest match in `known`, or else lists all of them."""
    names = sorted(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    if matches := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[matches[0]]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def require_count(option: str, value: object, minimum: int, maximum: int) -> None:
    if not (isinstance(value, numbers.Integral) and minimum <= int(value) <= maximum):
        raise UsageError(f"--{option} must be an integer from {minimum} to {maximum:,}, not {value!r}.")
