"""Encodes the kwargs of environments and wrappers as plain data for a config, and decodes them for the constructors."""

import base64
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.errors import UsageError
from noisyrl.framework.config.keys import KWARGS_KEYS, WRAPPER_KEYS, is_under
from noisyrl.framework.config.references import is_secret, resolve_references, store_secret

TUPLE, ARRAY, NPY = "$tuple", "$array", "$npy"

_MAX_LISTED_ELEMENTS = 256
_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")
_ESCAPED_INTERPOLATION = re.compile(r"(\\*)\1\\\$\{")

_Converter = Callable[[str, Any], Any]


def encode_setting(key: str, value: Any) -> Any:
    """Converts a Python value to YAML-compatible data. Only kwargs preserve arrays and tuples."""
    return _convert_kwargs(key, value, _encode_argument, _to_plain_data)


def seal_setting(key: str, value: Any) -> Any:
    """Replaces each literal secret in the kwargs of an encoded setting with a reference."""
    return _convert_kwargs(key, value, _seal_argument, lambda other: other)


def seal_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: seal_setting(key, value) for key, value in settings.items()}


def decode_kwargs(
    kwargs: Mapping[str, Any], wrappers: Sequence[Mapping[str, Any]]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns `env.kwargs` and `env.wrappers`, with arrays and tuples decoded and references resolved."""
    return decode_argument("env.kwargs", kwargs), [
        {**wrapper, "kwargs": decode_argument(f"env.wrappers[{index}].kwargs", wrapper["kwargs"])}
        for index, wrapper in enumerate(wrappers)
    ]


def strip_tags(value: Any) -> Any:
    """Converts an encoded value for display, with lists instead of tuples and small arrays."""
    if isinstance(value, dict):
        if NPY in value:
            return "array"
        tag = next((tag for tag in (TUPLE, ARRAY) if tag in value), None)
        return strip_tags(value[tag]) if tag else {name: strip_tags(item) for name, item in value.items()}
    return list(map(strip_tags, value)) if isinstance(value, list) else value


def _convert_kwargs(key: str, value: Any, convert_argument: _Converter, convert_other: Callable[[Any], Any]) -> Any:
    if is_under(key, *KWARGS_KEYS):
        return convert_argument(key, value)
    if key in WRAPPER_KEYS and isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value):
        return [
            {
                name: convert_argument(f"{key}[{index}].kwargs", item) if name == "kwargs" else convert_other(item)
                for name, item in wrapper.items()
            }
            for index, wrapper in enumerate(value)
        ]
    return convert_other(value)


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _to_plain_data(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_to_plain_data, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _encode_argument(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _encode_argument(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, np.ndarray):
        return _encode_array(key, value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = [_encode_argument(key, item) for item in value]
        return {TUPLE: items} if isinstance(value, tuple) else items
    return _to_plain_data(value)


def _encode_array(key: str, array: NDArray[Any]) -> dict[str, Any]:
    """Uses a readable list for a small array, and NPY where a YAML list would be inexact or large."""
    if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
        raise UsageError(f"{key} is a masked array or has dtype=object, which a config cannot store. Pass a list.")
    is_real = array.dtype.kind in "biuf" and array.itemsize <= 8
    if is_real and 0 < array.size <= _MAX_LISTED_ELEMENTS and np.isfinite(array).all():
        return {ARRAY: array.tolist(), "dtype": str(array.dtype)}
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return {NPY: base64.b64encode(buffer.getvalue()).decode()}


def _seal_argument(key: str, value: Any) -> Any:
    if isinstance(value, dict) and not (ARRAY in value or NPY in value):
        return {name: _seal_argument(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_seal_argument(key, item) for item in value]
    if not is_secret(key, value) or value == "???" or _INTERPOLATION.search(str(value)):
        return value
    return store_secret(_ESCAPED_INTERPOLATION.sub(r"\1${", value) if isinstance(value, str) else value)


def decode_argument(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return resolve_references(key, value)
    if isinstance(value, list):
        return [decode_argument(key, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if ARRAY in value or NPY in value:
        return _decode_array(key, value)
    if TUPLE in value:
        if len(value) > 1 or not isinstance(value[TUPLE], list):
            raise UsageError(f"{key}: a tuple has the form {{{TUPLE}: [1, 2]}}.")
        return tuple(decode_argument(key, value[TUPLE]))
    return {name: decode_argument(f"{key}.{name}", item) for name, item in value.items()}


def _decode_array(key: str, fields: Mapping[str, Any]) -> NDArray[Any]:
    try:
        if fields.keys() == {NPY}:
            return np.lib.format.read_array(io.BytesIO(base64.b64decode(fields[NPY])), allow_pickle=False)
        if not fields.keys() <= {ARRAY, "dtype"}:
            raise ValueError(f"it has the keys {list(fields)}")
        array = np.array(fields[ARRAY], fields.get("dtype"))
        if array.dtype.kind in "biu" and array.tolist() != fields[ARRAY]:
            raise ValueError(f"{array.dtype} cannot represent its elements")
        return array
    except (ValueError, TypeError, OverflowError, EOFError, MemoryError) as error:
        raise UsageError(f"{key} is not an array of the form {{{ARRAY}: [1, 2], dtype: int64}}: {error}.") from None
