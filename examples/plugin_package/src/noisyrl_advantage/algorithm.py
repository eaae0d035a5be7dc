"""Advantage learning (Baird, 1999; Bellemare et al., 2016): Q-learning that widens the gap to the best action."""

from dataclasses import dataclass

import torch
from torch import Tensor

import noisyrl
from noisyrl import EpsilonSettings, HeldNoiseSettings, ReplaySettings
from noisyrl.algos.dqn import HeadSettings, QNetwork


@dataclass
class AdvantageSettings(HeadSettings, ReplaySettings, HeldNoiseSettings, EpsilonSettings):
    gap_weight: float = noisyrl.setting(
        0.5, "The fraction of the action gap that is subtracted from the TD target. 0 is DQN.", at_least=0, at_most=0.99
    )


@noisyrl.register("algorithm", "advantage_learning")
class AdvantageLearning(noisyrl.Algorithm):
    Settings = AdvantageSettings
    defaults = {"components.network": "q", "algo.lr": 2e-3, "algo.final_lr_factor": 0.1}
    is_value_based = True

    def loss(self, online: QNetwork, target: QNetwork, batch: noisyrl.Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            values = target(batch.obs)  # [batch, actions]
            gap = values.amax(-1) - noisyrl.at_action(values, batch.action)  # [batch]
            next_value = target(batch.next_obs).amax(-1)
            td_target = batch.reward + batch.discount * next_value - self.settings.gap_weight * gap
        error = noisyrl.at_action(online(batch.obs), batch.action) - td_target
        return {"loss": error.square(), "priority": error, "action_gap": gap}
