"""A fixed rule as an agent that learns nothing, so that every command can compare it with trained ones."""

from dataclasses import dataclass

from noisyrl.envs.observations import Arrays
from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError
from noisyrl.framework.action_layout import ACTION_KINDS
from noisyrl.framework.algorithm import Algorithm
from noisyrl.framework.components.learner import Learner
from noisyrl.framework.config.algo import AlgoSettings
from noisyrl.framework.config.fields import setting
from noisyrl.framework.networks.network import Model
from noisyrl.framework.registry import register


@dataclass
class BaselineSettings(AlgoSettings):
    function: str = setting("", "`module:function` or `file.py:function`, from an observation to an action.")


@register("network", "empty")
class EmptyModel(Model):
    def __init__(self, settings: AlgoSettings, spaces: Spaces) -> None:
        super().__init__()


@register("learner", "none")
class NullLearner(Learner):
    def update(self, batch: Arrays, progress: float) -> Arrays:
        self.count_update({})
        return {}


@register("algorithm", "baseline")
class Baseline(Algorithm):
    Settings = BaselineSettings
    action_kinds = ACTION_KINDS
    defaults = {
        "components.network": "empty",
        "components.policy": "function",
        "components.replay": "rollout",
        "components.learner": "none",
        "train.total_steps": 1024,
        "eval.every_steps": None,
    }

    def check(self, spaces: Spaces) -> None:
        if not self.settings.function:
            raise UsageError("algo.function is missing. Set it as in algo.function=rules.py:reorder.")
