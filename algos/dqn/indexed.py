"""Indexed noise (Li et al., 2024): Q(s, a) + scale(s, a) . index, where the scale is large wherever data is scarce."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from noisyrl.algos.dqn.settings import HeadSettings
from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError
from noisyrl.framework.algorithm import Loss
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.encoder import Encoder, Observation
from noisyrl.framework.networks.layers import make_mlp
from noisyrl.framework.networks.noisy_linear import NoiseLayer
from noisyrl.framework.networks.one_hot import Linear

# Parts that a loss adds to an observation, so that every pass over a row uses the same indices.
INDICES = "noise/indices"  # [..., candidates, index_size]
OFFSET = "noise/offset"  # [...], added to each action's value; only the values that a loss trains have it
DIRECTION = "index_direction"  # a random unit vector that is stored with each step
_PRIOR_BIAS_STD = 0.3

INDEXED_DEFAULTS = {("algo.noise", "indexed"): {"algo.noise_hold": "episode", "algo.noise_hold_steps": 100}}


class IndexedNoise(NoiseLayer):
    """scale = A features + b + prior(s), of shape [..., actions, index_size]. The prior is never trained."""

    def __init__(self, settings: HeadSettings, spaces: Spaces, feature_size: int) -> None:
        super().__init__(settings.index_candidates * settings.index_size)
        self._index_size, self._has_directions = settings.index_size, settings.index_target_noise > 0
        output_size = spaces.actions.count * settings.index_size
        self.scale = Linear(feature_size, output_size)
        nn.init.zeros_(self.scale.weight)
        nn.init.zeros_(self.scale.bias)
        self.prior_encoder = Encoder.from_settings(settings, spaces.observations).requires_grad_(False)
        self.prior = _make_prior(settings, self.prior_encoder.size, output_size)
        # Stored with the weights, which have learned to cancel it.
        self.prior_scale = nn.Parameter(torch.tensor(float(settings.index_prior_scale)), requires_grad=False)
        self._threshold = settings.index_threshold

    def forward(self, features: Tensor, observation: Observation) -> Tensor | None:
        """The change in Q [..., actions]: the largest under any candidate index. None in `eval()` mode."""
        if not self.training:
            return None
        indices = observation.get(INDICES, self.noise.unflatten(-1, (-1, self._index_size)))
        scales = self.compute_scales(features, observation)
        if OFFSET not in observation:  # errors of the fit would add up along a path, and outweigh a new state's noise
            norms = scales.norm(dim=-1, keepdim=True).clamp_min(1e-12)
            scales = scales * (1 - self._threshold * self.prior_scale / norms).clamp_min(0)
        candidates = (scales[..., None, :] * indices[..., None, :, :]).sum(-1)  # [..., actions, candidates]
        change = candidates[..., 0] if candidates.shape[-1] == 1 else candidates.amax(-1)
        return change + observation[OFFSET][..., None] if OFFSET in observation else change

    def compute_scales(self, features: Tensor, observation: Observation) -> Tensor:
        """The norm of each action's vector is the standard deviation of its value."""
        prior = self.prior(self.prior_encoder(observation)).unflatten(-1, (-1, self._index_size))
        return self.scale(features).unflatten(-1, prior.shape[-2:]) + self.prior_scale * F.normalize(prior, dim=-1)

    def sample_extras(self, env_count: int) -> dict[str, Tensor]:
        if not self._has_directions:
            return {}
        return {DIRECTION: F.normalize(torch.randn(env_count, self._index_size, device=self.noise.device), dim=-1)}


def add_next_indices(batch: Batch, settings: HeadSettings) -> Batch:
    """Gives each next observation its own candidate indices."""
    if settings.noise != "indexed":
        return batch
    shape = *batch.reward.shape, settings.index_candidates, settings.index_size
    return replace(batch, next_obs=batch.next_obs | {INDICES: torch.randn(*shape, device=batch.reward.device)})


def remove_indices(observation: Observation, settings: HeadSettings) -> Observation:
    """Returns the observation for which a network gives its mean values."""
    if INDICES not in observation:
        return observation
    parts = {name: part for name, part in observation.items() if name != OFFSET}
    return parts | {INDICES: observation[INDICES].new_zeros(1, settings.index_size)}


def average_over_indices[Function: Callable[..., Loss]](compute_loss: Function) -> Function:
    """With indexed noise, the values of `batch.obs` gain a leading axis of indices, which the terms are averaged over.

    Each index comes with its negative, so the noise cancels in the gradient of the mean values.
    """

    @wraps(compute_loss)
    def compute_mean_loss(algorithm: Any, online: Any, target: Any, batch: Batch) -> Loss:
        settings: HeadSettings = algorithm.settings
        if settings.noise != "indexed":
            return compute_loss(algorithm, online, target, batch)
        head_axes = (1,) * hasattr(settings, "heads")
        shape = settings.index_pairs, *head_axes, *batch.reward.shape, settings.index_size
        samples = torch.randn(*shape, device=batch.reward.device)
        indices = torch.cat([samples, -samples])
        parts = {INDICES: indices[..., None, :], OFFSET: indices.new_zeros(())}
        if settings.index_target_noise:  # subtracting it from Q is adding it to the target
            if DIRECTION not in batch.extras:
                raise UsageError("algo.index_target_noise needs a replay that was collected with that setting.")
            parts[OFFSET] = -settings.index_target_noise * (indices * batch.extras[DIRECTION]).sum(-1)
        batch = add_next_indices(replace(batch, obs=batch.obs | parts), settings)
        terms = compute_loss(algorithm, online, target, batch)
        assert isinstance(terms, Mapping)
        return {name: (term.abs() if name == "priority" else term).mean(0) for name, term in terms.items()}

    return compute_mean_loss  # type: ignore[return-value]


def _make_prior(settings: HeadSettings, input_size: int, output_size: int) -> nn.Module:
    """An odd activation and small biases leave little that all states share, which training would cancel for all."""
    prior = make_mlp(replace(settings, noise="none", activation="tanh", layer_norm=True), input_size, output_size)
    for layer in prior.requires_grad_(False):
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias, std=_PRIOR_BIAS_STD)
    return prior
