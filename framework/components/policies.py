"""The policies that several families share."""

import numpy as np
import torch
from torch import Tensor

from noisyrl.framework.action_layout import ACTION_KINDS
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.algo import EpochSettings, EpsilonSettings
from noisyrl.framework.data import LOG_PROB
from noisyrl.framework.engine.inputs import Inputs
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import Model, masked
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import Seed


@register("policy", "greedy")
class GreedyPolicy(Policy):
    """Takes the best action. Without parameter noise it explores epsilon-greedily."""

    action_kinds = frozenset({"discrete", "factorised"})

    def __init__(self, blueprint: Blueprint, network: Model, size: int, seed: Seed, exploring: bool) -> None:
        super().__init__(blueprint, network, size, seed, exploring)
        self._schedule = None
        if exploring and isinstance(self.settings, EpsilonSettings) and self.settings.uses_epsilon:
            self._schedule = Inputs({"epsilon": np.zeros((size, 1), np.float32)}, blueprint.device)
            env_indices = blueprint.worker_index * size + np.arange(size)[:, None]
            position = env_indices / max(1, blueprint.config.training_env_count - 1)
            self._powers = 1 + self.settings.epsilon_spread * position
            self._epsilon = -1.0

    def begin_rollout(self, step: int, version: int) -> None:
        super().begin_rollout(step, version)
        if self._schedule is not None:
            epsilon = self.settings.epsilon(self.blueprint.config.train.progress(step))
            if epsilon != self._epsilon:
                self._epsilon = epsilon
                self._schedule.load({"epsilon": epsilon**self._powers})

    def scores(self, observation: Observation) -> Tensor:
        return self.network.scores(observation)

    def choose(self, observation: Observation) -> tuple[Tensor, dict[str, Tensor]]:
        scores = self.scores(observation)
        if self._schedule is not None:
            is_random = torch.rand_like(scores[:, :1]) < self._schedule.tensors["epsilon"]
            scores = torch.where(is_random, masked(torch.rand_like(scores), observation), scores)
        return self.network.action_branches.argmax(scores), {}


@register("policy", "categorical")  # stored runs name it
@register("policy", "sampling")
class SamplingPolicy(Policy):
    """Samples from the network's distribution. In evaluation it takes the mode."""

    action_kinds = ACTION_KINDS

    def choose(self, observation: Observation) -> tuple[Tensor, dict[str, Tensor]]:
        distribution = self.network.distribution(observation)
        if not self.exploring:
            return distribution.mode(), {}
        action = distribution.sample()
        is_reused = isinstance(self.settings, EpochSettings)  # by later weights, which need its probability
        return action, {LOG_PROB: distribution.log_prob(action)} if is_reused else {}
