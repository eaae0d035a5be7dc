"""Merges layers into one typed config, or raises a UsageError that names the key."""

import dataclasses
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, cast, get_args, get_origin, get_type_hints

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from noisyrl.errors import InvalidValueError, UsageError, suggest_name
from noisyrl.framework import registry
from noisyrl.framework.config.algorithm_classes import register_by_class_name
from noisyrl.framework.config.columns import check_columns
from noisyrl.framework.config.expansion import check_expansion
from noisyrl.framework.config.fields import iterate_settings
from noisyrl.framework.config.keys import KWARGS_KEYS, MAPPING_KEYS, WRAPPER_KEYS, find_mapping_key, is_under
from noisyrl.framework.config.layers import (
    Layer,
    Overrides,
    Source,
    list_plugins,
    make_override_layer,
    make_source_layers,
)
from noisyrl.framework.config.references import REFERENCE
from noisyrl.framework.config.schedules import parse_schedule
from noisyrl.framework.config.schema import Config, ExplorerSettings
from noisyrl.framework.config.workers import check_instances, choose_worker_count
from noisyrl.framework.user_code.plugins import check_module_name, import_plugins

log = logging.getLogger(__name__)

_SCALAR_LITERAL = re.compile(r"true|false|none|null|[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
# An odd number of backslashes escapes the ${, and an even number does not.
_RESOLVER = re.compile(r"(?<!\\)(\\\\)*\$\{(?![\w.\[\]]+\})")
_UNESCAPED_REFERENCE = re.compile(rf"(?<!\\)(\\\\)*(?={REFERENCE.pattern})", re.ASCII)
_KEY_SYNONYMS = {"learning_rate": "lr"}
_TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list, as in [a,b]",
    dict: "a mapping, as in {a: 1}",
}


def load_config(source: Source, overrides: Overrides = ()) -> Config:
    return resolve_config([*make_source_layers(source), make_override_layer(overrides)])


def resolve_config(layers: Sequence[Layer]) -> Config:
    """Imports the plugins that the layers name, since the algorithm determines which keys exist."""
    plugins = list_plugins(layers)
    import_plugins(plugins)
    origins = {key: layer.origin for layer in layers for key in layer.values}
    values = {key: value for layer in layers for key, value in layer.values.items()}
    if "algo.name" not in values:
        with _prefix_errors(layers[0].origin):
            raise UsageError("algo.name is missing. Set it, or use `extends` with a preset.")
    algorithm_name = str(values["algo.name"])
    register_by_class_name(algorithm_name)
    with _prefix_errors(origins["algo.name"]):
        algorithm = registry.find_component("algorithm", algorithm_name)
    defaults = Layer(f"the defaults of {algorithm_name}", algorithm.get_defaults(values))
    stack, explorer = _select_explorer([defaults, *layers])
    template = Config(algo=_make_settings(algorithm), explorer=explorer)
    tree, hints = OmegaConf.structured(template), _collect_type_hints(template)
    for layer in stack:
        with _prefix_errors(layer.origin):
            _apply_layer(tree, layer, hints, algorithm_name)
    tree.plugins = plugins
    if any("${" in str(layer.values) for layer in stack):
        check_expansion(cast(dict[str, Any], OmegaConf.to_container(tree, resolve=False)))
    config = _to_config(tree)
    if config.train.init_from:
        config.train.init_from = str(Path(config.train.init_from).expanduser().resolve())
    _check_values(config, origins)
    if values.get("runtime.workers") == "auto":  # stored as a number, so that the run is reproducible
        config.runtime.workers = choose_worker_count(config, is_driver_busy=not algorithm.gradients_in_workers)
    _check_effects(config, stack[1:])
    check_instances(config)
    _check_combinations(config)
    for name in (config.env.id, *(wrapper.name for wrapper in config.list_wrappers())):
        check_module_name(name.rpartition(":")[0], plugins)
    return config


@contextmanager
def _prefix_errors(origin: str) -> Iterator[None]:
    """Starts the message of a UsageError with a layer's `origin`, unless that is empty."""
    try:
        yield
    except UsageError as error:
        if origin:
            error.args = (f"{origin}: {error}",)
        raise


def _make_settings(plugin: Any) -> Any:
    settings_class = plugin.Settings
    if "__dataclass_fields__" not in vars(settings_class) and (
        inspect.get_annotations(settings_class) or len(settings_class.__bases__) > 1
    ):
        raise UsageError(
            f"{settings_class.__name__}, the Settings of {plugin.__name__}, needs the decorator @dataclass."
        )
    return settings_class()


