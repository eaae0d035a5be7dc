"""Finds, hashes and imports the user's modules, including those that a config lists under `plugins`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from noisyrl.errors import UsageError
from noisyrl.framework.user_code.modules import SCRIPT_MODULES, find_module_file, is_installed, is_noisyrl_module

_plugin_module_names: set[str] = set()  # the modules that `_import_file` has created


def is_python_file(plugin: str) -> bool:
    return plugin.endswith(".py")


def is_missing_file(plugin: str) -> bool:
    return is_python_file(plugin) and not Path(plugin).is_file()


def get_module_name(plugin: str) -> str:
    path = Path(plugin)
    return plugin if not is_python_file(plugin) else path.parent.name if path.stem == "__init__" else path.stem


def find_user_files(names: Iterable[str]) -> dict[str, Path]:
    return {name: file for name in names if (file := find_user_file(name))}


def find_user_file(name: str, directory: Path | None = None) -> Path | None:
    """`name` is a `.py` path or a module. Returns None for an installed module, a script and noisyrl's own modules.

    With `directory`, nothing is imported: a module maps to its top-level package, which is looked up there first.
    """
    if is_python_file(name):
        return Path(directory or "", Path(name).expanduser()).resolve()
    package, candidates = name.partition(".")[0], []
    if is_noisyrl_module(package) or package in SCRIPT_MODULES:
        return None
    if directory is not None:
        if not package.isidentifier() or package in sys.stdlib_module_names:
            return None
        importlib.invalidate_caches()
        name, candidates = package, [directory / f"{package}.py", directory / package / "__init__.py"]
    importable = find_module_file(name)
    if importable and is_installed(importable):
        return None
    return next((file.resolve() for file in candidates if file.is_file()), importable)


def list_module_files(file: Path) -> list[Path]:
    """Returns `file`, or all the `.py` files of the package if it is an `__init__.py`."""
    return sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]


def import_plugins(plugins: Iterable[str]) -> None:
    for plugin in plugins:
        if is_missing_file(plugin):
            raise UsageError(f"There is no file {plugin}. If that plugin has moved, add plugins=NEW_PATH.")
        try:
            if is_python_file(plugin):
                _import_file(Path(plugin).resolve())
            else:
                importlib.import_module(plugin)
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin]
            line = f" at line {frames[-1].lineno}" if frames else ""
            raise UsageError(f"plugins: importing {plugin} failed{line}: {type(error).__name__}: {error}") from error


def hash_files(plugins: Iterable[str]) -> dict[str, str]:
    """Keyed by module name, so that moving a file does not change the result."""
    files = {
        get_module_name(plugin): Path(plugin) if is_python_file(plugin) else find_module_file(plugin)
        for plugin in plugins
    }
    return {name: _hash_module(file) for name, file in files.items() if file}


def _hash_module(file: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in list_module_files(file) if path.is_file())).hexdigest()


def check_module_name(module: str, plugins: Iterable[str]) -> None:
    """Rejects `module:Class` if `module` would resolve to something other than the plugin file of that name."""
    for plugin in filter(is_python_file, plugins):
        if get_module_name(plugin) == module and find_module_file(module) != Path(plugin).resolve():
            raise UsageError(f"Rename {plugin}: Python already has another module called '{module}'.")


def _import_file(path: Path) -> None:
    # Using the file's stem lets `env.id=name:Class` and the user's `import name` resolve to this module.
    module_name = get_module_name(str(path))
    unique_name = f"{module_name.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    for name in (module_name, unique_name, "__main__"):
        if name in sys.modules and find_module_file(name) == path:
            if name == "__main__":  # importing the running script by its name would run it again
                sys.modules.setdefault(module_name, sys.modules[name])
            return
    root = str(path.parents[path.stem == "__init__"])
    if root not in sys.path:
        sys.path.append(root)
    importlib.invalidate_caches()
    # Unload a plugin of the same name from an earlier config, with its submodules.
    if is_replacement := module_name in _plugin_module_names:
        for name in [name for name in sys.modules if name.partition(".")[0] == module_name]:
            del sys.modules[name]
    is_available = is_replacement or ("." not in module_name and find_module_file(module_name) == path)
    name = module_name if is_available else unique_name
    _plugin_module_names.add(name)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
