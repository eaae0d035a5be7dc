"""DQN (Mnih et al., 2015), with the double-Q target (van Hasselt et al., 2016) and noise (Fortunato et al., 2018)."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from noisyrl.algos.dqn.distributions import compute_categorical_loss, compute_quantile_loss
from noisyrl.algos.dqn.indexed import INDEXED_DEFAULTS, average_over_indices, remove_indices
from noisyrl.algos.dqn.network import FRACTIONS, QNetwork, make_midpoint_fractions
from noisyrl.algos.dqn.settings import DQNSettings, TargetSettings
from noisyrl.envs.tensor.branches import Branches
from noisyrl.framework.algorithm import Algorithm, Loss
from noisyrl.framework.config.algo import make_recurrent_defaults
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.distributions import Categorical
from noisyrl.framework.registry import register


@register("algorithm", "dqn")
class DQN(Algorithm):
    Settings: ClassVar[type[TargetSettings]] = DQNSettings
    settings: TargetSettings
    is_value_based = True
    action_kinds = frozenset({"discrete", "factorised"})
    defaults = {
        "components.network": "q",
        "train.total_steps": 200_000,
        "eval.every_steps": 10_000,
        "algo.lr": 2e-3,
        "algo.final_lr_factor": 0.1,
    }
    defaults_when = INDEXED_DEFAULTS | make_recurrent_defaults(
        {"algo.batch_size": 512, "algo.updates_per_step": 0.03125}
    )

    def network_methods(self) -> tuple[str, ...]:
        return () if self.settings.distribution == "none" else ("outputs", "expectation")

    @average_over_indices
    def loss(self, online: QNetwork, target: QNetwork, batch: Batch) -> Loss:
        if self.settings.munchausen:
            batch = replace(batch, reward=batch.reward + self.compute_munchausen_bonus(target, batch))
        if self.settings.distribution != "none":
            return self.compute_distribution_loss(online, target, batch)
        with torch.no_grad():
            td_target = batch.reward + batch.discount * self.compute_next_value(online, target, batch)  # [batch]
        q = online.action_branches.select_q(online(batch.obs), batch.action)  # [batch]
        td_target = td_target.expand_as(q)
        loss = (F.huber_loss if self.settings.td_loss == "huber" else F.mse_loss)(q, td_target, reduction="none")
        return {"loss": loss, "priority": td_target - q, "mean_q": q / online.reward_scale}

    def compute_next_value(self, online: QNetwork, target: QNetwork, batch: Batch) -> Tensor:
        """With a temperature, V = E_pi[Q] + temperature * entropy(pi). If pi is from the same Q, a log-sum-exp."""
        next_q, temperature = target(batch.next_obs), self.settings.compute_temperature(batch.progress)
        branches = online.action_branches
        if not self.settings.double_q:
            if temperature is None:
                return branches.compute_max_q(next_q)
            return temperature * branches.sum_logsumexp(branches.divide_by_count(next_q) / temperature)
        if temperature is None:
            return branches.select_q(next_q, branches.argmax(compute_online_next_q(online, batch)))
        policy = make_soft_policy(compute_online_next_q(online, batch), temperature, branches)
        return branches.divide_by_count((policy.log_probs.exp() * next_q).sum(-1)) + temperature * policy.entropy()

    @torch.no_grad()
    def compute_munchausen_bonus(self, target: QNetwork, batch: Batch) -> Tensor:
        """alpha * max(temperature * log pi(a | s), floor), with pi from the target network (Vieillard et al., 2020)."""
        settings, temperature = self.settings, self.settings.compute_temperature(batch.progress)
        q = target(remove_indices(batch.obs, settings))
        log_prob = make_soft_policy(q, temperature, target.action_branches).log_prob(batch.action)
        return settings.munchausen_alpha * (temperature * log_prob).clamp_min(settings.munchausen_floor)

    def select_next_action(self, next_q: Tensor, batch: Batch, branches: Branches) -> tuple[Tensor, Tensor | float]:
        """Returns the action for the distributional target, and a bonus added to its next value. Both [batch]."""
        if (temperature := self.settings.compute_temperature(batch.progress)) is None:
            return branches.argmax(next_q), 0.0
        policy = make_soft_policy(next_q, temperature, branches)
        return policy.sample(), temperature * policy.entropy()

    def compute_distribution_loss(self, online: QNetwork, target: QNetwork, batch: Batch) -> Loss:
        branches, fractions = online.action_branches, make_midpoint_fractions(self.settings.atoms, batch.reward.device)
        if self.settings.distribution == "implicit":  # new fractions for each row
            fractions, next_fractions = torch.rand(2, len(batch.action), len(fractions), device=fractions.device)
            obs, next_obs = batch.obs | {FRACTIONS: fractions}, batch.next_obs | {FRACTIONS: next_fractions}
            batch = replace(batch, obs=obs, next_obs=next_obs)
        with torch.no_grad():
            next_atoms = target.outputs(batch.next_obs)  # [batch, actions, atoms]
            if self.settings.double_q:
                next_q = compute_online_next_q(online, batch)
            else:
                next_q = target.expectation(next_atoms, batch.next_obs)
            next_action, bonus = self.select_next_action(next_q, batch, branches)
            next_atoms = branches.select_atoms(next_atoms, next_action)
        atoms = branches.select_atoms(online.outputs(batch.obs), batch.action)  # [batch, atoms]
        reward, discount = (batch.reward + batch.discount * bonus)[..., None], batch.discount[:, None]
        average = branches.average_branches
        if self.settings.distribution == "categorical":
            # Probabilities do not add up as values do, so each branch fits the shared target (Tavakoli et al., 2018).
            support, next_probabilities = online.support, average(next_atoms.softmax(-1))
            loss = average(compute_categorical_loss(atoms, reward + discount * support, next_probabilities, support))
        else:
            loss = compute_quantile_loss(average(atoms), reward + discount * average(next_atoms), fractions)
        return {"loss": loss, "mean_q": online.expectation(atoms, {}) / online.reward_scale}


def compute_online_next_q(online: QNetwork, batch: Batch) -> Tensor:
    """The Q-values [batch, actions] from which double Q-learning selects the next action."""
    next_q = online(batch.next_obs)
    online.resample_noise()  # action selection and Q(s, a) use independent noise samples
    return next_q


def make_soft_policy(q: Tensor, temperature: Any, branches: Branches) -> Categorical:
    """softmax(Q / temperature)."""
    return Categorical(branches.divide_by_count(q) / temperature, branches)
