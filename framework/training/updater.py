"""Passes collected fragments through the normaliser and the replay to the learner."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from noisyrl.envs.observations import Arrays
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.exploration import open_exploration
from noisyrl.framework.components.fused.buffers import RING, iterate_stored_fragments
from noisyrl.framework.components.learner import Learner
from noisyrl.framework.components.noise_probe import create_noise_probe
from noisyrl.framework.components.normaliser import Normaliser
from noisyrl.framework.components.replay import Replay
from noisyrl.framework.data import PRIORITY, REPLAY_INDEX, Episode, Fragment, Gradients
from noisyrl.framework.training.schedule import UpdateSchedule

_MAX_PREFETCH_ROUNDS = 64


class Updater:
    """Owns the components that learn. `step_count` and `episodes` include a fragment whose update raised an error."""

    def __init__(self, blueprint: Blueprint, learner: Learner, replay: Replay, normaliser: Normaliser) -> None:
        self._config, self._scheduler = blueprint.config, blueprint.scheduler
        self.learner, self.replay, self.normaliser = learner, replay, normaliser
        self.exploration = open_exploration(blueprint)
        self.noise_probe = create_noise_probe(blueprint, learner.network)
        self.step_count = 0
        self.episodes: list[Episode] = []  # not yet reported

    def add_fragment(self, fragment: Fragment, gradients: Gradients | None = None, last_round_offset: int = 0) -> None:
        """Runs the updates that are due. Those for the first `last_round_offset` steps have already run."""
        progress = self._config.train.progress(self.step_count + last_round_offset)
        self._scheduler.load_values(progress)
        if fragment.episodes:
            self.episodes += [episode._replace(step=self.step_count + episode.step) for episode in fragment.episodes]
        self.step_count += fragment.step_count
        if self.noise_probe is not None:
            self.noise_probe.observe(fragment, self.step_count)
        self._learn_from_fragment(fragment, gradients, progress)
        if self.exploration is not None:
            self.exploration.learn(fragment, progress)

    def end_round(self, fragments: Iterable[Fragment]) -> None:
        """Follows `add_fragment` for all `fragments` that were collected together."""

    def export_replay(self) -> dict[str, Any]:
        return self.replay.state_dict()

    def import_replay(self, state: dict[str, Any], continues: bool = True) -> None:
        self.replay.load_state_dict(state, continues)

    def _learn_from_fragment(self, fragment: Fragment, gradients: Gradients | None, progress: float) -> None:
        raise NotImplementedError


class OnPolicyUpdater(Updater):
    def end_round(self, fragments: Iterable[Fragment]) -> None:
        for fragment in fragments:  # after the updates, so that each gradient is that of the function that acted
            self.normaliser.update_statistics(fragment)

    def _learn_from_fragment(self, fragment: Fragment, gradients: Gradients | None, progress: float) -> None:
        if gradients is not None:
            self.learner.apply_gradients(gradients, progress)
            return
        self.replay.add(fragment)
        while batches := self.replay.sample_batches(1, progress):
            self.learner.update(batches[0], progress)


class ReplayUpdater(Updater):
    def __init__(self, blueprint: Blueprint, learner: Learner, replay: Replay, normaliser: Normaliser) -> None:
        super().__init__(blueprint, learner, replay, normaliser)
        self._settings = blueprint.algorithm.settings
        self.schedule = UpdateSchedule(self._settings, blueprint.config.env.num_envs)
        self.prefetched_batches: deque[Arrays] = deque()
        self._should_prefetch = replay.supports_prefetch and not blueprint.config.runtime.workers

    def run_due_updates(self, added_step_count: int, progress: float) -> None:
        """`added_step_count` steps have been collected, and are not yet in the replay."""
        batches, schedule = self.prefetched_batches, self.schedule
        for remaining_count in range(schedule.count_due_updates(added_step_count), 0, -1):
            if not batches:
                self._sample_batches(min(remaining_count, self.replay.max_batch_count))
            schedule.update_count += 1
            batch = batches.popleft()
            if PRIORITY in (outputs := self.learner.update(batch, progress) or {}):
                self.replay.update_priorities(batch[REPLAY_INDEX], outputs[PRIORITY])

    def export_replay(self) -> dict[str, Any]:
        state = {"schedule": self.schedule.state_dict(), "prefetched_batches": list(self.prefetched_batches)}
        return super().export_replay() | state

    def import_replay(self, state: dict[str, Any], continues: bool = True) -> None:
        if RING in state:  # the fused iteration stored it
            for fragment in iterate_stored_fragments(state, self._settings.buffer_size):
                self.replay.add(fragment)
        else:
            super().import_replay(state, continues)
        if not continues:
            self.schedule.step_count = min(self.replay.transition_count, self._settings.learning_starts)
        elif counts := state.get("schedule"):  # in format version 1, a plugin's replay had its own
            self.schedule.load_state_dict(counts)
            for batch in state.get("prefetched_batches", ()):
                self.prefetched_batches.append({name: array.copy() for name, array in batch.items()})

    def _learn_from_fragment(self, fragment: Fragment, gradients: Gradients | None, progress: float) -> None:
        # Fragments must end where the prefetched batches do, and may end anywhere else. Publishing only there keeps
        # results independent of fragment boundaries.
        is_boundary = self.schedule.count_due_updates(fragment.step_count) >= len(self.prefetched_batches)
        self.normaliser.update_statistics(fragment, publish=is_boundary)
        self.replay.add(fragment)
        self.schedule.step_count += fragment.step_count
        self.run_due_updates(0, progress)
        if self._should_prefetch and self.schedule.update_count and not self.prefetched_batches:
            self._prefetch_batches()

    def _prefetch_batches(self) -> None:
        round_steps = self._config.round_steps
        round_count = min(self._settings.draw_ahead * self.replay.transition_count // round_steps, _MAX_PREFETCH_ROUNDS)
        updates_per_round = round_steps * self._settings.updates_per_step
        if (count := min(int(round_count * updates_per_round), self.replay.max_batch_count)) > updates_per_round:
            self._sample_batches(count)

    def _sample_batches(self, count: int) -> None:
        progress = self._config.train.progress(self.schedule.step_count)
        self.prefetched_batches += self.replay.sample_batches(count, progress)
