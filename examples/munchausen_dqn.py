"""Munchausen DQN (Vieillard et al., 2020). Train with: noisyrl train munchausen_dqn plugins=munchausen_dqn.py"""

from dataclasses import dataclass

from torch import Tensor, no_grad
from torch.nn.functional import mse_loss

import noisyrl
from noisyrl.algos.dqn import DQN, DQNSettings, QNetwork


@dataclass
class MunchausenSettings(DQNSettings):
    temperature: float = noisyrl.setting(0.03, "The softmax temperature of the policy.", above=0)
    alpha: float = noisyrl.setting(0.9, "The weight of the log-policy bonus.", at_least=0, at_most=1)


@noisyrl.register("algorithm", "munchausen_dqn")
class MunchausenDQN(DQN):
    Settings = MunchausenSettings

    def loss(self, online: QNetwork, target: QNetwork, batch: noisyrl.Batch) -> Tensor:
        tau, action = self.settings.temperature, batch.action[:, None]
        with no_grad():
            bonus = (tau * (target(batch.obs) / tau).log_softmax(-1)).gather(1, action)[:, 0].clamp(min=-1)
            soft_value = tau * (target(batch.next_obs) / tau).logsumexp(-1)
            td_target = batch.reward + self.settings.alpha * bonus + batch.discount * soft_value
        return mse_loss(online(batch.obs).gather(1, action)[:, 0], td_target, reduction="none")
