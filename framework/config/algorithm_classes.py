"""Lets a config name an Algorithm subclass that was passed from Python, registered or not. Imports no torch."""

import sys
from collections.abc import Iterator
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.user_code.modules import is_noisyrl_module


def describe_algorithm_class(algorithm: type) -> dict[str, Any]:
    """Returns its `algo.name`, and its module under `plugins` if another process can import it from there."""
    if algorithm not in _iterate_subclasses():
        raise UsageError(f"source must be a subclass of noisyrl.Algorithm, not {algorithm.__name__}.")
    names = [name for name, registered in registry.load_components("algorithm").items() if registered is algorithm]
    if not names:
        registry.register("algorithm", algorithm.__name__)(algorithm)
    module = algorithm.__module__
    is_importable = getattr(sys.modules.get(module), algorithm.__name__, None) is algorithm
    plugins = [module] if is_importable and module != "__main__" and not is_noisyrl_module(module) else []
    return {"algo.name": names[0] if names else algorithm.__name__, "plugins": plugins}


def register_by_class_name(name: str) -> None:
    """Registers the class of a stored run in a process that has defined or imported it but not trained it."""
    matches = [item for item in _iterate_subclasses() if item.__name__ == name]
    if matches and name not in registry.list_names("algorithm"):
        for algorithm in matches:  # classes from different modules conflict; within a module the last one is used
            if not is_noisyrl_module(algorithm.__module__):
                registry.register("algorithm", name)(algorithm)


def _iterate_subclasses() -> Iterator[type]:
    """Yields nothing until the base class has been imported."""
    module = sys.modules.get("noisyrl.framework.algorithm")
    pending = module.Algorithm.__subclasses__() if module else []
    while pending:
        yield (subclass := pending.pop(0))
        pending += subclass.__subclasses__()
