"""Resolves `train.iteration`: whether a run's components are replaced by those of the fused iteration."""

import logging
from dataclasses import replace
from typing import Any

from noisyrl.envs.instances import EnvFactory
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.collector import Collector
from noisyrl.framework.components.epoch_learner import EpochLearner
from noisyrl.framework.components.fused.buffers import DeviceBuffer, DeviceReplay, PrioritisedDeviceReplay
from noisyrl.framework.components.fused.collector import FusedCollector
from noisyrl.framework.components.gradient_learner import GradientLearner
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.components.replay import PrioritisedReplay, UniformReplay
from noisyrl.framework.components.rollout import RolloutBuffer
from noisyrl.framework.launch.assembly import LoadedCheckpoint
from noisyrl.framework.launch.memory_check import build_checked_network
from noisyrl.framework.launch.validation import validate_components
from noisyrl.framework.machine import get_memory_bytes
from noisyrl.framework.networks.noise import NetworkNoise
from noisyrl.framework.tensor_envs.factory import TensorFactory

log = logging.getLogger(__name__)

_FUSED_CLASSES: dict[type, type] = {
    Collector: FusedCollector,
    RolloutBuffer: DeviceBuffer,
    UniformReplay: DeviceReplay,
    PrioritisedReplay: PrioritisedDeviceReplay,
}
_MAX_MEMORY_FRACTION = 0.5  # a device replay holds each observation twice


def choose_iteration(blueprint: Blueprint, factory: EnvFactory, checkpoint: LoadedCheckpoint | None) -> Blueprint:
    """Returns `blueprint`, with the fused collector and replay if the run uses them."""
    requested = blueprint.config.train.iteration
    if requested == "host" or (requested == "auto" and not isinstance(factory, TensorFactory)):
        return blueprint
    validate_components(blueprint)
    if (obstacle := _find_obstacle(blueprint, factory, checkpoint)) is None:
        fused = {kind: _find_fused_class(blueprint.components[kind]) for kind in ("collector", "replay")}
        return replace(blueprint, components=blueprint.components | fused, is_fused=True)
    if requested == "fused":
        raise UsageError(f"train.iteration=fused is not possible, because {obstacle}. Use train.iteration=auto.")
    log.info("Using the host iteration, which is slower than the fused one, because %s.", obstacle)
    return blueprint


def _find_obstacle(blueprint: Blueprint, factory: EnvFactory, checkpoint: LoadedCheckpoint | None) -> str | None:
    config, components = blueprint.config, blueprint.components
    if not isinstance(factory, TensorFactory):
        return f"env.id={config.env.id} is not a TensorEnv, or has env.wrappers or env.backend=serial"
    if blueprint.device.type != "cpu":
        return f"it supports only train.device=cpu, not {config.train.device}"
    for key, value in (
        ("runtime.workers", config.runtime.workers),
        ("explorer.name", config.explorer.name),
        ("train.init_replay", config.train.init_replay),
        ("algo.recurrent", getattr(config.algo, "recurrent", None) and not components["replay"].is_on_policy),
        ("env.frame_stack", blueprint.spaces.observations.frame_stack > 1),
    ):
        if value:
            return f"{key} is set"
    if limits := blueprint.algorithm.get_metric_limits():
        return f"{config.algo.name} reads {next(iter(limits))} after each update"
    if checkpoint is not None and not checkpoint.training.get("is_fused"):
        return "the run that is being resumed did not use it"
    for kind in ("collector", "replay"):
        if _find_fused_class(components[kind]) is None:
            return f"components.{kind}={getattr(config.components, kind)} works on NumPy arrays"
    if getattr(components["policy"], "act", None) is not Policy.act:
        return f"components.policy={config.components.policy} overrides act()"
    if not any(
        _inherits_methods(components["learner"], base, "update", "count_update")
        for base in (GradientLearner, EpochLearner)
    ):
        return f"components.learner={config.components.learner} has its own update() or count_update()"
    if issubclass(components["learner"], EpochLearner) and not components["replay"].is_on_policy:
        return "components.learner=epochs needs components.replay=rollout"
    if NetworkNoise(build_checked_network(blueprint)).user_noise:
        return f"components.network={config.components.network} has its own kind of noisy layer"
    return _find_size_obstacle(blueprint)


def _find_size_obstacle(blueprint: Blueprint) -> str | None:
    config = blueprint.config
    row_count = _find_fused_class(blueprint.components["replay"]).count_rows(config)
    if row_count < config.algo.rollout_steps:
        return "algo.buffer_size is less than one rollout"
    arrays = [*blueprint.spaces.observations.allocate(2).values(), blueprint.spaces.actions.allocate(1)]
    required_bytes = row_count * config.env.num_envs * sum(array.nbytes for array in arrays)
    if required_bytes > _MAX_MEMORY_FRACTION * (total_bytes := get_memory_bytes()):
        return f"its replay would need {required_bytes / 1e9:,.1f} GB of the {total_bytes / 1e9:,.1f} GB of memory"
    return None


def _find_fused_class(component: Any) -> Any:
    """A subclass that changes no behaviour has the counterpart of its base."""
    for base in getattr(component, "__mro__", ()):
        if base in _FUSED_CLASSES:
            return _FUSED_CLASSES[base]
        if any(not name.startswith("_") or callable(value) for name, value in vars(base).items()):
            return None
    return None


def _inherits_methods(component: Any, base: type, *method_names: str) -> bool:
    return all(getattr(component, name, None) is getattr(base, name) for name in method_names)
