"""Starts a new run, or resumes a stored one."""

import logging
import os
import re
import secrets
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from time import perf_counter

from noisyrl.envs.factory import Creator
from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.blueprint import Blueprint, attach_evaluation_env, inspect_env, make_env_factory
from noisyrl.framework.components.noise_probe import NOISE_PROBE_METRIC
from noisyrl.framework.config.columns import is_ranked_by_training_metric
from noisyrl.framework.config.fields import iterate_settings
from noisyrl.framework.config.keys import is_under
from noisyrl.framework.config.layers import Layer, Overrides, Source, make_override_layer, make_source_layers
from noisyrl.framework.config.parsing import parse_yaml
from noisyrl.framework.config.references import redact_errors
from noisyrl.framework.config.resolve import resolve_config, to_yaml, warn_of_quoted_values
from noisyrl.framework.config.schema import Config
from noisyrl.framework.engine.choice import choose_device, choose_engine, configure_torch
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.launch.assembly import (
    LoadedCheckpoint,
    estimate_training_cost,
    load_checkpoint,
    load_initial_weights,
)
from noisyrl.framework.launch.callbacks import Callback, require_stored_callbacks
from noisyrl.framework.launch.fusion import choose_iteration
from noisyrl.framework.launch.memory_check import report_allocation_failures
from noisyrl.framework.launch.provenance import Provenance
from noisyrl.framework.launch.rescoring import affects_scores
from noisyrl.framework.launch.script_hashes import migrate_script_hashes
from noisyrl.framework.launch.session import Session
from noisyrl.framework.runs import code
from noisyrl.framework.runs.checkpoints import Checkpoints
from noisyrl.framework.runs.reopen import make_stored_layer
from noisyrl.framework.runs.run import Run, check_output_directory, lock_directory
from noisyrl.framework.runs.trust import require_trusted_sources
from noisyrl.framework.tensor_envs.factory import TensorFactory
from noisyrl.framework.training.ranking import check_ranking_metric

log = logging.getLogger(__name__)

_MUTABLE_ON_RESUME = (
    *("train.total_steps", "train.stop_at_return", "train.log_every_steps", "train.device", "train.engine"),
    *("algo.lr", "algo.max_grad_norm", "env.kwargs", "env.max_instances"),
    *("eval", "checkpoint", "runtime", "plugins", "recorders", "recorder_kwargs"),
)


def train(
    source: Source,
    overrides: Overrides | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    env: Creator | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    trust: bool = False,
) -> Run:
    """Trains an agent, and returns its run.

    Args:
        source: a preset, an algorithm's name or class, a YAML file, or an equivalent mapping.
        overrides: `{"train.seed": 3}` or `["train.seed=3"]`.
        out: a new or empty directory. Defaults to a new one under `runs/`.
        env: a function or class that creates one environment, instead of `env.id`.
        callbacks: objects that observe the run and act on it, after any that the config names.
        progress: show a progress bar on standard error.
        trust: import the code named by another user's run, if `source` is or extends that run's config.yaml.
    """
    start_time = perf_counter()
    layers = make_source_layers(source)
    if not trust:
        require_trusted_sources(layers)
    env_layers = [] if env is None else [_make_env_layer(env)]
    config = resolve_config([*layers, make_override_layer(overrides or ()), *env_layers])
    parse_yaml(to_yaml(config).encode(), "The resolved config")  # resume must be able to parse it
    warn_of_quoted_values(config)
    run_directory = _make_run_directory_path(config) if out is None else Path(out).expanduser()
    return start_run(config, run_directory, env=env, callbacks=callbacks, progress=progress, start_time=start_time)


@redact_errors()
def start_run(
    config: Config,
    run_directory: Path,
    *,
    env: Creator | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    may_compile: bool = True,
    start_time: float | None = None,
) -> Run:
    """Trains from a resolved config. Without `may_compile`, `train.engine=auto` never compiles."""
    check_output_directory(run_directory)
    with ExitStack() as resources:
        session = _open_session(config, env, None, resources, start_time or perf_counter(), may_compile, callbacks)
        with lock_directory(run_directory):
            check_output_directory(run_directory)  # another process may have won the race
            return session.run(run_directory, progress)


