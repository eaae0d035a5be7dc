"""A3C (Mnih et al., 2016), its synchronous form A2C, and NoisyNet-A3C (Fortunato et al., 2018)."""

import torch
from torch import Tensor

from noisyrl.algos.a3c.network import ActorCritic
from noisyrl.algos.a3c.settings import A3CSettings
from noisyrl.algos.returns import compute_lambda_returns
from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError
from noisyrl.framework.action_layout import ACTION_KINDS
from noisyrl.framework.algorithm import Algorithm, Loss
from noisyrl.framework.config.algo import make_recurrent_defaults
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.distributions import Distribution
from noisyrl.framework.registry import register


@register("algorithm", "a2c")
class A2C(Algorithm):
    """With parameter noise, the loss uses the noise sample that each environment acted with."""

    Settings = A3CSettings
    settings: A3CSettings
    action_kinds = ACTION_KINDS
    defaults = {
        "components.network": "actor_critic",
        "components.policy": "sampling",
        "components.replay": "rollout",
        "train.total_steps": 400_000,
        "eval.every_steps": 20_000,
        "algo.rollout_steps": 8,
        "algo.lr": 2e-3,
        "algo.final_lr_factor": 0.1,
        "algo.max_grad_norm": 1.0,
    }
    defaults_when = make_recurrent_defaults({"algo.rollout_steps": 32, "algo.gae_lambda": 0.9})
    search = {"algo.rollout_steps": [4, 8, 16, 32]}

    def network_methods(self) -> tuple[str, ...]:
        return ("state_value",)

    def check(self, spaces: Spaces) -> None:
        if self.settings.first_std is not None and not spaces.actions.continuous_size:
            raise UsageError("algo.first_std would be ignored: it applies only to continuous actions.")

    def prepare(self, online: ActorCritic, batch: Batch) -> dict[str, Tensor]:
        next_value, lam = online.state_value(batch.next_obs), self.settings.gae_lambda  # [time, env]
        return {"return": compute_lambda_returns(batch.reward, batch.discount, next_value, batch.extras["ended"], lam)}

    def loss(self, online: ActorCritic, target: None, batch: Batch) -> Loss:
        policy, value = online(batch.obs)  # value: [time, env]
        terms = self.compute_policy_terms(policy, value.detach(), batch)
        value_loss = (batch.extras["return"] - value).square().mean()
        entropy = policy.entropy().mean()
        loss = terms["policy_loss"] + self.settings.value_coef * value_loss
        if not self.settings.is_noisy:  # parameter noise replaces the entropy bonus
            loss = loss - self.settings.entropy_coef * entropy
        return {"loss": loss, **terms, "value_loss": value_loss, "entropy": entropy}

    def compute_policy_terms(self, policy: Distribution, value: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Returns "policy_loss" and any additional metrics to log."""
        advantage = batch.extras["return"] - value
        return {"policy_loss": -torch.mean(policy.log_prob(batch.action) * advantage)}


@register("algorithm", "a3c")
class A3C(A2C):
    gradients_in_workers = True
    defaults = {"runtime.mode": "async"}


@register("algorithm", "noisy_a3c")
class NoisyA3C(A3C):
    """`algo.noise=independent` gives the paper's agent, whose sample has a number for each weight and environment."""

    defaults = {"algo.noise": "factorised"}
    defaults_when = {
        ("algo.noise", "factorised"): {
            "algo.sigma0": 0.1,
            "algo.policy_sigma_factor": 0.01,  # as for its means, so that the first policy is near uniform
            "algo.plain_layers": 1,
            "algo.lr": 1e-3,
        }
    }