def _select_explorer(layers: list[Layer]) -> tuple[list[Layer], ExplorerSettings]:
    """The last `explorer.name` determines which keys exist. The settings of earlier explorers are dropped."""
    name, origin, stack = None, "", list[Layer]()
    for layer in map(_normalise_null_explorer, layers):
        if "explorer.name" in layer.values:
            if name not in (None, layer.values["explorer.name"]):
                stack = [earlier.drop_section("explorer") for earlier in stack]
            name, origin = layer.values["explorer.name"], layer.origin
        stack.append(layer)
    if name is None:
        return stack, ExplorerSettings()
    with _prefix_errors(origin):
        explorer = registry.find_component("explorer", str(name))
    # `Blueprint.from_config` rejects a class that is not an Explorer.
    return stack, _make_settings(explorer) if hasattr(explorer, "Settings") else ExplorerSettings()


def _normalise_null_explorer(layer: Layer) -> Layer:
    """`explorer=null` means no explorer."""
    if layer.values.get("explorer", {}) is not None:
        return layer
    if others := [key for key in layer.values if key.startswith("explorer.")]:
        with _prefix_errors(layer.origin):
            raise UsageError(f"explorer=null disables the explorer, so {others[0]} cannot be set.")
    return Layer(layer.origin, layer.drop_section("explorer").values | {"explorer.name": None})


def to_yaml(config: Config) -> str:
    """Serialises every setting that has an effect. Training from the result reproduces the run."""
    tree = dataclasses.asdict(config)
    for entry in iterate_settings(config):
        if not entry.has_effect:
            *sections, name = entry.key.split(".")
            reduce(getitem, sections, tree).pop(name)
    return OmegaConf.to_yaml(_map_strings(tree, _escape_interpolations))


def warn_of_quoted_values(config: Config) -> None:
    """Keyword arguments have no declared type, and the string "false" is truthy."""
    by_owner = {f"env.wrappers[{index}]": wrapper.kwargs for index, wrapper in enumerate(config.env.wrappers)}
    for owner, kwargs in ({"env": config.env.kwargs, "eval.env": config.eval.env.kwargs} | by_owner).items():
        for name, value in kwargs.items():
            if isinstance(value, str) and _SCALAR_LITERAL.fullmatch(value):
                key = f"{owner}.kwargs.{name}"
                log.warning("%s is passed as the string %r. Numbers, true, false and null take no quotes.", key, value)


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value


def _escape_interpolations(text: str) -> str:
    """Leaves references unescaped."""
    return re.sub(
        r"(\\*)\$\{", lambda match: 2 * match[1] + ("${" if REFERENCE.match(text, match.end(1)) else "\\${"), text
    )


def _escape_references(text: str) -> str:
    """Prevents OmegaConf from resolving them."""
    return _UNESCAPED_REFERENCE.sub(lambda match: f"{match[0]}\\", text)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _apply_layer(tree: DictConfig, layer: Layer, hints: dict[str, Any], algorithm_name: str) -> None:
    for key, value in layer.values.items():
        if section_keys := [other for other in hints if other.startswith(f"{key}.")]:
            if value == {} or (value is None and layer.origin):
                continue  # a file's section whose lines are all commented out
            example = "eval.episodes=0" if (key, value) == ("eval", None) else section_keys[0]
            raise UsageError(f"{key} is a section. Set its keys, as in {example}.")
        if key == "extends":
            raise UsageError("extends works only in a YAML file or a mapping that is the source of `train`.")
        if key not in hints and not find_mapping_key(key):
            owner = f" for {algorithm_name}" if key.startswith("algo.") else ""
            raise UsageError(f"Unknown key '{key}'{owner}. {_suggest_key(key, hints)}")
        if (key, value) != ("runtime.workers", "auto"):
            _assign_value(tree, key, value, hints.get(key, Any))


def _collect_type_hints(section: Any, prefix: str = "") -> dict[str, Any]:
    """Maps the dotted key of every setting to its type."""
    hints: dict[str, Any] = {}
    section_hints = get_type_hints(type(section))
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(value := getattr(section, field.name)):
            hints |= _collect_type_hints(value, f"{prefix}{field.name}.")
        else:
            hints[prefix + field.name] = section_hints[field.name]
    return hints


def _assign_value(tree: DictConfig, key: str, value: Any, hint: Any) -> None:
    escaped = _map_strings(value, _escape_references) if is_under(key, *KWARGS_KEYS, *WRAPPER_KEYS) else value
    if any(map(_RESOLVER.search, _iterate_strings(escaped))):
        raise UsageError(
            f"{key}: only plain ${{section.key}} interpolation is allowed, or ${{oc.env:NAME}} "
            "in the kwargs of an environment or a wrapper."
        )
    try:
        OmegaConf.update(tree, key, _coerce_value(escaped, hint), merge=key in MAPPING_KEYS and value != {})
    except (OmegaConfBaseException, ValueError) as error:
        problem = str(error).splitlines()[0].rstrip(".")
        base = next((kind for kind in _TYPE_NAMES if hint in (kind, kind | None) or get_origin(hint) is kind), None)
        if base is not None and not (base is list and isinstance(value, list)):
            problem = f"it must be {_TYPE_NAMES[base]}" + ", or auto" * (key == "runtime.workers")
        raise InvalidValueError(
            f"{key} cannot be {'null' if value is None else repr(value)}: {problem}.", key
        ) from None


