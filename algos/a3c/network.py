"""A policy and a state value on one encoder."""

import math

import torch
from torch import Tensor, nn

from noisyrl.algos.a3c.settings import A3CSettings
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.networks.distributions import Categorical, Distribution, Gaussian, Mixed
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.layers import make_hidden_layers, make_output_layer
from noisyrl.framework.networks.network import Network, masked
from noisyrl.framework.registry import register

_INITIAL_LOGIT_SCALE = 0.01
_DEFAULT_INITIAL_STD = 0.5


@register("network", "actor_critic")
class ActorCritic(Network):
    """For continuous actions, `logits` outputs the mean of a Gaussian with a state-independent `log_std`."""

    reads = A3CSettings

    def __init__(self, settings: A3CSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = make_hidden_layers(settings, self.encoder.size)
        self.logits = make_output_layer(settings, self.encoder.size, spaces.actions.count)
        self.critic = None if settings.shared_body else make_hidden_layers(settings, self.encoder.size)
        self.value = make_output_layer(settings, self.encoder.size, 1)
        self.log_std = None
        if size := spaces.actions.continuous_size:
            std = settings.first_std or _DEFAULT_INITIAL_STD
            self.log_std = nn.Parameter(torch.full([size], math.log(std)))
        with torch.no_grad():  # the initial policy is near uniform, or centred in the action range
            for name, parameter in self.logits.named_parameters():
                parameter.mul_(settings.policy_sigma_factor if name.endswith("sigma") else _INITIAL_LOGIT_SCALE)

    def forward(self, observation: Observation) -> tuple[Distribution, Tensor]:
        """The policy, and V(s) [...]."""
        features = self.encoder(observation)
        hidden = self.actor(features)
        policy = self._make_policy(hidden, observation)
        return policy, self.value(hidden if self.critic is None else self.critic(features)).squeeze(-1)

    def scores(self, observation: Observation) -> Tensor:
        return masked(self.logits(self.actor(self.encoder(observation))), observation)

    def distribution(self, observation: Observation) -> Distribution:
        return self._make_policy(self.actor(self.encoder(observation)), observation)

    def state_value(self, observation: Observation) -> Tensor:
        body = self.actor if self.critic is None else self.critic
        return self.value(body(self.encoder(observation))).squeeze(-1)

    def _make_policy(self, hidden: Tensor, observation: Observation) -> Distribution:
        output = self.logits(hidden)
        if self.log_std is None:
            return Categorical(masked(output, observation), self.action_branches)
        if not (logit_count := output.shape[-1] - len(self.log_std)):
            return Gaussian(output, self.log_std)
        discrete = Categorical(masked(output[..., :logit_count], observation), self.action_branches)
        return Mixed(discrete, Gaussian(output[..., logit_count:], self.log_std))
