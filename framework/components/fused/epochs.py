"""Holds a prepared rollout in tensors, and selects its minibatches inside a graph."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from noisyrl.framework.components.epoch_learner import EpochLearner
from noisyrl.framework.components.fused.launcher import BatchSource
from noisyrl.framework.components.fused.storage import DeviceStorage
from noisyrl.framework.data import NOISE
from noisyrl.framework.engine.dry_run import call_without_effects
from noisyrl.framework.engine.inputs import Inputs


class EpochBatches:
    def __init__(self, learner: EpochLearner, gather_rollout: BatchSource, storage: DeviceStorage) -> None:
        self._learner, self._gather_rollout, self._device = learner, gather_rollout, storage.device
        stored = list(storage.tensors.values())
        example = call_without_effects(self._prepare_rollout, stored)
        self._noise = {NOISE: example.pop(NOISE)} if NOISE in example else {}
        self._rollout = {
            name: torch.zeros(part.shape, dtype=part.dtype, device=part.device) for name, part in example.items()
        }
        self._routine = learner.make_routine(self._store_rollout, stored, label="the rollout's returns")
        self._minibatches: dict[int, tuple[Inputs, BatchSource]] = {}  # by length, as a graph serves one shape

    def iterate_sources(self, progress: float) -> Iterator[BatchSource]:
        """Prepares the newest rollout, and yields the source of each update. Each is valid until the next."""
        self._learner.load_hyperparameters(progress)
        self._routine()
        for indices in self._learner.iterate_minibatch_indices(*self._rollout["reward"].shape):
            if indices is None:
                yield self._get_rollout
                continue
            if len(indices) not in self._minibatches:
                inputs = Inputs({"indices": np.zeros_like(indices)}, self._device)
                self._minibatches[len(indices)] = inputs, partial(self._gather_minibatch, inputs.tensors["indices"])
            inputs, source = self._minibatches[len(indices)]
            inputs.load({"indices": indices})
            yield source

    def _prepare_rollout(self) -> dict[str, Tensor]:
        rollout = self._gather_rollout()
        return rollout | self._learner.prepare_tensors(rollout)

    def _store_rollout(self) -> list[Tensor]:
        rollout = self._prepare_rollout()
        for name, tensor in self._rollout.items():
            tensor.copy_(rollout[name])
        return []

    def _get_rollout(self) -> dict[str, Tensor]:
        return self._rollout | self._noise

    def _gather_minibatch(self, indices: Tensor) -> dict[str, Tensor]:
        return {name: tensor.flatten(0, 1)[indices] for name, tensor in self._rollout.items()} | self._noise