def _coerce_value(value: Any, hint: Any) -> Any:
    """Accepts `1e6` for an integer and `None` for null, and rejects values that OmegaConf would coerce."""
    if hint in (int | None, float | None, bool | None) and value in ("None", "none"):
        return None
    if hint in (int, int | None) and isinstance(value, float) and value.is_integer():
        return int(value)
    if hint in (bool, bool | None) and not isinstance(value, str) and value not in (0, 1, None):
        raise ValueError("not a boolean")
    if list_hints := [item for item in get_args(hint) if get_origin(item) is list and hint == item | None]:
        return None if value is None else _coerce_value(value, list_hints[0])
    container = get_origin(hint)
    if container in (list, dict) and value is None:
        return container()
    if container in (list, dict) and not isinstance(value, container) and "${" not in str(value):
        raise ValueError(f"it must be a {container.__name__}")
    if container is list and isinstance(value, list):
        item_hint = hint.__args__[0]
        if get_origin(item_hint) is list and value and not any(isinstance(item, list | str) for item in value):
            raise ValueError(f"each item must be a list, as in [{value}]")
        return [_coerce_value(item, item_hint) for item in value]
    if dataclasses.is_dataclass(hint):
        if not isinstance(value, dict):
            raise ValueError("each item must be a mapping, as in {name: module:Class}")
        fields = {name: item for name, item in value.items() if item is not None}
        return OmegaConf.merge(OmegaConf.structured(hint), fields)
    return value


def _suggest_key(key: str, known_keys: Iterable[str]) -> str:
    section, _, name = key.rpartition(".")
    name = _KEY_SYNONYMS.get(name, name)
    if section == "algo" and name == "lr" and "algo.lr" not in known_keys:
        return "Its Settings class has no such field. Does it set one that extends NetworkSettings?"
    if matches := [other for other in known_keys if other.rpartition(".")[2] == name]:
        return f"Did you mean '{matches[0]}'?"
    siblings = [other.rpartition(".")[2] for other in known_keys if other.rpartition(".")[0] == section]
    if section and siblings:  # the shared section prefix would make any key a close match
        hint = suggest_name(name, siblings).replace("mean '", f"mean '{section}.")
        return hint + f" An argument of the environment is env.kwargs.{name}." * (section == "env")
    hint = suggest_name(key, [*known_keys, "extends"])
    return hint if hint.startswith("Did") else "docs/config.md and docs/algorithms list the keys."


def _to_config(tree: DictConfig) -> Config:
    try:
        return cast(Config, OmegaConf.to_object(tree))
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} has no value.") from None
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _check_values(config: Config, origins: dict[str, str]) -> None:
    for entry in iterate_settings(config):
        if requirement := entry.rule.find_violation(entry.value):
            with _prefix_errors(origins.get(entry.key, "")):
                raise InvalidValueError(f"{entry.key} must be {requirement}, not {entry.value}.", entry.key)
    if not config.env.id:
        raise UsageError("env.id is missing. Set it to a Gymnasium id, as in env.id=CartPole-v1.")


def _check_effects(config: Config, layers: Sequence[Layer]) -> None:
    """Rejects a setting that would be ignored, unless a later layer disabled it."""
    last_layer_index = {key: index for index, layer in enumerate(layers) for key in layer.values}
    for entry in iterate_settings(config):
        if (condition := entry.rule.only_if) is None or entry.has_effect:
            continue
        # Setting algo.name also sets the algorithm's defaults.
        default_index = last_layer_index["algo.name"] if is_under(condition.key, "algo", "components") else 0
        if last_layer_index.get(entry.key, -1) >= last_layer_index.get(condition.key, default_index):
            with _prefix_errors(layers[last_layer_index[entry.key]].origin):
                raise UsageError(f"{entry.key} would be ignored: it applies only when {condition.text}.")


def _check_combinations(config: Config) -> None:
    config.algo.check()
    check_columns(config)
    for name, definition in config.schedules.items():
        if definition is not None:
            parse_schedule(config, name, definition)
    if unused := [name for name in config.recorder_kwargs if name not in config.recorders and config.recorders]:
        raise UsageError(f"recorder_kwargs.{unused[0]} would be ignored: recorders is {config.recorders}.")
    if config.train.stop_at_return is not None and not (config.eval.episodes and config.eval.every_steps):
        raise UsageError("train.stop_at_return requires evaluation, but eval.episodes or eval.every_steps is 0.")
