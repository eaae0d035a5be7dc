"""The inputs that all trials of a study share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from noisyrl.framework.config.layers import Layer
from noisyrl.framework.config.resolve import resolve_config
from noisyrl.framework.config.schema import Config
from noisyrl.framework.tuning.objective import Objective
from noisyrl.framework.tuning.study import Trial


@dataclass(frozen=True)
class TrialPlan:
    layers: list[Layer]  # the source's layers, then the overrides
    objective: Objective
    seeds: list[int]  # identical for all trials, so that seed variance does not affect the ranking
    columns: Sequence[str] = ()  # the metric columns that are known before training

    def resolve_config(self, trial: Trial, **overrides: Any) -> Config:
        trial_values = trial.values if trial.number else {}
        return resolve_config([*self.layers, Layer("", trial_values), Layer("", overrides)])
