"""Reads a source, whatever it extends, and the overrides, as a stack of layers with dotted keys."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from noisyrl.errors import UsageError, suggest_name
from noisyrl.framework import registry
from noisyrl.framework.config.algorithm_classes import describe_algorithm_class
from noisyrl.framework.config.baselines import BASELINE
from noisyrl.framework.config.keys import WRAPPER_KEYS, find_mapping_key, is_under
from noisyrl.framework.config.kwargs import encode_setting, seal_settings
from noisyrl.framework.config.parsing import MAX_DEPTH, parse_override, read_yaml
from noisyrl.framework.config.presets import list_presets
from noisyrl.framework.config.view import ConfigView
from noisyrl.framework.user_code import plugins

Source = str | os.PathLike[str] | Mapping[str, Any] | type[Any]
Overrides = Mapping[str, Any] | Sequence[str]

_DEFAULT_ENV_ID = "CartPole-v1"


@dataclass(frozen=True)
class Layer:
    origin: str  # a file path for error messages; empty for overrides
    values: dict[str, Any]
    unsealed_values: dict[str, Any] | None = field(default=None, compare=False, repr=False)  # if it had literal secrets

    def drop_section(self, *sections: str) -> "Layer":
        return Layer(self.origin, {key: value for key, value in self.values.items() if not is_under(key, *sections)})

    def select_sections(self, *sections: str) -> "Layer":
        return Layer(self.origin, {key: value for key, value in self.values.items() if is_under(key, *sections)})


def make_source_layers(source: Source) -> list[Layer]:
    """Returns the layers of a preset, a YAML file, a mapping or an algorithm, base first."""
    if isinstance(source, ConfigView):  # its origin lets `require_trusted_sources` recognise a run's config
        return _make_tree_layers(source.to_dict(), source._origin, Path(), chain=())
    if isinstance(source, Mapping):
        return _make_tree_layers(dict(source), "", Path(), chain=())
    if isinstance(source, type):
        return [make_layer("", describe_algorithm_class(source) | {"env.id": _DEFAULT_ENV_ID}, Path())]
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            "source must be a preset, an algorithm's name or class, a YAML file or a mapping, "
            f"not an instance of {type(source).__name__}."
        )
    name = os.fspath(source)
    run_config = Path(name, "config.yaml")
    if run_config.expanduser().is_file() and name not in (*list_presets(), *registry.list_names("algorithm")):
        raise UsageError(f"{name} is a directory. Train from {run_config}, or use `noisyrl resume {name}`.")
    if _is_algorithm(name, Path()):
        return [Layer("", {"algo.name": name, "env.id": _DEFAULT_ENV_ID})]
    return _make_file_layers(name, Path(), chain=())


def make_override_layer(overrides: Overrides) -> Layer:
    if isinstance(overrides, str):
        overrides = [overrides]
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
    return make_layer("", dict(pairs), Path())


def make_layer(origin: str, tree: Mapping[Any, Any], directory: Path) -> Layer:
    """Relative plugin paths are resolved against `directory`. The layer's `values` contain no literal secret."""
    prefix = f"{origin}: " if origin else ""
    values: dict[str, Any] = {}
    for key, value in _flatten_tree(tree):
        if key in values:
            raise UsageError(f"{prefix}{key} is set twice.")
        values[key] = encode_setting(key, value)
    requested = values.pop("plugins", None) or []
    requested = [requested] if isinstance(requested, str) else requested
    if not isinstance(requested, list) or not all(isinstance(item, str) for item in requested):
        raise UsageError(f"{prefix}plugins must be a list of modules or .py files.")
    resolved = [name for item in requested for name in _resolve_plugin(item, directory)]
    # A local module is listed by its file, so that workers and commands in other directories find it.
    for mapping, key in _iterate_class_references(values):
        module, _, attribute = str(mapping.get(key)).rpartition(":")
        is_file = plugins.is_python_file(module)
        is_listed = not is_file and module.partition(".")[0] in map(plugins.get_module_name, resolved)
        if module and not is_listed and (file := plugins.find_user_file(module, directory)):
            resolved.append(str(file))
            if is_file:
                mapping[key] = f"{file.stem}:{attribute}"
    if resolved:
        values["plugins"] = list(dict.fromkeys(resolved))  # the same list whether or not a package is imported yet
    sealed = seal_settings(values)
    return Layer(origin, sealed, None if sealed == values else values)


