"""Fast, modular reinforcement learning built around NoisyNet exploration."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from noisyrl.errors import RunError as RunError
from noisyrl.errors import UsageError as UsageError

if TYPE_CHECKING:
    from noisyrl.envs.tensor.adapter import to_gymnasium as to_gymnasium
    from noisyrl.envs.tensor.branches import at_action as at_action
    from noisyrl.envs.tensor.env import TensorEnv as TensorEnv
    from noisyrl.framework.algorithm import Algorithm as Algorithm
    from noisyrl.framework.algorithm import Phase as Phase
    from noisyrl.framework.blueprint import Blueprint as Blueprint
    from noisyrl.framework.components.collector import Collector as Collector
    from noisyrl.framework.components.gradient_learner import GradientLearner as GradientLearner
    from noisyrl.framework.components.learner import Learner as Learner
    from noisyrl.framework.components.policy import Policy as Policy
    from noisyrl.framework.components.replay import UniformReplay as UniformReplay
    from noisyrl.framework.components.samplers import UniformSampler as UniformSampler
    from noisyrl.framework.components.tester import Tester as Tester
    from noisyrl.framework.config.algo import AlgoSettings as AlgoSettings
    from noisyrl.framework.config.algo import EpochSettings as EpochSettings
    from noisyrl.framework.config.algo import EpsilonSettings as EpsilonSettings
    from noisyrl.framework.config.algo import HeldNoiseSettings as HeldNoiseSettings
    from noisyrl.framework.config.algo import NetworkSettings as NetworkSettings
    from noisyrl.framework.config.algo import RecurrentSettings as RecurrentSettings
    from noisyrl.framework.config.algo import ReplaySettings as ReplaySettings
    from noisyrl.framework.config.algo import TargetNetworkSettings as TargetNetworkSettings
    from noisyrl.framework.config.fields import setting as setting
    from noisyrl.framework.config.schema import ExplorerSettings as ExplorerSettings
    from noisyrl.framework.conformance.report import CheckFailed as CheckFailed
    from noisyrl.framework.conformance.suite import check as check
    from noisyrl.framework.data import Batch as Batch
    from noisyrl.framework.experiments.compare import compare as compare
    from noisyrl.framework.explorer import Explorer as Explorer
    from noisyrl.framework.inference.agent import Agent as Agent
    from noisyrl.framework.inference.agent import load as load
    from noisyrl.framework.inference.evaluation import evaluate as evaluate
    from noisyrl.framework.inference.onnx_export import export as export
    from noisyrl.framework.inference.video import record as record
    from noisyrl.framework.launch.callbacks import Callback as Callback
    from noisyrl.framework.launch.callbacks import RunControl as RunControl
    from noisyrl.framework.launch.launch import resume as resume
    from noisyrl.framework.launch.launch import train as train
    from noisyrl.framework.networks.encoder import Encoder as Encoder
    from noisyrl.framework.networks.network import Model as Model
    from noisyrl.framework.networks.network import Network as Network
    from noisyrl.framework.networks.network import masked as masked
    from noisyrl.framework.networks.noisy_linear import NoisyLinear as NoisyLinear
    from noisyrl.framework.recorders.recorder import Recorder as Recorder
    from noisyrl.framework.registry import register as register
    from noisyrl.framework.reports.comparison import Comparison as Comparison
    from noisyrl.framework.reports.curve_table import curve_table as curve_table
    from noisyrl.framework.reports.page import report as report
    from noisyrl.framework.reports.plotting import plot as plot
    from noisyrl.framework.runs.run import Run as Run
    from noisyrl.framework.seeding import Seed as Seed
    from noisyrl.framework.training.events import EpisodesEnded as EpisodesEnded
    from noisyrl.framework.training.events import Evaluated as Evaluated
    from noisyrl.framework.training.events import Measured as Measured
    from noisyrl.framework.training.events import Tick as Tick
    from noisyrl.framework.tuning.result import Tuning as Tuning
    from noisyrl.framework.tuning.tune import tune as tune

# Imported on first use, so that `noisyrl --help` does not wait for torch.
# The paths are relative to `noisyrl.framework`, or with a leading dot to `noisyrl`.
_MODULES = {
    "Agent": "inference.agent",
    "AlgoSettings": "config.algo",
    "Algorithm": "algorithm",
    "Batch": "data",
    "Blueprint": "blueprint",
    "Callback": "launch.callbacks",
    "CheckFailed": "conformance.report",
    "Collector": "components.collector",
    "Comparison": "reports.comparison",
    "Encoder": "networks.encoder",
    "EpisodesEnded": "training.events",
    "EpochSettings": "config.algo",
    "EpsilonSettings": "config.algo",
    "Evaluated": "training.events",
    "Explorer": "explorer",
    "ExplorerSettings": "config.schema",
    "GradientLearner": "components.gradient_learner",
    "HeldNoiseSettings": "config.algo",
    "Learner": "components.learner",
    "Measured": "training.events",
    "Model": "networks.network",
    "Network": "networks.network",
    "NetworkSettings": "config.algo",
    "NoisyLinear": "networks.noisy_linear",
    "Phase": "algorithm",
    "Policy": "components.policy",
    "Recorder": "recorders.recorder",
    "RecurrentSettings": "config.algo",
    "ReplaySettings": "config.algo",
    "Run": "runs.run",
    "RunControl": "launch.callbacks",
    "Seed": "seeding",
    "TargetNetworkSettings": "config.algo",
    "TensorEnv": ".envs.tensor.env",
    "Tester": "components.tester",
    "Tick": "training.events",
    "Tuning": "tuning.result",
    "UniformReplay": "components.replay",
    "UniformSampler": "components.samplers",
    "at_action": ".envs.tensor.branches",
    "check": "conformance.suite",
    "compare": "experiments.compare",
    "curve_table": "reports.curve_table",
    "evaluate": "inference.evaluation",
    "export": "inference.onnx_export",
    "load": "inference.agent",
    "masked": "networks.network",
    "plot": "reports.plotting",
    "record": "inference.video",
    "register": "registry",
    "report": "reports.page",
    "resume": "launch.launch",
    "setting": "config.fields",
    "to_gymnasium": ".envs.tensor.adapter",
    "train": "launch.launch",
    "tune": "tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'noisyrl' has no attribute '{name}'")
    was_collecting = gc.isenabled()
    gc.disable()  # importing torch creates no garbage, and would spend a fifth of its time in the collector
    try:
        return getattr(import_module(f".{_MODULES[name]}", "noisyrl.framework"), name)
    finally:
        if was_collecting:
            gc.enable()


def __dir__() -> list[str]:
    return sorted([*_MODULES, "RunError", "UsageError"])


if not TYPE_CHECKING:  # a type checker cannot evaluate this, and takes the exports from the `as` imports instead
    __all__ = __dir__()
