"""Detects a misnamed optional method of a tensor environment, which the framework would silently never call."""

import difflib
import inspect
import re
from types import FunctionType

from noisyrl.envs.tensor.env import TensorEnv
from noisyrl.errors import UsageError
from noisyrl.framework.engine.purity import get_referenced_names

_METHODS_BY_STEM = {
    **dict.fromkeys(["actionmask", "mask", "validaction", "legalaction"], "get_action_mask"),
    **dict.fromkeys(["truncated", "truncation"], "is_truncated"),
    "info": "get_info",
    "render": "render",
}
_MIN_SIMILARITY = 0.8


def check_method_names(env_class: type[TensorEnv]) -> None:
    """A private method, or one that another method uses, is a helper and may have any name."""
    members = [(name, member) for base in env_class.__mro__ for name, member in vars(base).items()]
    unwrapped = [(name, inspect.unwrap(member)) for name, member in members if inspect.isroutine(member)]
    functions = [(name, member) for name, member in unwrapped if isinstance(member, FunctionType)]
    used_names = set().union(*(get_referenced_names(function.__code__) - {name} for name, function in functions))
    for name, _ in functions:
        if name.startswith("_") or name in used_names or hasattr(TensorEnv, name):
            continue
        stem = re.sub(r"^(get|is|compute)|s$", "", name.lower().replace("_", ""))
        for match in difflib.get_close_matches(stem, _METHODS_BY_STEM, 1, _MIN_SIMILARITY):
            method = _METHODS_BY_STEM[match]
            if getattr(env_class, method) is getattr(TensorEnv, method):
                raise UsageError(
                    f"{env_class.__name__}.{name}() would never be called. "
                    f"Rename it to {method}(self, state), or to _{name} if it is a helper."
                )
