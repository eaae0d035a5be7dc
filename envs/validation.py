"""Converts environment outputs to the storage types, and reports invalid or ambiguous values."""

import re
import reprlib
import signal
import traceback
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.errors import RunError, UsageError

MAX_REWARD = float(np.finfo(np.float32).max)
STEP_FIELDS = ("observation", "reward", "terminated", "truncated", "info")
RESET_FIELDS = ("observation", "info")
# Constants, because a union in an isinstance() call would be rebuilt at every step.
SEQUENCE_TYPES = (tuple, list)
NUMBER_TYPES = frozenset([float, int, np.float64, np.float32, np.int64])
_FLAG_TYPES = (bool, np.bool_)


class InvalidValue(UsageError):
    """The message names the field and its value. A check of a whole batch sets `row`."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class InvalidEnvOutput(RunError):
    """An environment returned an invalid value during a run."""


def format_value(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return " ".join(np.array2string(np.asarray(value), threshold=12, edgeitems=2, separator=", ").split())
    return reprlib.repr(value)


def unpack_result(result: Any, method: str, fields: tuple[str, ...]) -> tuple[Any, ...]:
    is_sequence = isinstance(result, SEQUENCE_TYPES)
    if not (is_sequence and len(result) == len(fields) and isinstance(result[-1], Mapping)):
        if is_sequence and len(result) == len(fields) and (method == "step" or result[-1] is None):
            raise InvalidValue(f"info is {format_value(result[-1])}; expected a dict, which may be empty.")
        actual = f"{len(result)} values" if is_sequence else f"a {type(result).__name__}"
        raise InvalidValue(_describe_signature(method, fields, f"{actual}, {format_value(result)}"))
    return tuple(result)


def describe_env_error(error: BaseException, method: str, fields: tuple[str, ...]) -> str | None:
    """Return a message for an `error` raised by the environment, or None if its traceback is more useful."""
    if isinstance(error, InvalidValue):
        return str(error)
    if isinstance(error, SystemExit):  # noisyrl's SIGTERM handler also raises SystemExit
        return None if error.code == 128 + signal.SIGTERM else f"{method}() called sys.exit({error.code!r})."
    if method == "reset" and re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
        return (
            "reset() must take the keywords seed and options, and return (observation, info), as in the Gymnasium API."
        )
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    if frame.f_globals.get("__name__", "").startswith("gymnasium.") and "values to unpack" in str(error):
        return _describe_signature(method, fields, str(error).replace(" to unpack", ""))  # raised in a wrapper
    return None


def _describe_signature(method: str, fields: tuple[str, ...], actual: str) -> str:
    return f"{method}() must return ({', '.join(fields)}), as in the Gymnasium API, and returned {actual}."


def as_real_array(value: Any) -> NDArray[Any] | None:
    """Return None unless `value` holds real numbers or booleans. NumPy would also convert strings and None."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "requires_grad") else value)
    except (TypeError, ValueError, RuntimeError):  # ragged, or a tensor that NumPy cannot read
        return None
    if array.dtype.kind == "O" and all(isinstance(item, Real | np.bool_) for item in array.flat):
        return array.astype(float)
    return array if array.dtype.kind in "biuf" else None


def as_scalar_reward(reward: Any) -> float | None:
    """None unless `reward` is one number that is finite in float32."""
    if type(reward) not in NUMBER_TYPES:
        array = None if isinstance(reward, str | bytes) else as_real_array(reward)
        if array is not None and array.size == 1:
            reward = array.item()
        elif hasattr(reward, "shape") or not hasattr(reward, "__float__"):
            return None
    number = float(reward)
    return number if -MAX_REWARD <= number <= MAX_REWARD else None


def convert_reward(reward: Any) -> float:
    if (number := as_scalar_reward(reward)) is None:
        raise InvalidValue(f"reward is {format_value(reward)}; expected one number that is finite in float32.")
    return number


def convert_flag(flag: Any, name: str) -> bool:
    if isinstance(flag, _FLAG_TYPES):
        return bool(flag)
    array = as_real_array(flag)
    if array is None or array.size != 1 or array.item() not in (0, 1):
        raise InvalidValue(f"{name} is {format_value(flag)}; expected True or False.")
    return bool(array.item())


def convert_rewards(rewards: Any, env_count: int) -> NDArray[Any]:
    array = _convert_per_env_values(rewards, "reward", env_count)
    if not float(np.vdot(array, array)) <= MAX_REWARD:  # a fast test, which large valid rewards fail too
        _require_all(array, np.abs(array, dtype=float) <= MAX_REWARD, "reward", "a number that is finite in float32")
    return array


def convert_flags(flags: Any, name: str, env_count: int) -> NDArray[np.bool_]:
    array = _convert_per_env_values(flags, name, env_count)
    if array.dtype.kind != "b":
        _require_all(array, (array == 0) | (array == 1), name, "True or False")
    return array.astype(bool, copy=False)


def _convert_per_env_values(values: Any, name: str, env_count: int) -> NDArray[Any]:
    if type(values) is np.ndarray and values.shape == (env_count,) and values.dtype.kind in "biuf":
        return values
    array = as_real_array(values)
    if array is None or array.size != env_count or array.squeeze().ndim > 1:
        raise InvalidValue(f"{name} is {format_value(values)}; expected one for each of the {env_count} environments.")
    return array.reshape(env_count)


def _require_all(values: NDArray[Any], is_valid: NDArray[np.bool_], name: str, expected: str) -> None:
    for row in np.flatnonzero(~is_valid)[:1].tolist():
        raise InvalidValue(f"{name} is {values[row]}; expected {expected}.", row)
