"""Classifies modules by origin and finds their files."""

import importlib.util
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Literal

ModuleKind = Literal["framework", "algorithm", "library", "installed", "local"]

SCRIPT_MODULES = ("__main__", "__mp_main__")

_LIBRARIES = {"torch", "numpy", "gymnasium", *sys.stdlib_module_names}
_PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")


def classify_module(name: str) -> ModuleKind:
    """Imports nothing. "algorithm" is `noisyrl.algos`, and "framework" is the rest of noisyrl.

    "library" is torch, NumPy, Gymnasium or the standard library. A script or a module without a file is "local".
    """
    package = name.partition(".")[0]
    if package == "noisyrl":
        return "algorithm" if f"{name}.".startswith("noisyrl.algos.") else "framework"
    if package in SCRIPT_MODULES:
        return "local"
    if package in _LIBRARIES:
        return "library"
    return "installed" if is_installed(_get_loaded_file(name) or find_module_file(package) or "") else "local"


def is_noisyrl_module(name: str) -> bool:
    return classify_module(name) in ("framework", "algorithm")


def is_user_module(name: str) -> bool:
    return classify_module(name) in ("installed", "local")


def is_script_module(name: str) -> bool:
    return name in SCRIPT_MODULES or (name in sys.modules and getattr(sys.modules[name], "__spec__", None) is None)


def is_user_class(cls: type) -> bool:
    """A class from `exec` or `type()` can name a standard module, such as `builtins`, that does not define it."""
    if cls.__module__ in sys.stdlib_module_names:
        return getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls
    return is_user_module(cls.__module__)


def is_installed(path: str | Path) -> bool:
    return str(path).startswith(_STDLIB_DIRECTORY) or not _PACKAGE_DIRECTORIES.isdisjoint(Path(path).parts)


def find_module_file(name: str) -> Path | None:
    """Does not import the module, but imports its parent packages."""
    if (file := _get_loaded_file(name)) is None:
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
            file = spec.origin if spec and spec.has_location else None
    return Path(file).resolve() if file else None


def _get_loaded_file(name: str) -> str | None:
    """Reads `__dict__`, because `getattr` can trigger a lazy module's imports."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None
