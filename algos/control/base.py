"""The base of DDPG, TD3 and SAC: the critics, their loss, and uniform actions before `algo.learning_starts`."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError
from noisyrl.framework.action_layout import ACTION_KINDS
from noisyrl.framework.algorithm import Algorithm, Loss, Phase
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.algo import BufferSettings, HeldNoiseSettings, ReplaySettings
from noisyrl.framework.config.fields import setting
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.layers import make_mlp
from noisyrl.framework.networks.network import Model, Network, masked
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import Seed


@dataclass
class CriticSettings(BufferSettings, HeldNoiseSettings):
    critics: int = setting(2, "The number of Q-networks. The TD target uses their minimum.", at_least=1, at_most=100)
    actor_lr: float | None = setting(None, "The actor's learning rate. null is `lr`.", above=0, search="log:1e-4..1e-2")
    actor_period: int = setting(1, "Critic updates per actor update.", at_least=1)


@dataclass
class ControlSettings(CriticSettings, ReplaySettings):
    """With target networks."""

    target_tau: float = 0.02


class ControlNetwork(Network):
    """Continuous actions are in [-1, 1], which maps to the environment's bounds. Only the actor has parameter noise.

    A critic takes the continuous entries of an action, and has an output for each value of each discrete branch.
    """

    def __init__(self, settings: CriticSettings, spaces: Spaces, outputs_per_dim: int) -> None:
        super().__init__(settings, spaces)
        self.discrete_size, self.continuous_size = sum(spaces.actions.branch_counts), spaces.actions.continuous_size
        size, noiseless = self.encoder.size, replace(settings, noise="none")
        self.actor = make_mlp(settings, size, self.discrete_size + self.continuous_size * outputs_per_dim)
        self.critics = nn.ModuleList(
            make_mlp(noiseless, size + self.continuous_size, self.discrete_size or 1) for _ in range(settings.critics)
        )

    def act(self, features: Tensor, exploring: bool, observation: Observation | None = None) -> Tensor:
        raise NotImplementedError

    def pack_action(self, discrete: Tensor, continuous: Tensor) -> Tensor:
        return torch.cat([discrete.float(), continuous], -1) if self.continuous_size else discrete

    def encode_action(self, action: Tensor) -> Tensor:
        """Returns a stored action as `q` takes it: a probability for each discrete value, then continuous entries."""
        if not self.discrete_size:
            return action
        if not (split := -self.continuous_size):
            return self.action_branches.encode_one_hot(action, self.discrete_size)
        one_hot = self.action_branches.encode_one_hot(action[..., :split].long(), self.discrete_size)
        return torch.cat([one_hot, action[..., split:]], -1)

    def distribution(self, observation: Observation) -> NoReturn:
        raise UsageError("This network outputs actions, not a distribution. Use components.policy=actor.")

    def q(self, features: Tensor, action: Tensor, critic_count: int | None = None) -> Tensor:
        """Q-values [critics, batch] of the first `critic_count` critics, or of all if it is None."""
        critics, size = list(self.critics)[:critic_count], self.discrete_size
        if not size:
            inputs = torch.cat([features, action], -1)
            return torch.stack([critic(inputs).squeeze(-1) for critic in critics])
        inputs = torch.cat([features, action[..., size:]], -1) if self.continuous_size else features
        values = torch.stack([critic(inputs) for critic in critics])
        return self.action_branches.divide_by_count((values * action[..., :size]).sum(-1))


@register("policy", "actor")
class ActorPolicy(Policy):
    reads = CriticSettings
    action_kinds = ACTION_KINDS

    def __init__(self, blueprint: Blueprint, network: Model, size: int, seed: Seed, exploring: bool) -> None:
        super().__init__(blueprint, network, size, seed, exploring)
        self._warmup_flag = torch.zeros((), dtype=torch.bool, device=blueprint.device)
        self._is_warmup = False  # the flag's value on the host, which avoids a tensor write at each rollout

    def begin_rollout(self, step: int, version: int) -> None:
        super().begin_rollout(step, version)
        if self._is_warmup != (step < self.settings.learning_starts):
            self._is_warmup = not self._is_warmup
            self._warmup_flag.fill_(self._is_warmup)

    def choose(self, observation: Observation) -> tuple[Tensor, dict[str, Tensor]]:
        action = self.network.act(self.network.encoder(observation), self.exploring, observation)
        if self.exploring:
            action = torch.where(self._warmup_flag, self._sample_uniformly(action, observation), action)
        return action, {}

    def _sample_uniformly(self, like: Tensor, observation: Observation) -> Tensor:
        actions = self.blueprint.spaces.actions
        if not (size := sum(actions.branch_counts)):
            return 2 * torch.rand_like(like) - 1
        uniforms = torch.rand(like.shape[0], actions.count, device=like.device)
        discrete = self.network.action_branches.argmax(masked(uniforms[:, :size], observation))
        return self.network.pack_action(discrete, 2 * uniforms[:, size:] - 1)


def compute_critic_terms(online: ControlNetwork, q: Tensor, td_target: Tensor) -> Loss:
    """`q` is [critics, batch], and `td_target` is [batch]."""
    error = q - td_target
    return {"loss": error.square().mean(0), "priority": error.abs().mean(0), "mean_q": q / online.reward_scale}


class Control(Algorithm):
    """Only the critic loss trains the encoder."""

    settings: CriticSettings
    action_kinds = frozenset({"continuous"})
    defaults = {
        "components.policy": "actor",
        "env.num_envs": 4,
        "train.total_steps": 100_000,
        "algo.rollout_steps": 1,
        "algo.updates_per_step": 0.5,
        "algo.final_lr_factor": 0.1,
        "algo.noise_hold": "episode",
        "algo.noise_hold_steps": 50,
    }

    def network_methods(self) -> tuple[str, ...]:
        return "act", "q", "critics"

    def check(self, spaces: Spaces) -> None:
        if not spaces.actions.is_bounded:
            raise UsageError(f"{self.settings.name} needs finite bounds on every action. ppo and a2c do not.")

    def phases(self) -> list[Phase]:
        def get_critic_parameters(network: Any) -> list[nn.Parameter]:
            return [*network.encoder.parameters(), *network.critics.parameters()]

        def get_actor_parameters(network: Any) -> list[nn.Parameter]:
            excluded = set(get_critic_parameters(network))
            return [parameter for parameter in network.parameters() if parameter not in excluded]

        lr, period = self.settings.actor_lr, self.settings.actor_period
        actor_phase = Phase(self.compute_actor_loss, get_actor_parameters, "actor", lr, period)
        return [Phase(self.loss, get_critic_parameters, "critic"), actor_phase]

    def loss(self, online: Any, target: Any, batch: Batch) -> Loss:
        with torch.no_grad():
            td_target = batch.reward + batch.discount * self.compute_next_value(online, target, batch)  # [batch]
        q = online.q(online.encoder(batch.obs), online.encode_action(batch.action))
        return compute_critic_terms(online, q, td_target)

    def compute_next_value(self, online: Any, target: Any, batch: Batch) -> Tensor:
        raise NotImplementedError

    def compute_actor_loss(self, online: Any, target: Any, batch: Batch) -> Loss:
        raise NotImplementedError
