"""PPO with the clipped objective (Schulman et al., 2017). The critic and the entropy bonus are A2C's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from noisyrl.algos.a3c import A2C, A3CSettings, ActorCritic
from noisyrl.framework.config.algo import EpochSettings, make_recurrent_defaults
from noisyrl.framework.config.fields import Scheduling, setting
from noisyrl.framework.data import LOG_PROB, Batch
from noisyrl.framework.networks.distributions import Distribution
from noisyrl.framework.registry import register


@dataclass
class PPOSettings(EpochSettings, A3CSettings):
    clip_range: float = setting(
        0.2,
        "The probability ratio is clipped to 1 plus or minus this value.",
        above=0,
        search="0.1..0.4",
        scheduled=Scheduling(may_be_zero=True),
    )
    normalise_advantages: bool = setting(True, "Standardise the advantages of each minibatch.")
    target_kl: float | None = setting(
        None, "Drop a rollout once a minibatch's KL divergence exceeds 1.5 times this. null never does.", above=0
    )


@register("algorithm", "ppo")
class PPO(A2C):
    Settings = PPOSettings
    settings: PPOSettings
    policy_extras = (LOG_PROB,)
    defaults = {
        "components.learner": "epochs",
        "algo.rollout_steps": 64,
        "algo.epochs": 8,
        "algo.gae_lambda": 0.95,
        "algo.lr": 1e-3,
    }
    defaults_when = make_recurrent_defaults({"algo.rollout_steps": 128})
    search = {"algo.rollout_steps": [16, 32, 64, 128]}

    def get_metric_limits(self) -> dict[str, float]:
        return {"kl": 1.5 * self.settings.target_kl} if self.settings.target_kl else {}

    def prepare(self, online: ActorCritic, batch: Batch) -> dict[str, Tensor]:
        prepared = super().prepare(online, batch)
        return prepared | {"advantage": prepared["return"] - online.state_value(batch.obs)}

    def compute_policy_terms(self, policy: Distribution, value: Tensor, batch: Batch) -> dict[str, Tensor]:
        advantage, clip = batch.extras["advantage"], self.settings.clip_range  # [time, env]
        if self.settings.normalise_advantages and advantage.numel() > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        log_ratio = policy.log_prob(batch.action) - batch.extras[LOG_PROB]
        ratio = log_ratio.exp()
        objective = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        return {"policy_loss": -objective.mean(), "kl": ratio - 1 - log_ratio, "clipped": (ratio - 1).abs() > clip}
