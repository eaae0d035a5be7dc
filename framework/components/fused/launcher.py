"""Launches a learner's updates on batches that are made inside the graph, and reads their metrics later."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from noisyrl.framework.components.fused.buffers import DeviceBuffer, DeviceReplay
from noisyrl.framework.components.gradient_learner import GradientLearner
from noisyrl.framework.components.learner import is_guarded_metric
from noisyrl.framework.data import REPLAY_INDEX
from noisyrl.framework.engine.dry_run import call_without_effects
from noisyrl.framework.engine.routine import Routine

type BatchSource = Callable[[], dict[str, Tensor]]


@dataclass(slots=True)
class _Update:
    routine: Routine
    metric_names: list[str]
    metric_sums: Tensor
    launch_count: int = 0


class UpdateLauncher:
    """An update with a loss or gradient that is not finite changes no weight. `read_metrics` reports the first."""

    def __init__(self, learner: GradientLearner, buffer: DeviceBuffer) -> None:
        self._learner, self._buffer = learner, buffer
        self._updates: dict[tuple[BatchSource, tuple[int, ...]], _Update] = {}
        self._has_failed = torch.zeros((), dtype=torch.bool, device=buffer.storage.device)
        # The run's updates before the first failure.
        self._success_count = torch.tensor(learner.update_count, device=buffer.storage.device)

    def launch(self, source: BatchSource, progress: float) -> None:
        learner = self._learner
        learner.load_hyperparameters(progress)
        key = source, learner.find_due_phases()
        update = self._updates.get(key) or self._updates.setdefault(key, self._make_update(source))
        update.routine()
        update.launch_count += 1
        learner.update_count += 1
        learner.sync_target_if_due()

    def read_metrics(self) -> None:
        """Passes the metrics since the last call to the learner. Raises RunError if an update failed."""
        has_failed = bool(self._has_failed)
        for update in self._updates.values():
            if update.launch_count:
                sums = dict(zip(update.metric_names, update.metric_sums.tolist(), strict=True))
                if has_failed:
                    self._learner.require_finite(sums, int(self._success_count) + 1)
                self._learner.add_metrics(sums, update.launch_count)
                update.metric_sums.zero_()
                update.launch_count = 0

    def _make_update(self, source: BatchSource) -> _Update:
        stored, device = list(self._buffer.storage.tensors.values()), self._buffer.storage.device
        names = list(call_without_effects(lambda: self._learner.update_tensors(source())[0], stored))
        sums = torch.zeros(len(names), dtype=torch.float64, device=device)
        return _Update(self._learner.make_routine(lambda: self._run_update(source, sums), stored), names, sums)

    def _run_update(self, source: BatchSource, metric_sums: Tensor) -> list[Tensor]:
        batch, buffers = source(), self._learner.mutable_buffers
        saved_buffers = [buffer.clone() for buffer in buffers]
        metrics, priorities = self._learner.update_tensors(batch)
        if priorities and isinstance(self._buffer, DeviceReplay):
            self._buffer.update_priorities(batch[REPLAY_INDEX], priorities[0])
        guarded = [value for name, value in metrics.items() if is_guarded_metric(name)]
        is_finite = sum(guarded, torch.zeros_like(metric_sums[0])).abs() < torch.inf
        for buffer, saved in zip(buffers, saved_buffers, strict=True):
            buffer.copy_(torch.where(is_finite, buffer, saved))
        if metrics:
            metric_sums.add_(torch.where(self._has_failed, 0, torch.stack(list(metrics.values()))))
        self._has_failed.logical_or_(~is_finite)
        self._success_count.add_(~self._has_failed)
        return []
