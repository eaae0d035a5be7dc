"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation instead of target networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from noisyrl.algos.control.base import compute_critic_terms
from noisyrl.algos.control.sac import SAC, EntropySettings, GaussianActor
from noisyrl.errors import UsageError
from noisyrl.framework.algorithm import Loss
from noisyrl.framework.config.algo import BatchNormSettings
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.batch_renorm import use_running_statistics
from noisyrl.framework.registry import register


@dataclass
class CrossQSettings(EntropySettings, BatchNormSettings):
    def check(self) -> None:
        super().check()
        if self.batch_size < 2:
            raise UsageError(f"{self.name} normalises over a batch, so algo.batch_size must be at least 2, not 1.")


@register("algorithm", "crossq")
class CrossQ(SAC):
    Settings = CrossQSettings
    defaults = {"algo.layer_norm": False, "algo.actor_period": 3, "algo.adam_beta1": 0.5}

    def loss(self, online: GaussianActor, target: None, batch: Batch) -> Loss:
        """(s, a) and (s', a') pass through the critics as one batch, so they share its statistics."""
        with torch.no_grad(), use_running_statistics(online):
            next_features = online.encoder(batch.next_obs)
            next_action, log_prob = online.sample_for_critics(next_features, batch.next_obs)
        features = torch.cat([online.encoder(batch.obs), next_features])
        action = torch.cat([online.encode_action(batch.action), next_action])
        q, next_q = online.q(features, action).chunk(2, -1)  # each [critics, batch]
        next_value = next_q.amin(0) - online.log_temperature.exp() * log_prob
        return compute_critic_terms(online, q, (batch.reward + batch.discount * next_value).detach())

    def compute_policy_q(self, online: GaussianActor, features: Tensor, action: Tensor) -> Tensor:
        with use_running_statistics(online):
            return online.q(features, action)
