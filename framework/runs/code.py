"""Finds and hashes the code, other than noisyrl's own, that a run depends on."""

import ast
import hashlib
import os
import struct
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import load_env_creator

from noisyrl.envs.factory import Creator
from noisyrl.envs.lookup import find_spec, find_wrapper
from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.config.baselines import find_baseline
from noisyrl.framework.config.schema import Config
from noisyrl.framework.runs.identity import SCRIPT, SCRIPT_ENV, SYNTAX_HASH_PREFIX, Sources
from noisyrl.framework.user_code.modules import SCRIPT_MODULES, find_module_file, is_script_module, is_user_module
from noisyrl.framework.user_code.outline import Outline, get_defining_module, is_from_script, is_inline
from noisyrl.framework.user_code.plugins import (
    find_user_file,
    find_user_files,
    get_module_name,
    hash_files,
    list_module_files,
)

INIT_FROM = "init_from"

# Maps a script's hash after training has changed its variables to its hashes before training.
_original_script_hashes: dict[str, dict[str, str]] = {}


def compute_code_hashes(config: Config, env: Creator | None = None) -> dict[str, str]:
    """Hashes the plugins, the modules that define the components and environment, and their local imports.

    The plugins must have been imported. `env` replaces `env.id`.
    """
    hashes = hash_files(_list_modules(config, env))
    definitions = {SCRIPT: _list_definitions(config, env), SCRIPT_ENV: [_get_env_definition(config, env)]}
    found = {name: _hash_script(group, config, env) for name, group in definitions.items()}
    hashes |= {name: digest for name, digest in _original_script_hashes.get(found[SCRIPT], found).items() if digest}
    if config.train.init_from:  # a checkpoint's manifest has the checksum of each part
        manifests = sorted(Path(config.train.init_from, "checkpoints").glob("*.json"))
        hashes[INIT_FROM] = _hash_bytes(b"".join(file.read_bytes() for file in manifests))
    return hashes


def find_code_sources(config: Config, env: Creator | None = None) -> Sources:
    """A module belongs to the environment if it defines it or is imported by a module that does."""
    names = _list_modules(config, env)
    paths = {get_module_name(name): find_user_file(name) or _find_hashable_file(name) for name in names}
    registering_module = config.env.id.rpartition(":")[0] if env is None else ""
    roots = {*_find_defining_modules([_get_env_definition(config, env)], env), registering_module} - {""}
    env_files = set(map(_find_hashable_file, _add_local_imports(roots, ())))
    files = {name: f"{name}/" if path.stem == "__init__" else path.name for name, path in paths.items() if path}
    modules = sorted(name for name in files if paths[name] in env_files)
    return Sources(files | {SCRIPT: SCRIPT, SCRIPT_ENV: SCRIPT}, [*modules, SCRIPT_ENV])


@contextmanager
def track_code_hashes(config: Config, env: Creator | None = None) -> Iterator[dict[str, str]]:
    """Yields the hashes. Changes to the script's variables inside the block, such as counters, do not alter them."""
    hashes = compute_code_hashes(config, env)
    try:
        yield hashes
    finally:
        if SCRIPT in hashes:
            alias_script_hash(hashes, config, env)


def alias_script_hash(hashes: dict[str, str], config: Config, env: Creator | None = None) -> None:
    script_hash = _hash_script(_list_definitions(config, env), config, env)
    _original_script_hashes[script_hash] = {name: hashes.get(name, "") for name in (SCRIPT, SCRIPT_ENV)}


def find_local_dependencies(config: Config) -> dict[str, Path]:
    """Maps each local module that `config` depends on, imported yet or not, to its file."""
    files = {}
    for name, root in find_user_files(_list_modules(config)).items():
        for file in _list_user_sources(name):
            inner = file.relative_to(root.parent).with_suffix("").parts if root.stem == "__init__" else ()
            files[".".join([get_module_name(name), *inner]).removesuffix(".__init__")] = file
    return files


def check_sources_unchanged(config: Config) -> None:
    """Rejects a file edited since its import: its hash would not describe the code that this process runs."""
    for name, file in find_local_dependencies(config).items():
        spec = getattr(sys.modules.get(name), "__spec__", None)
        cached = Path(getattr(spec, "cached", None) or "")
        if cached.is_file() and os.access(cached.parent, os.W_OK) and not sys.dont_write_bytecode:
            # The header of cached bytecode holds the source's mtime at import, unless it is hash-based.
            _, is_hash_based, imported_mtime = struct.unpack_from("<III", cached.read_bytes())
            if not is_hash_based and imported_mtime != int(file.stat().st_mtime) % 2**32:
                raise UsageError(f"{file} has changed since this program imported it. Reload it, or restart Python.")


