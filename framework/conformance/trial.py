"""Configures a source's agent for a toy task, scaled down to train in about a second."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework.config.fields import iterate_settings
from noisyrl.framework.config.keys import is_under
from noisyrl.framework.config.layers import Layer, Overrides, make_override_layer, make_source_layers
from noisyrl.framework.config.resolve import resolve_config, to_yaml
from noisyrl.framework.config.schema import Config
from noisyrl.framework.conformance.tasks import TASKS
from noisyrl.framework.launch.launch import train
from noisyrl.framework.runs.run import Run
from noisyrl.framework.runs.trust import require_trusted_sources

_AGENT_SECTIONS = ("algo", "explorer", "components")
_AGENT_KEYS = ("plugins", *_AGENT_SECTIONS)
_OVERRIDABLE_KEYS = (
    *_AGENT_KEYS,
    *("env.num_envs", "train.total_steps", "train.seed", "train.engine", "train.device", "train.threads"),
)
_SMALL_SETTINGS = {
    "env.num_envs": 16,
    "algo.rollout_steps": 4,
    "algo.learning_starts": 256,
    "algo.updates_per_step": 0.0625,
    "algo.batch_size": 64,
    "algo.buffer_size": 4096,
    "algo.n_step": 1,  # a larger value would reach the delayed reward without bootstrapping
    "algo.convolutions": [],  # no toy task has an image
    "algo.normalise_pixels": False,
    "algo.recurrent_size": 16,
    "algo.sequence_steps": 4,
    "algo.burn_in_steps": 2,
    "algo.epochs": 2,
    "algo.minibatches": 2,
    "train.total_steps": 25_600,
    "train.engine": "eager",
    "eval.episodes": 0,
}
_LOWER_BOUNDS = {"algo.lr": 3e-3, "algo.target_tau": 0.1}
_UPPER_BOUNDS = {"algo.target_sync_updates": 4, "explorer.weight": 0.02}  # a large bonus changes the optimal actions
_MAX_LAYER_WIDTH = 32


@dataclass(frozen=True)
class AgentUnderTest:
    """The agent of a source, without its environment and budget. Overrides take precedence over the scaling."""

    layers: tuple[Layer, ...]
    config: Config

    @classmethod
    def from_source(cls, source: str | os.PathLike[str], overrides: Overrides, trust: bool) -> "AgentUnderTest":
        user_layer, layers = make_override_layer(overrides), make_source_layers(source)
        if not trust:
            require_trusted_sources(layers)
        unscaled = resolve_config([*layers, user_layer, Layer("", {"env.id": "toy"})])
        for key in user_layer.values:
            if not is_under(key, *_OVERRIDABLE_KEYS):
                allowed = ", ".join(name + ".*" * (name in _AGENT_SECTIONS) for name in _OVERRIDABLE_KEYS)
                raise UsageError(f"Cannot override {key} in a check. Allowed keys: {allowed}.")
        agent_layers = [layer.select_sections(*_AGENT_KEYS) for layer in layers]
        small = {key: value for key, value in _scale_down_settings(unscaled).items() if key not in user_layer.values}
        stack = (*agent_layers, user_layer, Layer("the settings of the checks", small))
        return cls(stack, resolve_config([*stack, Layer("", {"env.id": "toy"})]))


def _scale_down_settings(config: Config) -> dict[str, Any]:
    """Returns only keys that have an effect for the algorithm."""
    values = {entry.key: entry.value for entry in iterate_settings(config) if entry.has_effect}
    small = {key: value for key, value in _SMALL_SETTINGS.items() if key in values}
    for limits, clamp in ((_LOWER_BOUNDS, max), (_UPPER_BOUNDS, min)):
        small |= {key: clamp(values[key], limit) for key, limit in limits.items() if key in values}
    if "algo.hidden" in values:
        small["algo.hidden"] = [min(width, _MAX_LAYER_WIDTH) for width in values["algo.hidden"]]
    return small


@dataclass(frozen=True)
class Trial:
    """An agent on the task for `action_kind`. Its runs are written under `output_directory`."""

    agent: AgentUnderTest
    action_kind: str
    output_directory: Path

    def count_steps_after(self, iteration_count: int) -> int:
        """Returns the step count about `iteration_count` iterations after warm-up, on an iteration boundary."""
        config = self.agent.config
        warmup_steps: int = getattr(config.algo, "learning_starts", 0)
        return (warmup_steps // config.round_steps + iteration_count) * config.round_steps

    def make_config(self, overrides: dict[str, Any]) -> Config:
        task = TASKS[self.action_kind]
        layer = Layer("", {"env.id": f"{task.__module__}:{task.__name__}"} | overrides)
        return resolve_config([*self.agent.layers, layer])

    def train(self, overrides: dict[str, Any]) -> Run:
        directory = Path(tempfile.mkdtemp(dir=self.output_directory))
        (directory / "trial.yaml").write_text(to_yaml(self.make_config(overrides)), encoding="utf-8")
        return train(directory / "trial.yaml", out=directory / "run", progress=False)
