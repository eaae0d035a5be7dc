"""Maps names to components, per kind. Components are imported on first use."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from noisyrl.errors import UsageError, suggest_name
from noisyrl.framework.user_code.modules import is_noisyrl_module

ENTRY_POINTS = "noisyrl.plugins"

# The modules that register the built-in components of each kind.
_BUILT_IN_MODULES = {
    "algorithm": (),
    "network": (),
    "policy": ("components.policies", "components.function_policy"),
    "collector": ("components.collector",),
    "replay": ("components.replay", "components.rollout"),
    "learner": ("components.gradient_learner", "components.epoch_learner"),
    "explorer": (),
    "tester": ("components.tester",),
    "recorder": (),
    "callback": (),
    "baseline": (),
}
# A stored run's plugin may have taken one of these names before it was built in, so a plugin's component replaces it.
_REPLACEABLE_NAMES = {
    "algorithm": ("baseline", "btr", "crossq", "hyper_dqn", "iqn"),
    "network": ("empty", "layer_norm_q"),
    "policy": ("function",),
    "learner": ("none",),
    "recorder": ("mlflow", "wandb"),
}
_registered: dict[str, dict[str, Any]] = {kind: {} for kind in _BUILT_IN_MODULES}
_checked_names: set[tuple[str, str]] = set()  # the (kind, name) pairs that have been checked for conflicts


def register[ClassT: type](kind: str, name: str) -> Callable[[ClassT], ClassT]:
    """A class decorator that lets a config select the class by `name`."""
    if kind not in _registered:
        raise UsageError(f"Unknown kind of component '{kind}'. {suggest_name(kind, _registered)}")

    def register_class(component: ClassT) -> ClassT:
        if name in _REPLACEABLE_NAMES.get(kind, ()):
            previous = _registered[kind].get(name, component)
            if is_noisyrl_module(previous.__module__) or previous is component:
                _registered[kind][name] = component
                _checked_names.add((kind, name))
            if _registered[kind][name] is component or is_noisyrl_module(component.__module__):
                return component
        elif not is_noisyrl_module(component.__module__):
            if len(_find_entry_points(kind).get(name, {})) > 1:
                return component  # lookup rejects this name, and the module's other components remain usable
            _import_providers(kind, name)  # reports a conflict now, not when the other component is first loaded
        existing, new = map(_get_qualified_name, (_registered[kind].get(name, component), component))
        if existing != new:  # rerunning a notebook cell is allowed
            raise UsageError(f"The {kind} name '{name}' is taken by {existing}. Rename {new}.")
        _registered[kind][name] = component
        return component

    return register_class


def find_component(kind: str, name: str) -> Any:
    if name not in _registered[kind] or (kind, name) not in _checked_names:
        _import_providers(kind, name)
    if name not in _registered[kind]:
        if module := next(iter(_find_entry_points(kind).get(name, {})), None):
            raise UsageError(
                f"The installed plugin '{name}' ({module}) registers no {kind} of that name. "
                f'Its class needs @noisyrl.register("{kind}", "{name}").'
            )
        raise UsageError(f"Unknown {kind} '{name}'. {suggest_name(name, list_names(kind))}")
    _checked_names.add((kind, name))
    return _registered[kind][name]


def load_components(kind: str) -> dict[str, Any]:
    """Returns every component of `kind`, omitting installed plugins that fail to load."""
    components = {}
    for name in list_names(kind):
        with suppress(UsageError):
            components[name] = find_component(kind, name)
    return components


def list_names(kind: str) -> list[str]:
    return sorted(_find_entry_points(kind).keys() | _registered[kind].keys())


def _find_entry_points(kind: str) -> dict[str, dict[str, EntryPoint]]:
    """Keyed by name, then by module. An entry point is named KIND.NAME, or NAME for an algorithm."""
    entries: dict[str, dict[str, EntryPoint]] = {}
    for entry in entry_points(group=ENTRY_POINTS):
        prefix, _, name = entry.name.rpartition(".")
        if (prefix or "algorithm") == kind:
            entries.setdefault(name, {})[entry.module] = entry
    for name in entries.keys() & _REPLACEABLE_NAMES.get(kind, ()):
        plugin_entries = {module: entry for module, entry in entries[name].items() if not is_noisyrl_module(module)}
        entries[name] = plugin_entries or entries[name]
    return entries


def _import_providers(kind: str, name: str) -> None:
    for module in _BUILT_IN_MODULES[kind]:
        import_module(f"noisyrl.framework.{module}")
    providers = _find_entry_points(kind).get(name, {})
    if len(providers) > 1:
        packages = sorted(f"{entry.dist.name if entry.dist else '?'} ({module})" for module, entry in providers.items())
        raise UsageError(
            f"The {kind} name '{name}' is claimed by the installed packages {' and '.join(packages)}. "
            "Rename or uninstall one."
        )
    for module in providers:
        try:
            import_module(module)
        except UsageError:  # such as a missing extra, whose message already has advice
            raise
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}"
            raise UsageError(f"The installed plugin '{name}' ({module}) fails to import: {problem}") from error


def _get_qualified_name(component: type) -> str:
    return f"{component.__module__}.{component.__qualname__}"
