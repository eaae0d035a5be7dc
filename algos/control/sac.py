"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from noisyrl.algos.control.base import Control, ControlNetwork, ControlSettings, CriticSettings
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.action_layout import ACTION_KINDS
from noisyrl.framework.algorithm import Loss
from noisyrl.framework.config.fields import Condition, setting
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.distributions import Categorical, Gaussian
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import masked
from noisyrl.framework.registry import register

LEARNED_TEMPERATURE = Condition("algo.learn_temperature", "true", bool)
_LOG_STD_RANGE = (-20.0, 2.0)


@dataclass
class EntropySettings(CriticSettings):
    temperature: float = setting(
        0.01, "The initial entropy weight, in rewards times `reward_scale`.", above=0, search="log:0.001..0.3"
    )
    learn_temperature: bool = setting(True, "Adjust the temperature to keep the entropy at `target_entropy`.")
    target_entropy: float = setting(-1.0, "Per action dimension, for actions in [-1, 1].", only_if=LEARNED_TEMPERATURE)
    discrete_entropy: float = setting(
        0.2,
        "The target entropy of discrete actions, as a fraction of a uniform choice's.",
        at_least=0,
        at_most=0.99,
        only_if=LEARNED_TEMPERATURE,
    )


@dataclass
class SACSettings(EntropySettings, ControlSettings):
    pass


@register("network", "gaussian_actor")
class GaussianActor(ControlNetwork):
    reads = EntropySettings

    def __init__(self, settings: EntropySettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, outputs_per_dim=2)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)), settings.learn_temperature)

    def policy(self, features: Tensor, observation: Observation) -> tuple[Categorical, Gaussian]:
        """The distributions of the discrete branches and, before tanh squashing, of the continuous entries."""
        logits, mean, log_std = self.actor(features).split([self.discrete_size, *[self.continuous_size] * 2], -1)
        discrete = Categorical(masked(logits, observation), self.action_branches)
        return discrete, Gaussian(mean, log_std.clamp(*_LOG_STD_RANGE))

    def act(self, features: Tensor, exploring: bool, observation: Observation | None = None) -> Tensor:
        discrete, continuous = self.policy(features, observation or {})
        entries = (continuous.sample() if exploring and self.continuous_size else continuous.mode()).tanh()
        if not self.discrete_size:
            return entries
        return self.pack_action(discrete.sample() if exploring else discrete.mode(), entries)

    def sample_for_critics(self, features: Tensor, observation: Observation) -> tuple[Tensor, Tensor]:
        """Returns an action as `q` takes it, and its log-density. Both are exact expectations over discrete values."""
        discrete, continuous = self.policy(features, observation)
        if not self.discrete_size:
            return continuous.squashed_sample()
        if not self.continuous_size:
            return discrete.log_probs.exp(), -discrete.entropy()
        entries, log_prob = continuous.squashed_sample()
        return torch.cat([discrete.log_probs.exp(), entries], -1), log_prob - discrete.entropy()

    def compute_max_discrete_entropy(self, observation: Observation) -> Tensor:
        """The entropy of a uniform choice among the allowed actions."""
        zeros = torch.zeros(self.discrete_size, device=self.reward_scale.device)
        return self.action_branches.sum_logsumexp(masked(zeros, observation))


@register("algorithm", "sac")
class SAC(Control):
    Settings: ClassVar[type[EntropySettings]] = SACSettings
    settings: EntropySettings
    action_kinds = ACTION_KINDS
    defaults = {"components.network": "gaussian_actor"}

    def network_methods(self) -> tuple[str, ...]:
        return *super().network_methods(), "sample_for_critics", "log_temperature"

    def compute_next_value(self, online: GaussianActor, target: GaussianActor, batch: Batch) -> Tensor:
        action, log_prob = online.sample_for_critics(online.encoder(batch.next_obs), batch.next_obs)
        return target.q(target.encoder(batch.next_obs), action).amin(0) - online.log_temperature.exp() * log_prob

    def compute_actor_loss(self, online: GaussianActor, target: GaussianActor, batch: Batch) -> Loss:
        """Includes the temperature loss, on the same sample. Each term detaches the other's parameters."""
        features = online.encoder(batch.obs)
        action, log_prob = online.sample_for_critics(features, batch.obs)  # [batch, action_size], [batch]
        temperature = online.log_temperature.detach().exp()
        loss = temperature * log_prob - self.compute_policy_q(online, features, action).amin(0)
        if self.settings.learn_temperature:
            entropy_deficit = self.settings.target_entropy * online.continuous_size + log_prob.detach()
            if online.discrete_size:
                max_entropy = online.compute_max_discrete_entropy(batch.obs)
                entropy_deficit = entropy_deficit + self.settings.discrete_entropy * max_entropy
            loss = loss - online.log_temperature * entropy_deficit
        return {"loss": loss, "entropy": -log_prob, "temperature": temperature}

    def compute_policy_q(self, online: GaussianActor, features: Tensor, action: Tensor) -> Tensor:
        return online.q(features, action)
