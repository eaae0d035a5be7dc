"""Detects side effects and value-dependent control flow, which a traced graph would silently omit."""

import gc
import operator
import random
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noisyrl.framework.engine.mode import OperatorMode
from noisyrl.framework.user_code.modules import classify_module, is_user_module

_VALUE_READERS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__repr__", "__format__"}
_NUMPY_ADVICE = "Use torch operators, and convert a NumPy table to a tensor in __init__, with torch.as_tensor."
_BRANCH_ADVICE = "Keep values in tensors, and select between them with torch.where."
RANDOM_ADVICE = "Draw random numbers with torch.rand or torch.randn, with no generator argument."
_MAX_DEPTH = 12
_MAX_ITEMS = 256


class NotTraceableError(Exception):
    """A graph would not behave as the function does. The message completes "cannot be traced: ..."."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice

    def describe_with_location(self) -> str:
        """Appends the innermost line of the user's code in the traceback, if there is one."""
        for frame, line_number in reversed(list(traceback.walk_tb(self.__traceback__))):
            if is_user_module(frame.f_globals.get("__name__", "")):
                return f"{self}, at {frame.f_code.co_filename}:{line_number}"
        return str(self)


class _GeneratorState(NamedTuple):
    value: object


class _NoValueReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _VALUE_READERS:
            advice = _NUMPY_ADVICE if name in ("numpy", "__array__") else _BRANCH_ADVICE
            raise NotTraceableError(f"it reads a tensor's value into Python ({name.strip('_')})", advice)
        return func(*args, **(kwargs or {}))


class _NoValueDependentOperators(OperatorMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.index.Tensor:
            is_dynamic = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_dynamic = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if is_dynamic:
            reason = f"a shape or a Python number in it depends on a tensor's values ({func.overloadpacket})"
            raise NotTraceableError(reason, _BRANCH_ADVICE)
        return func(*args, **(kwargs or {}))


class UncheckedOneHot(TorchFunctionMode):
    """Torch's `one_hot` reads its input's values only to check their range, which would make a loss untraceable."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        count = [kwargs.get("num_classes", -1), *args[1:]][-1] if func is torch.nn.functional.one_hot and args else -1
        if count > 0:
            return (args[0].unsqueeze(-1) == torch.arange(count, device=args[0].device)).long()
        return func(*args, **kwargs)


@contextmanager
def forbid_value_reads() -> Iterator[None]:
    """Raises NotTraceableError when the enclosed code reads a tensor's values into Python."""
    with _NoValueReads(), _NoValueDependentOperators():
        yield


@contextmanager
def forbid_side_effects(roots: dict[str, object]) -> Iterator[None]:
    """Raises NotTraceableError if the enclosed code changes a global generator or anything reachable from `roots`."""
    before = _snapshot_python_state(roots)
    yield
    after = _snapshot_python_state(roots)
    for path in (*before, *after):
        if before.get(path) != after.get(path):
            is_generator = isinstance(after.get(path), _GeneratorState)
            raise NotTraceableError(f"it changes Python state ({path})", RANDOM_ADVICE if is_generator else "")


def _snapshot_python_state(roots: dict[str, object]) -> dict[str, object]:
    state: dict[str, object] = {
        "Python's random generator": _GeneratorState(random.getstate()),
        "NumPy's random generator": _GeneratorState(repr(np.random.get_state(legacy=False))),  # noqa: NPY002
    }
    seen: set[int] = set()
    queue = deque((name, root, 0) for name, root in roots.items())
    while queue:
        path, value, depth = queue.popleft()
        if (fingerprint := _compute_fingerprint(value)) is not None:
            state[path] = fingerprint
        if id(value) not in seen and depth < _MAX_DEPTH:
            seen.add(id(value))
            queue.extend((f"{path}.{name}", member, depth + 1) for name, member in _get_members(value))
    return state


def _compute_fingerprint(value: Any) -> object:
    """Returns a value that changes when `value` is mutated, ignoring its members."""
    if isinstance(value, bool | int | float | str | bytes | np.generic):
        return repr(value)
    if isinstance(value, Tensor):
        return value.data_ptr()  # in-place writes are traced; rebinding a name to a new tensor is not
    if isinstance(value, np.ndarray):
        return value.flat[: _MAX_ITEMS**2].tobytes()
    if isinstance(value, np.random.Generator):
        return _GeneratorState(repr(value.bit_generator.state))
    if isinstance(value, np.random.BitGenerator):
        return _GeneratorState(repr(value.state))
    if isinstance(value, np.random.RandomState):
        return _GeneratorState(repr(value.get_state(legacy=False)))
    if isinstance(value, random.Random):
        return _GeneratorState(value.getstate())
    if isinstance(value, list | dict | set | deque):
        return len(value)
    if type(value).__module__ == "builtins" and isinstance(value, Iterator):
        return operator.length_hint(value)
    return repr(value) if type(value).__module__ == "itertools" else None


def _get_members(value: Any) -> Sequence[tuple[object, object]]:
    if isinstance(value, dict):
        return list(value.items())[:_MAX_ITEMS]
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))[-_MAX_ITEMS:]
    if isinstance(value, MethodType):
        return [("self", value.__self__), (value.__name__, value.__func__)]
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, staticmethod | classmethod):
        return [("func", value.__func__)]
    if isinstance(value, FunctionType):
        return [] if _is_library(value.__module__) else _get_referenced_objects(value)
    if isinstance(value, ModuleType | Tensor):
        return []
    if isinstance(value, type):
        return [(name, member) for name, member in _get_class_members(value) if not name.startswith("__")]
    if isinstance(value, GeneratorType):
        return list(value.gi_frame.f_locals.items()) if value.gi_frame else []
    if type(value).__module__ == "itertools":
        return list(enumerate(gc.get_referents(value)))  # its underlying iterators
    slots = [name for name, member in _get_class_members(type(value)) if isinstance(member, MemberDescriptorType)]
    attributes = [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]
    if hasattr(value, "reset_noise"):  # a noisy layer replaces its noise before each use
        attributes = [item for item in attributes if item[0] != "_buffers" and not isinstance(item[1], Tensor)]
    return [*attributes, (type(value).__name__, type(value))]


def _get_class_members(cls: type) -> list[tuple[str, object]]:
    """Includes inherited members, except those of a library's classes."""
    return [item for base in cls.__mro__ if not _is_library(base.__module__) for item in vars(base).items()]


def _get_referenced_objects(function: FunctionType) -> list[tuple[object, object]]:
    names = get_referenced_names(function.__code__)
    referenced: list[tuple[object, object]] = [("defaults", function.__defaults__), *vars(function).items()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the name is not bound yet
            referenced.append((name, cell.cell_contents))
    for name in sorted(names & function.__globals__.keys()):
        value = function.__globals__[name]
        referenced.append((name, value))
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            referenced += [(f"{name}.{key}", vars(value)[key]) for key in sorted(names & vars(value).keys())]
    return referenced


def get_referenced_names(code: CodeType) -> set[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(get_referenced_names, nested))


def _is_library(module: str | None) -> bool:
    return classify_module(module or "") in ("framework", "library")
