"""Decides what a checkpoint holds, and when one is written."""

import logging
import math
import shutil
from collections.abc import Callable
from time import perf_counter
from typing import Any

from noisyrl.framework.config.schema import Config
from noisyrl.framework.runs.checkpoints import Checkpoints
from noisyrl.framework.training.trainer import Trainer

log = logging.getLogger(__name__)

SMALL_REPLAY_BYTES = 100e6  # always kept
_FREE_SPACE_PER_REPLAY = 2  # leaves space for the two checkpoints of the next run
_RUN_TO_SAVE_TIME_RATIO = 30  # keeps saving near 3% of a run, however large the replay
MAX_ROLLBACK_SECONDS = 300.0


class Saver:
    """`get_external_state` returns the state that the trainer does not own, such as that of collectors."""

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        checkpoints: Checkpoints,
        get_external_state: Callable[[], dict[str, Any]],
        follows_error: bool,
    ) -> None:
        self._config, self._trainer = config, trainer
        self._checkpoints, self._get_external_state = checkpoints, get_external_state
        self.best: dict[str, Any] | None = None
        self.saved_step: int | None = None
        self.seconds = 0.0
        self._last_exact_time = -math.inf if follows_error else perf_counter()
        self._due_time = perf_counter() + config.checkpoint.every_seconds

    def save_best(self, weights: dict[str, Any]) -> None:
        start_time = perf_counter()
        self.best = weights
        self._checkpoints.save("best", weights["step"], {"weights": weights})
        self.seconds += perf_counter() - start_time

    def save_step(self, step: int) -> None:
        start_time, weights = perf_counter(), self._trainer.export_weights()
        self._checkpoints.at_step(step).save("last", weights["step"], {"weights": weights})
        self.seconds += perf_counter() - start_time

    def save_if_due(self) -> None:
        if perf_counter() >= self._due_time:
            self.save_last()

    def save_after_error(self) -> None:
        """An error can occur in the middle of an iteration, so only the checkpoint before this one is exact.

        A resumed run rolls back to that one, unless it would lose too much time, or the error followed a rollback.
        """
        is_repeatable = not self._config.runtime.workers  # a run with workers has replaced them before it fails
        should_roll_back = is_repeatable and perf_counter() - self._last_exact_time < MAX_ROLLBACK_SECONDS
        self.save_last(follows_error=True, should_roll_back=should_roll_back)

    def save_last(self, finished: bool = False, **flags: bool) -> None:
        start_time, trainer = perf_counter(), self._trainer
        # The best weights are here too, so that a resumed run discards any that are newer than its checkpoint.
        training = {"trainer": trainer.state_dict(), "learner": trainer.learner.state_dict(), "best": self.best}
        parts = {"weights": trainer.export_weights(), "training": training | self._get_external_state() | flags}
        if not finished or self._should_keep_replay():
            parts["replay"] = trainer.updater.export_replay()
        self._checkpoints.save("last", trainer.step_count, parts, keep_previous=not finished)
        self.saved_step = trainer.step_count
        self._last_exact_time = end_time = perf_counter()
        self.seconds += end_time - start_time
        interval = self._config.checkpoint.every_seconds
        self._due_time = end_time + (interval and max(interval, _RUN_TO_SAVE_TIME_RATIO * (end_time - start_time)))

    def _should_keep_replay(self) -> bool:
        setting, replay_bytes = self._config.checkpoint.keep_replay, self._trainer.updater.replay.nbytes
        if setting or replay_bytes <= SMALL_REPLAY_BYTES:
            return True
        if setting is False:
            log.info("Dropping the replay of %.0f MB, as checkpoint.keep_replay is false.", replay_bytes / 1e6)
            return False
        self._checkpoints.discard("previous")  # the save would, so its space counts as free
        free_bytes = shutil.disk_usage(self._checkpoints.directory).free
        if free_bytes >= _FREE_SPACE_PER_REPLAY * replay_bytes:
            return True
        log.warning(
            "Dropping the replay of %.0f MB, as the disk has only %.0f MB free. An extension of this run refills it.",
            *(replay_bytes / 1e6, free_bytes / 1e6),
        )
        return False