@redact_errors()
def resume(
    run: str | os.PathLike[str],
    overrides: Overrides | None = None,
    *,
    env: Creator | None = None,
    callbacks: Sequence[Callback] | None = None,
    progress: bool = True,
    trust: bool = False,
) -> Run:
    """Resumes from a run's last checkpoint. A larger `train.total_steps` extends a finished run."""
    start_time, stored_run, overrides = perf_counter(), Run(run), overrides or ()
    with lock_directory(stored_run.path), ExitStack() as resources:
        checkpoints = Checkpoints(stored_run.path)
        # A run that was killed before its first checkpoint restarts from step 0.
        has_started = any(map(checkpoints.exists, ("last", "best"))) or _has_rows(stored_run.path / "episodes.csv")
        stored_layer, override_layer = make_stored_layer(stored_run, overrides, trust), make_override_layer(overrides)
        config = resolve_config([stored_layer, override_layer])
        old_config = resolve_config([stored_layer, Layer("", {"plugins": override_layer.values.get("plugins", [])})])
        changed_keys = _find_changed_keys(old_config, config)
        _validate_changes(changed_keys)
        # Rolling back cannot reproduce the original run if these settings change.
        is_unchanged = not any(is_under(key, "env", "algo", "runtime") for key in override_layer.values)
        checkpoint = load_checkpoint(checkpoints, may_roll_back=is_unchanged) if has_started else None
        if checkpoint:
            migrate_script_hashes(stored_run, old_config, env, checkpoint.training)
            if "eval.metric" in changed_keys:
                _check_logged_metric(stored_run, config)
        step = checkpoint.weights["step"] if checkpoint else 0
        if "train.total_steps" in changed_keys and config.train.total_steps < step:
            raise UsageError(f"train.total_steps={config.train.total_steps} is below the {step:,} steps already taken.")
        has_summary = (stored_run.path / "summary.json").exists()
        if has_summary and checkpoint and _is_finished(config, changed_keys, checkpoint):
            has_steps_left = step < config.train.total_steps
            remedy = "train.stop_at_return=null" if has_steps_left else "A larger train.total_steps"
            log.warning("%s finished at step %s. %s extends it.", stored_run.path, f"{step:,}", remedy)
            return stored_run
        if "train.total_steps" in changed_keys:
            config.train.schedule_steps = old_config.train.schedule_steps or old_config.train.total_steps
        if callbacks is None and checkpoint:
            names = [registry.find_component("callback", name).__name__ for name in config.callbacks]
            require_stored_callbacks(names, checkpoint.training.get("callbacks"))
        session = _open_session(config, env, checkpoint, resources, start_time, True, callbacks or ())
        return session.run(stored_run.path, progress)


def _open_session(
    config: Config,
    env: Creator | None,
    checkpoint: LoadedCheckpoint | None,
    resources: ExitStack,
    start_time: float,
    may_compile: bool = True,
    callbacks: Sequence[Callback] = (),
) -> Session:
    resources.enter_context(configure_torch(config.train.threads))
    resources.enter_context(report_allocation_failures(config))
    factory = make_env_factory(config, env, checkpoint.weights if checkpoint else None)
    hashes = resources.enter_context(code.track_code_hashes(config, env))
    provenance = Provenance(hashes, code.find_code_sources(config, env), checkpoint)
    device = choose_device(config.train.device)
    spaces = inspect_env(config, factory, checkpoint.weights if checkpoint else load_initial_weights(config))
    attach_evaluation_env(config, env, factory, spaces, checkpoint.weights if checkpoint else None)
    blueprint = Blueprint.from_config(config, spaces, Engine("eager"), device)
    blueprint = choose_iteration(blueprint, factory, checkpoint)
    should_estimate_cost = config.train.engine == "auto" and may_compile and checkpoint is None
    cost = estimate_training_cost(blueprint) if should_estimate_cost else 0
    engine = choose_engine(config.train.engine, cost, device, checkpoint.training["engine"] if checkpoint else None)
    for tensor_factory in (factory, *(factory.evaluation_env or ())):
        if isinstance(tensor_factory, TensorFactory):
            tensor_factory.engine = engine
    if not isinstance(callbacks, Sequence):
        raise UsageError(f"callbacks must be a list, not an instance of {type(callbacks).__name__}.")
    callbacks = [*(registry.find_component("callback", name)() for name in config.callbacks), *callbacks]
    return Session(replace(blueprint, engine=engine), factory, checkpoint, provenance, resources, start_time, callbacks)


def _make_env_layer(env: Creator) -> Layer:
    """Sets `env.id` to the import path of `env`, if it has one, so that later commands can create it."""
    module, name = getattr(env, "__module__", ""), getattr(env, "__name__", type(env).__name__)
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is env
    return make_override_layer({"env.id": f"{module}:{name}" if is_importable else f"<{name.strip('<>')}>"})


def _make_run_directory_path(config: Config) -> Path:
    name = re.sub(r"[^\w.-]+", "-", f"{config.env.id}-{config.algo.name}").strip("-")
    return Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def _check_logged_metric(run: Run, config: Config) -> None:
    """The trainer's own check would come after the best checkpoint has been selected again."""
    if is_ranked_by_training_metric(config) and (metrics := run.metrics)["updates"].any():
        other_columns = ("step", "updates", "train_seconds", NOISE_PROBE_METRIC)
        check_ranking_metric(config, [name for name in metrics.columns if name not in other_columns])


def _has_rows(csv_path: Path) -> bool:
    return csv_path.is_file() and len(csv_path.read_bytes().splitlines()) > 1


def _is_finished(config: Config, changed_keys: list[str], checkpoint: LoadedCheckpoint) -> bool:
    """Ignores `train.stop_at_return` if the last return was measured with different settings."""
    counters = checkpoint.training["trainer"]
    is_outdated = any(map(affects_scores, changed_keys))
    return config.train.is_finished(counters["steps"], None if is_outdated else counters["last_mean_return"])


def _find_changed_keys(old_config: Config, new_config: Config) -> list[str]:
    old_values = {entry.key: entry.value for entry in iterate_settings(old_config)}
    return [entry.key for entry in iterate_settings(new_config) if entry.value != old_values.get(entry.key)]


def _validate_changes(changed_keys: list[str]) -> None:
    for key in changed_keys:
        if not is_under(key, *_MUTABLE_ON_RESUME):
            raise UsageError(
                f"{key} cannot change when a run is resumed. "
                "train.init_from=RUN starts a new run from this one's weights."
            )