def list_plugins(layers: Sequence[Layer]) -> list[str]:
    """Merges the plugins of all layers. A missing file is replaced by a later plugin with the same module name."""
    requested = list(dict.fromkeys(plugin for layer in layers for plugin in layer.values.get("plugins", ())))
    last_by_module = {plugins.get_module_name(plugin): plugin for plugin in requested}
    return [plugin for plugin in requested if plugin in last_by_module.values() or not plugins.is_missing_file(plugin)]


def _iterate_class_references(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the mapping and key of each value that may have the form `module:Class`."""
    yield values, "env.id"
    if values.get("algo.name", BASELINE) == BASELINE:
        yield values, "algo.function"
    for key in WRAPPER_KEYS:
        if isinstance(wrappers := values.get(key), list):
            yield from ((wrapper, "name") for wrapper in wrappers if isinstance(wrapper, dict))


def _resolve_plugin(plugin: str, directory: Path) -> list[str]:
    file = plugins.find_user_file(plugin, directory)
    if file is None:
        return [plugin]
    return [str(file)] if plugins.is_python_file(plugin) or "." not in plugin else [str(file), plugin]


def _make_file_layers(name: str, directory: Path, chain: tuple[Path, ...]) -> list[Layer]:
    prefix = f"{chain[-1]}: extends: " if chain else ""
    path = _find_config_file(name, directory)
    if path is None and _has_config_suffix(name):
        raise UsageError(f"{prefix}There is no file {name}.")
    if path is None:
        raise UsageError(f"{prefix}Unknown preset '{name}'. {suggest_name(name, list_presets())}")
    if path in chain or len(chain) > MAX_DEPTH:
        raise UsageError(f"{prefix}{name} is part of a cycle, or of a chain of more than {MAX_DEPTH} files.")
    tree = read_yaml(path)
    if not tree:
        raise UsageError(f"{path} is empty.")
    return _make_tree_layers(tree, str(path), path.parent, (*chain, path))


def _make_tree_layers(tree: dict[Any, Any], origin: str, directory: Path, chain: tuple[Path, ...]) -> list[Layer]:
    base = tree.pop("extends", None)
    base = os.fspath(base) if isinstance(base, os.PathLike) else base
    if base is not None and not isinstance(base, str):
        raise UsageError(f"{origin or 'source'}: extends must name one preset or file.")
    if base is None:
        base_layers = []
    elif _is_algorithm(base, directory):
        base_layers = [Layer(origin, {"algo.name": base})]
    else:
        base_layers = _make_file_layers(base, directory, chain)
    return [*base_layers, make_layer(origin, tree, directory)]


def _is_algorithm(name: str, directory: Path) -> bool:
    """Tests only the form of `name`, because the plugin that registers it is not imported yet."""
    return "/" not in name and not _has_config_suffix(name) and _find_config_file(name, directory) is None


def _find_config_file(name: str, directory: Path) -> Path | None:
    path = (directory / Path(name).expanduser()).resolve()
    if name not in list_presets() and path.is_file():
        return path
    return list_presets().get(name.removesuffix(".yaml"))


def _has_config_suffix(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml", ".json"))


def _flatten_tree(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        # A kwarg's value is not flattened, since its keys need not be strings.
        is_leaf = find_mapping_key(key) or is_under(key, *WRAPPER_KEYS)
        if isinstance(value, Mapping) and value and not is_leaf:
            yield from _flatten_tree(value, f"{key}.")
        else:
            yield key, value
