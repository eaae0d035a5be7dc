"""Running statistics of observations and returns. The driver owns them, and publishes them as network buffers."""

from typing import Any

import numpy as np
import torch

from noisyrl.framework.components.observation_moments import ObservationMoments
from noisyrl.framework.components.reward_scaler import RewardScaler
from noisyrl.framework.config.algo import AlgoSettings, NetworkSettings
from noisyrl.framework.data import Fragment
from noisyrl.framework.networks.encoder import Standardise
from noisyrl.framework.networks.network import Model

_GROWTH_BETWEEN_PUBLISHES = 1.02


class Normaliser:
    def __init__(self, network: Model, settings: AlgoSettings) -> None:
        self._network = network
        settings = settings if isinstance(settings, NetworkSettings) else NetworkSettings(reward_scale=1.0)
        self._fixed_scale = settings.reward_scale
        self._scaler = RewardScaler(settings.gamma, settings.max_scaled_return)
        self._layers = [module for module in network.modules() if isinstance(module, Standardise)]
        self._moments = [ObservationMoments(tuple(layer.mean.shape)) for layer in self._layers]
        self._count = 0
        self._published_count = 0
        self._published_scale: float | None = None

    def update_statistics(self, fragment: Fragment, publish: bool = True) -> None:
        """The statistics are bit-identical however the steps are split into fragments."""
        is_valid = fragment.is_valid
        for layer, moments in zip(self._layers, self._moments, strict=True):
            observations = fragment.observations[layer.part]
            moments.add_observations(observations[1:] if is_valid is None else observations[:-1][is_valid][None])
        self._count += fragment.step_count if is_valid is None else int(is_valid.sum())
        if publish and self._layers and self._count > self._published_count * _GROWTH_BETWEEN_PUBLISHES:
            self._publish_moments()
        if self._fixed_scale is None:
            self._scaler.add_fragment(fragment)
            if publish and (scale := self._scaler.get_scale()) and scale != self._published_scale:
                self._published_scale = scale
                self._network.reward_scale.fill_(scale)

    def state_dict(self) -> dict[str, Any]:
        return {
            "moments": [moments.state_dict() for moments in self._moments],
            "scaler": self._scaler.state_dict(),
            "count": self._count,
            "published_count": self._published_count,
        }

    def load_state_dict(self, state: dict[str, Any], continues: bool = True) -> None:
        """`continues` is false when the state comes from another run, whose episodes do not continue."""
        for moments, stored in zip(self._moments, state["moments"], strict=True):
            moments.load_state_dict(moments.state_dict() | stored)  # a migrated state is partial
        self._scaler.load_state_dict(self._scaler.state_dict() | state["scaler"], continues)
        self._count, self._published_count = state["count"], state["published_count"]
        if self._fixed_scale is not None:  # the stored network has its own
            self._network.reward_scale.fill_(self._fixed_scale)

    def _publish_moments(self) -> None:
        self._published_count = self._count
        for layer, moments in zip(self._layers, self._moments, strict=True):
            mean, std = moments.compute_mean_and_std()
            layer.mean.copy_(torch.as_tensor(mean))
            layer.inverse_std.copy_(torch.as_tensor(1 / np.where(std > 1e-30, std, 1)))
