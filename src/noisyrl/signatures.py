"""Reads the parameters of users' functions."""

import inspect
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Accepts annotations that cannot be evaluated, such as a name imported only under `TYPE_CHECKING`."""
    try:
        return inspect.signature(function)
    except NameError:
        from annotationlib import Format  # imported here: GPU images have an older Python, which lacks it

        return inspect.signature(function, annotation_format=Format.STRING)
