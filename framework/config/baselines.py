"""Lets a config name a plain function as a baseline policy. Imports no torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.user_code.modules import is_script_module

BASELINE = "baseline"  # the name of the algorithm that acts with such a function
Baseline = Callable[[Any], Any]  # from an observation to an action, in the environment's spaces


def describe_baseline(function: Baseline) -> dict[str, Any]:
    """Returns the settings that select `function`. One that another process cannot import is registered in this one."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    if not name.isidentifier():
        raise UsageError(f"A baseline is known by its name, so define it with `def`. Got {function!r}.")
    is_importable = not is_script_module(module) and getattr(sys.modules.get(module), name, None) is function
    if not is_importable:
        registry.register("baseline", name)(function)  # type: ignore[type-var]
    return {"algo.name": BASELINE, "algo.function": f"{module}:{name}" if is_importable else name}


def find_baseline(name: str) -> Baseline:
    module, _, attribute = name.rpartition(":")
    if not module:
        return registry.find_component("baseline", name)
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"algo.function={name} cannot be imported: {error}.") from None
