"""The jobs of a grid: validating a cell, and training one seed of it. Only these import torch or a plugin."""

import tempfile
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.config.columns import EPISODE_COLUMNS, list_evaluation_columns, parse_info_keys
from noisyrl.framework.config.layers import Layer, make_override_layer
from noisyrl.framework.config.parsing import parse_yaml
from noisyrl.framework.config.resolve import resolve_config, to_yaml, warn_of_quoted_values
from noisyrl.framework.config.schema import Config
from noisyrl.framework.config.workers import WORKER_BYTES
from noisyrl.framework.console import suppress_log_warnings
from noisyrl.framework.experiments.cells import Cell
from noisyrl.framework.runs import code
from noisyrl.framework.runs.files import write_text
from noisyrl.framework.runs.identity import Settings, Sources, extract_settings, find_differing_keys

_RAY_BYTES = 1e9  # a private Ray, with its object store


@dataclass(frozen=True)
class Plan:
    """A cell as resolved at the start of the comparison. Later edits to its YAML file affect no run."""

    agent: str
    task: str  # for messages
    source: str
    config: dict[str, Any]
    hashes: dict[str, str]
    sources: Sources
    settings: Settings
    columns: list[str]  # the metric columns that are known before training
    required_bytes: float
    serialised_user_code: bytes = b""  # only for a cluster

    @property
    def core_count(self) -> int:
        return self.config["train"]["threads"] + self.config["runtime"]["workers"]

    @property
    def plugins(self) -> tuple[str, ...]:
        return tuple(self.config["plugins"])

    def resolve_config(self) -> Config:
        return resolve_config([make_override_layer(self.config)])

    def write_config(self, directory: Path, seed: int) -> Path:
        file = directory / "config.yaml"
        write_text(file, OmegaConf.to_yaml(self.config | {"train": self.config["train"] | {"seed": seed}}))
        return file


def preload_torch() -> None:
    import_module("noisyrl.framework.launch.launch")


def make_plan(cell: Cell, seed: int, is_remote: bool = False) -> Plan:
    """Raises the errors that `train` would raise at startup, and writes nothing."""
    preload_torch()

    def resolve_seed(seed: int) -> tuple[Config, dict[str, Any]]:
        config = _resolve_cell_config(cell, seed)
        return config, parse_yaml(to_yaml(config).encode(), "The resolved config")

    config, tree = resolve_seed(seed)
    warn_of_quoted_values(config)
    with code.track_code_hashes(config) as hashes:
        required_bytes = _dry_run(config, is_remote)
    code.check_sources_unchanged(config)
    settings = _get_settings(tree, hashes)
    if "${" in str(cell.layers):
        _, next_tree = resolve_seed(seed + 1)
        if keys := find_differing_keys(settings, _get_settings(next_tree, hashes)):
            raise UsageError(f"{keys[0]} depends on train.seed, but the runs of an agent may differ only in the seed.")
    columns = [*EPISODE_COLUMNS, *(info_key.key for info_key in parse_info_keys(config)), "train_seconds"]
    columns += list_evaluation_columns(config) if config.eval.episodes else []
    agent, task = cell.format_agent_name(config.algo.name), cell.format_task_name(config.env.id)
    sources = code.find_code_sources(config)
    return Plan(agent, task, cell.source, tree, hashes, sources, settings, columns, required_bytes)


def train_seed(plan: Plan, seed: int, run_directory: Path) -> None:
    """Resumes any run in `run_directory`. The caller has checked that it matches `plan` and is trusted."""
    from noisyrl.framework.launch.launch import resume, train
    from noisyrl.framework.launch.session import resume_log

    config = plan.resolve_config()
    # A script's classes hash differently after pickling. They cannot change meanwhile, so reuse the plan's hashes.
    code.alias_script_hash(plan.hashes, config)
    current_hashes = code.compute_code_hashes(config)
    if changed_keys := [f"code.{name}" for name, digest in plan.hashes.items() if current_hashes.get(name) != digest]:
        names = ", ".join(map(plan.sources.get_display_name, changed_keys))
        raise RunError(f"The code of {names} differs from the code at the start of this comparison.")
    if version("noisyrl") != plan.settings["version.noisyrl"]:
        raise RunError(f"This run would use noisyrl {version('noisyrl')}, not {plan.settings['version.noisyrl']}.")
    with suppress_log_warnings(resume_log.name):  # repeating the compare command resumes the run
        if (run_directory / "config.yaml").exists():
            plan.write_config(run_directory, seed)  # the plugins may have moved
            resume(run_directory, progress=False, trust=True)
        else:
            with tempfile.TemporaryDirectory(prefix="noisyrl-") as temp_directory:
                train(plan.write_config(Path(temp_directory), seed), out=run_directory, progress=False)


def _resolve_cell_config(cell: Cell, seed: int) -> Config:
    return resolve_config([*cell.layers, Layer("", {"train.seed": seed})])


def _get_settings(tree: dict[str, Any], hashes: dict[str, str]) -> Settings:
    return extract_settings(make_override_layer(tree).values, hashes, version("noisyrl"))


def _dry_run(config: Config, is_remote: bool) -> float:
    """Builds the run's components, and returns an estimate of its memory use in bytes."""
    from noisyrl.framework.blueprint import Blueprint, attach_evaluation_env, inspect_env, make_env_factory
    from noisyrl.framework.components.storage import HostStorage
    from noisyrl.framework.engine.choice import choose_device, choose_engine, configure_torch
    from noisyrl.framework.engine.routine import Engine
    from noisyrl.framework.launch.assembly import build_trainer
    from noisyrl.framework.launch.validation import validate_epsilon_is_used

    if not is_remote:  # a cluster's nodes may have a device or compiler that this machine lacks
        choose_engine(config.train.engine, 0, choose_device(config.train.device))
    with configure_torch(1):
        factory = make_env_factory(config)
        blueprint = Blueprint.from_config(config, inspect_env(config, factory), Engine("eager"))
        attach_evaluation_env(config, None, factory, blueprint.spaces)
        build_trainer(blueprint, None)
        validate_epsilon_is_used(blueprint)
    row_count = min(getattr(config.algo, "buffer_size", 0), config.train.total_steps)
    workers = 0 if config.runtime.address else config.runtime.workers
    process_bytes = 2 * WORKER_BYTES + (workers and _RAY_BYTES + workers * WORKER_BYTES)
    return process_bytes + row_count * HostStorage.count_row_bytes(blueprint.spaces.observations)
