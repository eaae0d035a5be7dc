"""Samplers select the indices of a storage that go into a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.observations import Arrays
from noisyrl.framework.components.storage import HostStorage, Indices
from noisyrl.framework.components.sum_tree import SumTree
from noisyrl.framework.config.algo import BufferSettings
from noisyrl.framework.data import REPLAY_INDEX, WEIGHT
from noisyrl.framework.seeding import Seed

_MIN_PRIORITY = 1e-6


def compute_sampling_weights(priorities: Any, settings: BufferSettings) -> Any:
    """For arrays and tensors, as is the next function."""
    return priorities.clip(min=_MIN_PRIORITY) ** settings.priority_alpha


def compute_importance_weights(weights: Any, min_weight: Any, settings: BufferSettings, progress: Any) -> Any:
    beta = settings.priority_beta + (settings.priority_beta_end - settings.priority_beta) * progress
    return (min_weight / weights) ** (float(beta) if isinstance(weights, np.ndarray) else beta)


class UniformSampler:
    def __init__(self, storage: HostStorage, settings: BufferSettings, seed: Seed) -> None:
        self.storage, self.settings, self.rng = storage, settings, np.random.default_rng(seed)

    def add(self, step_count: int) -> None:
        """Called before the storage adds `step_count` transitions."""

    def sample_indices(self, *shape: int) -> Indices:
        storage, indices = self.storage, self.sample_candidates(shape)
        may_be_unusable = storage.is_stacked or storage.has_reset_steps
        if may_be_unusable and (is_unusable := storage.find_unusable_rows(indices)).any():
            self._exclude_indices(indices[is_unusable])
            indices[is_unusable] = self.sample_indices(int(is_unusable.sum()))
        return indices

    def compute_extras(self, indices: Indices, progress: float) -> Arrays:
        """Returns the arrays to add to the batch of `indices`."""
        return {}

    def update_priorities(self, indices: Indices, priorities: NDArray[Any]) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """`state` is None if the storage was loaded from another run."""
        if state is not None:
            self.rng.bit_generator.state = state["generator"]

    def sample_candidates(self, shape: tuple[int, ...]) -> Indices:
        """The index of a reset step, or of an incomplete frame stack, is sampled again."""
        return (self.rng.random(shape) * len(self.storage)).astype(np.int64)  # several times faster than `integers`

    def _exclude_indices(self, indices: Indices) -> None:
        """`indices` stay invalid until they are overwritten."""


class PrioritisedSampler(UniformSampler):
    """Proportional prioritisation (Schaul et al., 2016).

    The probability P is proportional to priority ^ alpha, and the importance weight is P ^ -beta, divided by the
    batch's maximum. A new transition has the maximum priority so far.
    """

    def __init__(self, storage: HostStorage, settings: BufferSettings, seed: Seed) -> None:
        super().__init__(storage, settings, seed)
        self._tree = SumTree(storage.capacity)
        self._max_weight = 1.0

    def add(self, step_count: int) -> None:
        self._tree.set_weights(
            (self.storage.step_count + np.arange(step_count)) % self.storage.capacity, self._max_weight
        )

    def compute_extras(self, indices: Indices, progress: float) -> Arrays:
        weights = self._tree.weights.take(indices)
        importance = compute_importance_weights(weights, weights.min(-1, keepdims=True), self.settings, progress)
        return {WEIGHT: importance.astype(np.float32), REPLAY_INDEX: indices}

    def update_priorities(self, indices: Indices, priorities: NDArray[Any]) -> None:
        weights = compute_sampling_weights(priorities.astype(float), self.settings)
        self._tree.set_weights(indices, weights)
        self._max_weight = max(self._max_weight, float(weights.max()))

    def state_dict(self) -> dict[str, Any]:
        weights = self._tree.weights[: len(self.storage)]
        return super().state_dict() | {"weights": weights, "max_weight": self._max_weight}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        super().load_state_dict(state)
        self._max_weight = state["max_weight"] if state else 1.0
        self._tree.set_weights(np.arange(len(self.storage)), state["weights"] if state else 1.0)

    def sample_candidates(self, shape: tuple[int, ...]) -> Indices:
        return self._tree.find_indices(self.rng.random(shape))

    def _exclude_indices(self, indices: Indices) -> None:
        self._tree.set_weights(indices, 0)
