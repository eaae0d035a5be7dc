"""The base of every learner. A learner turns batches into new weights."""

import math
from typing import Any

from noisyrl.envs.observations import Arrays
from noisyrl.errors import RunError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.data import Gradients
from noisyrl.framework.networks.network import Model
from noisyrl.framework.networks.noise import compute_noise_scales, find_weight_sigmas
from noisyrl.framework.networks.weights import Weights


def is_guarded_metric(name: str) -> bool:
    """Whether an update is not applied unless this metric is finite."""
    return name.rpartition("/")[2] in ("loss", "grad_norm")


class Learner:
    """A subclass writes `update`, which changes the network's tensors in place: policies share that memory."""

    def __init__(self, blueprint: Blueprint, network: Model) -> None:
        self.blueprint, self.settings = blueprint, blueprint.algorithm.settings
        self.network: Any = network.train()
        self.weights = self.flatten_weights(network)
        self.update_count = 0
        self.last_metrics: dict[str, float] = {}
        self._sigmas = find_weight_sigmas(network)
        self._metric_sums: dict[str, list[float]] = {}

    @property
    def engine_name(self) -> str:
        return self.blueprint.engine.name

    def flatten_weights(self, network: Model) -> Weights:
        return Weights(network, [])

    def update(self, batch: Arrays, progress: float) -> Arrays:
        """Calls `count_update` once per update. Returns `{"priority": [batch]}` if `batch` has weights, else `{}`."""
        raise NotImplementedError

    def compute_gradients(self, batch: Arrays, progress: float) -> Gradients:
        """The half of an update that workers run, for an algorithm with `gradients_in_workers`."""
        raise NotImplementedError

    def apply_gradients(self, gradients: Gradients, progress: float) -> None:
        raise NotImplementedError

    def count_update(self, metrics: dict[str, float]) -> None:
        if not math.isfinite(sum(metrics.values())):
            self.require_finite(metrics)
        self.update_count, self.last_metrics = self.update_count + 1, metrics
        self.add_metrics(metrics)

    def add_metrics(self, metrics: dict[str, float], update_count: int = 1) -> None:
        """Each value of `metrics` is a sum over `update_count` updates."""
        sums = self._metric_sums
        for name, value in metrics.items():
            entry = sums.get(name) or sums.setdefault(name, [0.0, 0])
            entry[0] += value
            entry[1] += update_count

    def require_finite(self, metrics: dict[str, float], update_number: int | None = None) -> None:
        update_number = update_number or self.update_count + 1
        for name, value in metrics.items():
            if not math.isfinite(value) and is_guarded_metric(name):
                raise RunError(
                    f"The {name} of update {update_number:,} is {value}, so the update was not applied. "
                    "Check the loss, or lower algo.lr or algo.reward_scale."
                )

    def pop_metrics(self) -> dict[str, float]:
        """Returns the means over the updates since the last call, and the current noise scales."""
        sums, self._metric_sums = self._metric_sums, {}
        return {name: total / count for name, (total, count) in sums.items()} | compute_noise_scales(self._sigmas)

    def state_dict(self) -> dict[str, Any]:
        """Everything but the online network, which a checkpoint holds separately."""
        return {"updates": self.update_count, "metric_sums": self._metric_sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update_count, self._metric_sums = state["updates"], state["metric_sums"]
