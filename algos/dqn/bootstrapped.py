"""Bootstrapped DQN (Osband et al., 2016) with randomised prior functions (Osband et al., 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from noisyrl.algos.dqn.algorithm import DQN
from noisyrl.algos.dqn.network import QNetwork
from noisyrl.algos.dqn.settings import DQNSettings
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.algorithm import Loss
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policies import GreedyPolicy
from noisyrl.framework.config.fields import setting
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import Model, masked
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import Seed


@dataclass
class BootstrappedSettings(DQNSettings):
    heads: int = setting(10, "The number of Q heads on the shared hidden layers.", at_least=1, at_most=1000)
    prior_scale: float = setting(
        3.0, "Multiplies the fixed random network that is added to each head.", at_least=0, search="log:0.3..10"
    )
    head_share: float = setting(
        0.5, "The probability that a head trains on a given step.", above=0, at_most=1, search="0.3..1"
    )


@register("network", "bootstrapped_q")
class BootstrappedQNetwork(QNetwork):
    """Q_k = f_k + prior_scale * p_k, where p is never trained. The heads disagree in unvisited states."""

    reads = BootstrappedSettings

    def __init__(self, settings: BootstrappedSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, settings.heads)
        self.prior = QNetwork(replace(settings, noise="none", recurrent=None), spaces, settings.heads).requires_grad_(
            False
        )
        del self.prior.reward_scale  # only the outer network has one
        self.heads, self._prior_scale = settings.heads, settings.prior_scale

    def outputs(self, observation: Observation) -> Tensor:
        return super().outputs(observation).add(self.prior.outputs(observation), alpha=self._prior_scale)

    def scores(self, observation: Observation) -> Tensor:
        return masked(self(observation).mean(0), observation)  # the mean rounds MASKED_SCORE, so mask again


@register("policy", "one_head")
class OneHeadPolicy(GreedyPolicy):
    """Samples one head per environment and episode. Evaluation uses the mean of the heads."""

    reads = BootstrappedSettings

    def __init__(self, blueprint: Blueprint, network: Model, size: int, seed: Seed, exploring: bool) -> None:
        super().__init__(blueprint, network, size, seed, exploring)
        self.memory["head"] = torch.zeros(size, dtype=torch.int64, device=blueprint.device)

    def reset_memory(self, is_first: Tensor) -> None:
        if self.exploring:
            sampled = torch.rand(len(is_first), self.network.heads, device=is_first.device).argmax(-1)
            self.memory["head"].copy_(torch.where(is_first, sampled, self.memory["head"]))

    def scores(self, observation: Observation) -> Tensor:
        if not self.exploring:
            return super().scores(observation)
        q = self.network(observation)  # [heads, envs, actions]
        return q.gather(0, self.memory["head"][None, :, None].expand(1, -1, q.shape[-1]))[0]

    def choose(self, observation: Observation) -> tuple[Tensor, dict[str, Tensor]]:
        action, _ = super().choose(observation)
        uniforms = torch.rand(action.shape[0], self.network.heads, device=action.device)
        return action, {"learners": uniforms < self.settings.head_share}


@register("algorithm", "bootstrapped_dqn")
class BootstrappedDQN(DQN):
    Settings = BootstrappedSettings
    settings: BootstrappedSettings
    policy_extras = ("learners",)
    defaults = {
        "components.network": "bootstrapped_q",
        "components.policy": "one_head",
        "algo.epsilon_start": 0.0,
        "algo.epsilon_end": 0.0,
    }

    def network_methods(self) -> tuple[str, ...]:
        return *super().network_methods(), "heads"

    def loss(self, online: QNetwork, target: QNetwork, batch: Batch) -> Loss:
        """DQN's loss for each head against its own target, masked by the "learners" extra."""
        terms = super().loss(online, target, batch)  # each [heads, batch]
        assert isinstance(terms, Mapping)
        weight = batch.extras["learners"].T / self.settings.head_share
        priority = terms.get("priority", terms["loss"]).abs().mean(0)
        return {**terms, "loss": (terms["loss"] * weight).mean(0), "priority": priority}
