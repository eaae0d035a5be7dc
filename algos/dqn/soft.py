"""Soft Q-learning (Haarnoja et al., 2017) for discrete actions: the return includes the policy's entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from noisyrl.algos.dqn.algorithm import DQN, make_soft_policy
from noisyrl.algos.dqn.settings import TargetSettings
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policies import GreedyPolicy
from noisyrl.framework.config.fields import Scheduling, setting
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import Model
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import Seed


@dataclass
class SoftQSettings(TargetSettings):
    temperature: float = setting(
        1.0,
        "The initial entropy weight, in rewards times `reward_scale`.",
        above=0,
        search="log:0.03..3",
        scheduled=Scheduling(factor_fields=("final_temperature_factor",)),
    )
    final_temperature_factor: float = setting(
        0.003, "The temperature decays geometrically by this factor. 1 keeps it fixed.", above=0, at_most=1
    )

    def compute_temperature(self, progress: Tensor) -> Tensor:
        return self.temperature * self.final_temperature_factor**progress


@register("policy", "boltzmann")
class BoltzmannPolicy(GreedyPolicy):
    """Samples from softmax(Q / temperature). Evaluation is greedy."""

    reads = SoftQSettings

    def __init__(self, blueprint: Blueprint, network: Model, size: int, seed: Seed, exploring: bool) -> None:
        super().__init__(blueprint, network, size, seed, exploring)
        self._progress = torch.zeros((), device=blueprint.device)

    def begin_rollout(self, step: int, version: int) -> None:
        super().begin_rollout(step, version)
        self._progress.fill_(self.blueprint.config.train.progress(step))

    def choose(self, observation: Observation) -> tuple[Tensor, dict[str, Tensor]]:
        temperature = self.settings.compute_temperature(self._progress)
        policy = make_soft_policy(self.scores(observation), temperature, self.network.action_branches)
        return policy.sample() if self.exploring else policy.mode(), {}


@register("algorithm", "soft_q")
class SoftQ(DQN):
    Settings = SoftQSettings
    settings: SoftQSettings
    defaults = {"components.policy": "boltzmann"}
