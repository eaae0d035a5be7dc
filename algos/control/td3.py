"""TD3 (Fujimoto et al., 2018), and DDPG (Lillicrap et al., 2016), which is TD3 without its three additions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from noisyrl.algos.control.base import Control, ControlNetwork, ControlSettings
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.algorithm import Loss
from noisyrl.framework.config.algo import NOISELESS
from noisyrl.framework.config.fields import Condition, setting
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.registry import register

SMOOTHED = Condition("algo.target_noise", "above 0", lambda noise: noise > 0)


@dataclass
class TD3Settings(ControlSettings):
    action_noise: float = setting(
        0.2,
        "The standard deviation of the Gaussian exploration noise. 1 is half the action range.",
        at_least=0,
        only_if=NOISELESS,
        search="0.05..0.5",
    )
    target_noise: float = setting(
        0.2,
        "The standard deviation of the Gaussian noise added to the target action.",
        at_least=0,
        search=lambda settings: "0.05..0.4" if settings.target_noise else None,
    )
    target_noise_clip: float = setting(0.5, "The maximum magnitude of the target noise.", above=0, only_if=SMOOTHED)


@register("network", "deterministic_actor")
class DeterministicActor(ControlNetwork):
    reads = TD3Settings

    def __init__(self, settings: TD3Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces, outputs_per_dim=1)
        self._action_noise = 0.0 if settings.is_noisy else settings.action_noise

    def act(self, features: Tensor, exploring: bool = False, observation: Observation | None = None) -> Tensor:
        action = self.actor(features).tanh()
        if exploring and self._action_noise:
            action = (action + self._action_noise * torch.randn_like(action)).clamp(-1, 1)
        return action


@register("algorithm", "td3")
class TD3(Control):
    Settings = TD3Settings
    settings: TD3Settings
    defaults = {"components.network": "deterministic_actor", "algo.actor_period": 2, "algo.target_sync_updates": 2}

    def compute_next_value(self, online: ControlNetwork, target: ControlNetwork, batch: Batch) -> Tensor:
        features = target.encoder(batch.next_obs)
        action = target.act(features, exploring=False)  # [batch, action_size]
        if std := self.settings.target_noise:
            clip = self.settings.target_noise_clip
            action = (action + (std * torch.randn_like(action)).clamp(-clip, clip)).clamp(-1, 1)
        return target.q(features, action).amin(0)

    def compute_actor_loss(self, online: ControlNetwork, target: ControlNetwork, batch: Batch) -> Loss:
        features = online.encoder(batch.obs)
        return -online.q(features, online.act(features, exploring=False), critic_count=1)


@register("algorithm", "ddpg")
class DDPG(TD3):
    defaults = {"algo.critics": 1, "algo.actor_period": 1, "algo.target_sync_updates": 1, "algo.target_noise": 0.0}
