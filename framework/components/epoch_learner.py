"""Learns from each rollout several times, in shuffled minibatches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from noisyrl.envs.observations import Arrays
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.gradient_learner import GradientLearner, Outputs
from noisyrl.framework.config.algo import EpochSettings
from noisyrl.framework.data import NOISE
from noisyrl.framework.networks.network import Model
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import SeedName


@register("learner", "epochs")
class EpochLearner(GradientLearner):
    """The algorithm prepares the whole rollout once. Each environment's steps are then shuffled separately,
    so a minibatch is still [time, env], and each environment keeps the noise that it acted under."""

    reads = EpochSettings

    def __init__(self, blueprint: Blueprint, network: Model) -> None:
        super().__init__(blueprint, network)
        self._should_prepare = False  # not for each minibatch
        self._prepared_names: list[str] = []
        self._limits = blueprint.algorithm.get_metric_limits()
        self._rng = np.random.default_rng(blueprint.seed(SeedName.MINIBATCHES))

    def update(self, batch: Arrays, progress: float) -> Arrays:
        _, prepared = self._run_routine("prepare", self._prepare_rollout, batch, progress)
        rollout = batch | {
            name: part.numpy(force=True) for name, part in zip(self._prepared_names, prepared, strict=True)
        }
        noise = {NOISE: rollout.pop(NOISE)} if NOISE in rollout else {}
        length, env_count = batch["reward"].shape
        flat = {name: array.reshape(length * env_count, *array.shape[2:]) for name, array in rollout.items()}
        for indices in self.iterate_minibatch_indices(length, env_count):
            minibatch = rollout if indices is None else {name: array.take(indices, 0) for name, array in flat.items()}
            super().update(minibatch | noise, progress)
            if self._limits and any(self.last_metrics[name] > limit for name, limit in self._limits.items()):
                break
        return {}

    def iterate_minibatch_indices(self, length: int, env_count: int) -> Iterator[NDArray[np.int64] | None]:
        """Yields each update's [time, env] indices into the flattened rollout, or None if it takes all of it."""
        span = self.settings.count_sequence_steps() if self._recurrent_encoders else 1  # steps that stay together
        for _ in range(self.settings.epochs):
            if self.settings.minibatches == 1:  # the order makes no difference
                yield None
            else:
                starts = np.arange(length * env_count).reshape(length, env_count)[::span]
                order = self._rng.permuted(starts, axis=0)[:, None] + env_count * np.arange(span)[:, None]
                yield from np.array_split(order.reshape(length, env_count), self.settings.minibatches)

    def prepare_tensors(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._compute_prepared_extras(self._make_batch(inputs, prepare=False))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"shuffler": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rng.bit_generator.state = state["shuffler"]

    def _prepare_rollout(self, inputs: dict[str, Tensor]) -> Outputs:
        prepared = self.prepare_tensors(inputs)
        self._prepared_names = list(prepared)
        return {}, list(prepared.values())
