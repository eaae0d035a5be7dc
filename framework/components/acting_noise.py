"""Keeps a sample of parameter noise for each environment, and decides when to resample it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from noisyrl.envs.batch import Mask
from noisyrl.errors import UsageError
from noisyrl.framework.config.algo import HeldNoiseSettings
from noisyrl.framework.config.schema import Config
from noisyrl.framework.networks.network import Model
from noisyrl.framework.networks.noise import NetworkNoise


class ActingNoise:
    def __init__(self, config: Config, network: Model, size: int, generator: torch.Generator, exploring: bool) -> None:
        self._algo, self._generator = config.algo, generator
        self.network_noise = NetworkNoise(network)
        self._is_only_collector = config.runtime.workers <= 1
        self.is_on = bool(self.network_noise.modules) and (exploring or config.eval.noise)
        self.network_noise.set_enabled(self.is_on)
        self.samples = torch.zeros(size, self.network_noise.size, device=generator.device)
        if self.is_on:
            self.network_noise.set_sample(self.samples)
        # With no setting for it, noise lasts for a rollout, and the learner takes its gradient under that noise.
        self.hold = getattr(self._algo, "noise_hold", "rollout") if self.is_on else None
        if self.hold in ("rollout", "update") and not exploring:
            self.hold = "episode"  # evaluation has neither
        self.max_hold_steps = None
        if self.is_on and exploring and isinstance(self._algo, HeldNoiseSettings):
            self.network_noise.set_floor(self._algo.noise_floor)
            self.max_hold_steps = self._algo.noise_hold_steps
        self.is_used_by_learner = self.is_on and not isinstance(self._algo, HeldNoiseSettings)
        self._step_count = 0
        self._version = -1

    def begin_rollout(self, version: int) -> None:
        if self.hold == "rollout" or (self.hold == "update" and version != self._version):
            self._resample_noise()
        self._version = version

    def begin_step(self, is_first: Mask | None) -> None:
        self._step_count += 1
        if self.hold == "step" or (self.max_hold_steps and self._step_count % self.max_hold_steps == 0):
            self._resample_noise()
        elif is_first is not None and self.hold == "episode":
            self._resample_noise(is_first.nonzero()[0].tolist())

    def export_for_gradient(self) -> NDArray[np.float32] | None:
        """Returns [env, noise size] if the learner must use the noise that acted."""
        if not self.is_used_by_learner:
            return None
        if (users := self.network_noise.user_noise) and not users.is_repeatable:
            raise UsageError(
                f"{self._algo.name} learns under the noise that acted, and this network's noise cannot be repeated. "
                "Sample it in reset_noise(), and keep it in the layer's buffers."
            )
        if users and users.is_partly_shared and not self._is_only_collector:
            raise UsageError(
                f"With several workers, {self._algo.name} needs a sample of noise for each environment. "
                "Keep the noise in layers whose forward() takes one batched tensor."
            )
        return self.samples.cpu().numpy().copy()

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self.samples, "version": self._version, "steps": self._step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples.copy_(torch.tensor(state["noise"]))
        self._sync_user_layers()
        self._version, self._step_count = state["version"], state["steps"]

    def _resample_noise(self, env_indices: Sequence[int] | None = None) -> None:
        if env_indices is None:
            self.samples.copy_(self.network_noise.sample(len(self.samples), generator=self._generator))
        else:
            for env_index in env_indices:
                self.samples[env_index] = self.network_noise.sample(generator=self._generator)
        self._sync_user_layers()

    def _sync_user_layers(self) -> None:
        """noisyrl's layers hold views of the samples, but a user's may hold copies."""
        if self.is_on and self.network_noise.user_noise:
            self.network_noise.set_sample(self.samples)
