"""Expands sources, overrides and sweeps into grid cells, each one agent on one task. Imports no plugin."""

import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.config.baselines import Baseline, describe_baseline
from noisyrl.framework.config.kwargs import encode_setting, seal_setting
from noisyrl.framework.config.layers import Layer, Overrides, list_plugins, make_override_layer, make_source_layers
from noisyrl.framework.config.parsing import parse_override
from noisyrl.framework.config.presets import list_presets
from noisyrl.framework.runs.identity import compute_fingerprint, format_qualified_name, is_task_key
from noisyrl.framework.runs.trust import require_trusted_sources

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Baseline
Sweep = Mapping[str, Iterable[Any]] | Sequence[str]

_BASELINE_KEYS = ("plugins", "env", "eval.env", "eval.episodes", "eval.max_episode_steps")


@dataclass(frozen=True)
class Cell:
    name: str  # of the agent; if empty, the algorithm's name is used
    source: str
    swept: dict[str, Any]
    layers: list[Layer]

    @property
    def title(self) -> str:
        return format_qualified_name(self.source, self.swept)

    @property
    def plugins(self) -> tuple[str, ...]:
        return tuple(list_plugins(self.layers))

    def suggest_sweep(self, error_message: str) -> str:
        """Suggests --sweep if `error_message` quotes an override with comma-separated values."""
        for key, value in (item for layer in self.layers if not layer.origin for item in layer.values.items()):
            if isinstance(value, str) and "," in value and value in error_message:
                return f" To try each value, write --sweep {key}={value}."
        return ""

    def format_agent_name(self, algorithm: str) -> str:
        agent_values = {key: value for key, value in self.swept.items() if not is_task_key(key) and key != "algo.name"}
        return format_qualified_name(self.name or algorithm, agent_values)

    def format_task_name(self, env_id: str) -> str:
        task_values = {key: value for key, value in self.swept.items() if is_task_key(key) and key != "env.id"}
        return format_qualified_name(env_id, task_values)


def is_directory_source(source: Source) -> bool:
    """As in `train`, a preset or an algorithm takes precedence over a directory of the same name."""
    if callable(source):
        return False
    is_directory = Path(source).expanduser().is_dir()
    if is_directory and isinstance(source, str) and source in (*list_presets(), *registry.list_names("algorithm")):
        log.warning("Interpreting %s as an agent to train. For the directory of that name, pass ./%s", source, source)
        return False
    return is_directory


def make_cells(sources: Sequence[Source], overrides: Overrides, sweep: Sweep, trust: bool) -> list[Cell]:
    override_layer, axes = make_override_layer(overrides), _parse_sweep(sweep)
    if not sources and (override_layer.values or axes):
        raise UsageError("Overrides and sweeps apply to agents to train, but every source is a directory of runs.")
    if "train.seed" in (*override_layer.values, *axes):
        raise UsageError("compare sets train.seed itself. Use --seeds and --first-seed.")
    if conflicting_keys := [key for key in axes if key in override_layer.values and key != "plugins"]:
        raise UsageError(f"{conflicting_keys[0]} is both set and swept.")
    cells = []
    for source in [os.fspath(source) for source in sources if not callable(source)]:
        layers = make_source_layers(source)
        if not trust:
            require_trusted_sources(layers)
        name = Path(layers[-1].origin).stem  # so cartpole/dqn and acrobot/dqn are one agent
        if name == "config" or "algo.name" in (*override_layer.values, *axes):
            name = ""
        for values in itertools.product(*axes.values()):
            swept = dict(zip(axes, values, strict=True))
            cells.append(Cell(name, source, swept, [*layers, override_layer, make_override_layer(swept)]))
    return cells + [cell for source in sources if callable(source) for cell in _make_baseline_cells(source, cells)]


def _make_baseline_cells(function: Baseline, agent_cells: list[Cell]) -> list[Cell]:
    """Returns a cell for each task of the agents, with the environment and evaluation of its first agent."""
    if not agent_cells:
        raise UsageError("A baseline takes its environment from the agents to train, but there is none.")
    own_layer, cells = make_override_layer(describe_baseline(function)), dict[str, Cell]()
    for cell in agent_cells:
        layers = [layer.select_sections(*_BASELINE_KEYS) for layer in cell.layers]
        task = {key: value for layer in layers for key, value in layer.values.items() if is_task_key(key)}
        swept = {key: value for key, value in cell.swept.items() if is_task_key(key)}
        name = function.__name__
        cells.setdefault(compute_fingerprint(task), Cell(name, name, swept, [*layers, own_layer]))
    return list(cells.values())


def _parse_sweep(sweep: Sweep) -> dict[str, list[Any]]:
    entries = [sweep] if isinstance(sweep, str) else sweep
    axes: dict[str, list[Any]] = {}
    for key, values in entries.items() if isinstance(entries, Mapping) else map(_parse_axis, entries):
        if key in axes:
            raise UsageError(f"{key} is swept twice. List all its values in one sweep.")
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        axes[key] = [seal_setting(key, encode_setting(key, value)) for value in values] if is_list else []
        if not axes[key]:
            raise UsageError(f"The sweep of {key} needs a list of values, not {values!r}.")
    return axes


def _parse_axis(text: str) -> tuple[str, Any]:
    """Parses the values as a YAML list, so a comma within brackets or quotes is not a separator."""
    key, _, values = (part.strip() for part in text.partition("="))
    if not (key and values):
        raise UsageError(f"The sweep '{text}' must have the form key=value,value.")
    return parse_override(f"{key}=[{values}]")
