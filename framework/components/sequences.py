"""Gathers consecutive steps from a replay's storage, for a recurrent network."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.observations import Arrays
from noisyrl.framework.components.storage import HostStorage, Indices
from noisyrl.framework.data import BURN_IN, LAST_ROW, NEXT_OBS, OBS, REPLAY_INDEX, Fragment
from noisyrl.framework.networks.recurrent import STATE

_GAP = "memory/gap"  # how many steps earlier the previous step of the same stream was stored, or 0 if it has none


class SequenceReader:
    """A sequence ends at a sampled row, and reaches back across episodes, so every step is trained equally often.

    Where a stream has no usable earlier step, the next one is repeated. "ended" marks each step that the next row of
    its sequence does not follow from, so no state or return is carried across it.
    """

    def __init__(self, storage: HostStorage, length: int, burn_in_steps: int, n_step: int) -> None:
        self._storage, self.length, self._burn_in_steps, self._n_step = storage, length, burn_in_steps, n_step
        self.newest_steps: dict[int, int] = {}  # by stream

    def link_fragment(self, fragment: Fragment) -> Fragment:
        """Call it just before the storage adds the result."""
        env_count, first_step = len(fragment.streams), self._storage.step_count
        gaps = np.full(fragment.rewards.shape, env_count)
        for env_index, stream in enumerate(fragment.streams):
            step = first_step + env_index
            gaps[0, env_index] = step - self.newest_steps.get(stream, step)
            self.newest_steps[stream] = step + fragment.step_count - env_count
        return replace(fragment, extras=fragment.extras | {_GAP: gaps})

    def gather(self, last_rows: Indices, sequence_extras: Arrays) -> Arrays:
        """Maps [batches, sequences] to arrays [batches, length * sequences, ...], and the burn-in steps."""
        rows, start = self._find_rows(last_rows), self._burn_in_steps
        steps, ended = self._storage.gather(rows, n_step=1), np.ones(rows.shape, bool)
        ended[:, :-1] = self._storage.get_next_rows(rows[:, :-1]) != rows[:, 1:]
        steps["ended"] = ended
        del steps[_GAP]
        trained = {name: array[:, start:] for name, array in steps.items()}
        trained |= {name: array[:, None].repeat(self.length, 1) for name, array in sequence_extras.items()}
        if REPLAY_INDEX in trained:
            trained[REPLAY_INDEX] = rows[:, start:]
        batches = {name: array.reshape(len(rows), -1, *array.shape[3:]) for name, array in trained.items()}
        if self._n_step > 1:
            batches |= self._sum_rewards(batches, last_rows.shape[1])
        burn_in_names = [name for name in steps if name.startswith(OBS)] + [STATE, "ended"] if start else []
        return batches | {BURN_IN + name: steps[name][:, :start] for name in burn_in_names}

    def _find_rows(self, last_rows: Indices) -> Indices:
        """Returns [batches, time, sequences]."""
        storage, gaps, newest_step = self._storage, self._storage.get_extra(_GAP), self._storage.step_count - 1
        ages, history = (newest_step - last_rows) % storage.capacity, [last_rows]
        cursor, may_be_unusable = last_rows, storage.is_stacked or storage.has_reset_steps
        for _ in range(self._burn_in_steps + self.length - 1):
            earlier_ages = ages + gaps.take(cursor)
            ages = np.where(earlier_ages < len(storage), earlier_ages, ages)
            cursor = (newest_step - ages) % storage.capacity
            history.append(
                np.where(storage.find_unusable_rows(cursor), history[-1], cursor) if may_be_unusable else cursor
            )
        return np.stack(history[::-1], 1)

    def _sum_rewards(self, batches: Arrays, sequence_count: int) -> Arrays:
        """Returns the n-step transitions. One that reaches the end of its sequence is shorter."""
        batch_indices: NDArray[Any] = np.arange(len(batches["reward"]))[:, None]
        reward, discount = batches["reward"], batches["discount"]
        last = np.broadcast_to(np.arange(reward.shape[1]), reward.shape)
        for _ in range(self._n_step - 1):
            continues = ~batches["ended"][batch_indices, last]
            last = last + continues * sequence_count
            reward = reward + continues * discount * batches["reward"][batch_indices, last]
            discount = np.where(continues, discount * batches["discount"][batch_indices, last], discount)
        summed = {name: array[batch_indices, last] for name, array in batches.items() if name.startswith(NEXT_OBS)}
        return summed | {"reward": reward, "discount": discount, LAST_ROW: last}