def find_components(config: Config) -> dict[tuple[str, str], Any]:
    """Returns the registered classes that a run uses, by kind and name."""
    names = [("algorithm", config.algo.name), *vars(config.components).items(), ("explorer", config.explorer.name)]
    names += [("recorder", name) for name in config.recorders]
    names += [("callback", name) for name in config.callbacks]
    components = {(kind, name): registry.find_component(kind, name) for kind, name in names if name}
    if config.components.policy == "function" and (name := getattr(config.algo, "function", "")):
        components["baseline", name] = find_baseline(name)
    return components


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hash_script(definitions: Iterable[Any], config: Config, env: Creator | None) -> str:
    text = "".join(Outline(definition).text for definition in definitions if _is_outlined(definition, env))
    if env is None and is_from_script(_find_env_creator(config)):  # the script called `gym.register`
        spec = find_spec(config.env.id)
        wrappers = [vars(wrapper) for wrapper in spec.additional_wrappers]
        text += Outline([spec.entry_point, spec.kwargs, spec.max_episode_steps, wrappers]).text
    return text and SYNTAX_HASH_PREFIX + _hash_bytes(text.encode())


def _is_outlined(definition: Any, env: Creator | None) -> bool:
    return is_inline(definition) if env is not None and definition is env else is_from_script(definition)


def _list_definitions(config: Config, env: Creator | None) -> list[Any]:
    """Omits recorders, which cannot affect training."""
    definitions = [definition for (kind, _), definition in find_components(config).items() if kind != "recorder"]
    wrappers = [find_wrapper(wrapper.name) for wrapper in config.list_wrappers()]
    return [*definitions, _get_env_definition(config, env), *wrappers]


def _get_env_definition(config: Config, env: Creator | None) -> Any:
    return _find_env_creator(config) if env is None else env


def _find_env_creator(config: Config) -> Any:
    creator: Any = find_spec(config.env.id, config.env.backend).entry_point
    if isinstance(creator, str) and _is_hashed(creator):
        with suppress(Exception):  # creating the environment reports the error
            creator = load_env_creator(creator)
    return getattr(creator, "func", creator)


def _list_modules(config: Config, env: Creator | None = None) -> list[str]:
    """Returns the plugins, then the other modules whose files are hashed."""
    plugin_files = find_user_files(config.plugins).values()
    found = _add_local_imports(_find_defining_modules(_list_definitions(config, env), env), config.plugins)
    return [*config.plugins, *sorted(name for name in found if _find_hashable_file(name) not in (None, *plugin_files))]


def _find_defining_modules(definitions: Iterable[Any], env: Creator | None) -> set[str]:
    modules: set[str] = set()
    for definition in definitions:
        for base in getattr(definition, "__mro__", [definition]):
            modules |= Outline(base).modules if _is_outlined(base, env) else {get_defining_module(base)}
    return modules


def _add_local_imports(modules: Iterable[str], plugins: Iterable[str]) -> set[str]:
    """Returns `modules` plus the local modules that they or `plugins` import, recursively."""
    found = {_find_outermost_package(name) for name in modules if _is_hashed(name)}
    pending = [*plugins, *found]
    while pending:
        for file in _list_user_sources(pending.pop()):
            imported = {_find_outermost_package(name) for name in _iterate_imports(file) if _is_hashed(name)} - found
            pending += (local := find_user_files(filter(_find_hashable_file, imported)))
            found.update(local)
    return found


def _find_outermost_package(name: str) -> str:
    """Returns the package whose hash covers the module. A namespace package has no hash."""
    prefixes = [name.rsplit(".", depth)[0] for depth in range(name.count("."), -1, -1)]
    return next((prefix for prefix in prefixes if _find_hashable_file(prefix)), name)


def _is_hashed(name: str) -> bool:
    return is_user_module(name) and name.partition(".")[0] not in SCRIPT_MODULES


def _find_hashable_file(name: str) -> Path | None:
    """A script is hashed by its outline instead of its file."""
    return None if is_script_module(name) else find_module_file(name)


def _list_user_sources(name: str) -> list[Path]:
    file = None if is_script_module(name) else find_user_file(name)
    return list_module_files(file) if file and file.suffix == ".py" else []


def _iterate_imports(file: Path) -> Iterator[str]:
    """Parses the source, so that an import inside a function is found before it has run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python shows a file's SyntaxWarnings when it compiles it
            module = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):  # in a module of a package that nothing imports
        return
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
