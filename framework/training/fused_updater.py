"""Decides which updates a round of the fused iteration launches."""

from functools import partial
from typing import Any

from torch import Tensor

from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.epoch_learner import EpochLearner
from noisyrl.framework.components.fused.buffers import DeviceBuffer, DeviceReplay, count_segment_rounds
from noisyrl.framework.components.fused.epochs import EpochBatches
from noisyrl.framework.components.fused.launcher import UpdateLauncher
from noisyrl.framework.components.gradient_learner import GradientLearner
from noisyrl.framework.components.normaliser import Normaliser
from noisyrl.framework.data import Fragment, Gradients
from noisyrl.framework.training.schedule import UpdateSchedule
from noisyrl.framework.training.updater import Updater

_PUBLISHES_PER_DOUBLING = 32


class FusedUpdater(Updater):
    """The updates run before `add_fragment` sees their steps, so it only feeds the normaliser and the records."""

    def __init__(self, blueprint: Blueprint, learner: GradientLearner, replay: Any, normaliser: Normaliser) -> None:
        super().__init__(blueprint, learner, replay, normaliser)
        self.buffer: DeviceBuffer = replay
        self._gradient_learner, self._max_publish_period = learner, count_segment_rounds(blueprint.config)

    def connect(self, rollout_extras: dict[str, Tensor]) -> None:
        """Call it once the buffer is allocated and the learner's state is loaded."""
        self.launcher = UpdateLauncher(self._gradient_learner, self.buffer)

    def launch_updates(self, added_step_count: int, progress: float) -> None:
        raise NotImplementedError

    def count_rounds_until_publish(self) -> int:
        """Statistics are published at rounds that depend only on the step, so a pause anywhere changes no result."""
        round_index = self.step_count // self._config.round_steps
        period = self._get_publish_period(round_index)
        return period - round_index % period

    def _get_publish_period(self, round_index: int) -> int:
        period = min(max(1, round_index // _PUBLISHES_PER_DOUBLING), self._max_publish_period)
        return 1 << period.bit_length() - 1

    def _learn_from_fragment(self, fragment: Fragment, gradients: Gradients | None, progress: float) -> None:
        self.launcher.read_metrics()
        round_index = self.step_count // self._config.round_steps
        self.normaliser.update_statistics(fragment, publish=round_index % self._get_publish_period(round_index) == 0)


class FusedOnPolicyUpdater(FusedUpdater):
    def connect(self, rollout_extras: dict[str, Tensor]) -> None:
        super().connect(rollout_extras)
        self._extras, self._epochs = rollout_extras, None
        if isinstance(self.learner, EpochLearner):
            self._epochs = EpochBatches(self.learner, self._gather_rollout, self.buffer.storage)

    def launch_updates(self, added_step_count: int, progress: float) -> None:
        for source in self._epochs.iterate_sources(progress) if self._epochs else (self._gather_rollout,):
            self.launcher.launch(source, progress)

    def _gather_rollout(self) -> dict[str, Tensor]:
        return self.buffer.storage.gather_rollout(self._config.algo.rollout_steps) | self._extras


class FusedReplayUpdater(FusedUpdater):
    def __init__(
        self, blueprint: Blueprint, learner: GradientLearner, replay: DeviceReplay, normaliser: Normaliser
    ) -> None:
        super().__init__(blueprint, learner, replay, normaliser)
        self.schedule = UpdateSchedule(blueprint.algorithm.settings, blueprint.config.env.num_envs)
        self._sample_batch = partial(replay.sample_batch, learner.progress_tensor)

    def launch_updates(self, added_step_count: int, progress: float) -> None:
        schedule = self.schedule
        schedule.step_count += added_step_count
        for _ in range(schedule.count_due_updates()):
            schedule.update_count += 1
            self.launcher.launch(self._sample_batch, progress)

    def export_replay(self) -> dict[str, Any]:
        return super().export_replay() | {"schedule": self.schedule.state_dict()}

    def import_replay(self, state: dict[str, Any], continues: bool = True) -> None:
        super().import_replay(state, continues)
        self.schedule.load_state_dict(state["schedule"])
