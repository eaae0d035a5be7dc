"""Stores a replay's transitions in a ring buffer, with each observation held once."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.observations import Arrays, ObservationCodec
from noisyrl.framework.data import NEXT_OBS, OBS, Fragment

Indices = NDArray[np.int64]

_OVERWRITTEN = -1
_LINKS = ("next", "previous")
_IS_RESET_STEP = "is_reset_step"  # a transition field, from the first fragment that has `is_valid`
_ROWS_PER_COPY = 4096


class HostStorage:
    """Each row holds an observation and the step taken from it, and links to the row of the next observation.

    Those links lead only to newer rows, and the ring overwrites the oldest, so they never lead to unrelated data. An
    observation that no step starts from (an episode's last, or a stream's newest) lives in a *tail* row after the
    ring. A tail has reward 0, discount 1 and a link to itself, so an n-step sum stops there.

    For frame stacks, a row also links to the previous one of its episode: to itself at the start, and to
    `_OVERWRITTEN` once that row is overwritten.
    """

    def __init__(self, codec: ObservationCodec, capacity: int, gamma: float) -> None:
        self.capacity = capacity
        self.step_count = 0
        self.is_stacked, self.has_reset_steps = bool(codec.stacked_parts), False
        self._codec, self._gamma = codec, gamma
        rows = capacity + capacity // 64 + 64  # memory that is never written is not committed
        self._observations = codec.allocate(rows)
        self._actions_and_extras: Arrays = {}
        self._transition_fields: Arrays = {"reward": np.zeros(rows, np.float32), "discount": np.zeros(rows, np.float32)}
        self._transition_fields |= {link: np.zeros(rows, np.int64) for link in _LINKS[: 1 + self.is_stacked]}
        self._end_of_tails = capacity
        self._free_tails: list[int] = []
        self._final_tails: deque[tuple[int, int]] = deque()  # the step that links to it, and the tail
        self._heads: dict[int, list[int]] = {}  # per stream: the tail of its newest observation, and its newest row
        # The same as arrays, for the streams of the latest fragment. They are ahead of `_heads`.
        self._open_streams: tuple[int, ...] = ()
        self._open_tails = self._open_newest = np.zeros(0, np.int64)
        self._do_all_continue = False  # no episode ended in that fragment

    def __len__(self) -> int:
        return min(self.step_count, self.capacity)

    @staticmethod
    def count_row_bytes(codec: ObservationCodec) -> int:
        return sum(array.nbytes for array in codec.allocate(1).values()) + 24

    def add(self, fragment: Fragment) -> None:
        length, env_count = fragment.rewards.shape
        start, count = self.step_count % self.capacity, length * env_count
        rows = np.arange(start, start + count)
        span: slice | Indices = slice(start, start + count)  # several times faster to write than a list of rows
        if start + count > self.capacity:
            span = rows = rows % self.capacity
        if (previous := self._transition_fields.get("previous")) is not None:
            previous[self._transition_fields["next"][rows[max(0, self.capacity - self.step_count) :]]] = _OVERWRITTEN
        heads = self._link_streams(fragment.streams, rows[:env_count], rows[-env_count:])
        next_rows = self._transition_fields["next"]
        for name, array in fragment.observations.items():
            self._observations[name][span] = array[:-1].reshape(count, *array.shape[2:])
            self._observations[name][heads] = array[-1]
        for name, extra in (("action", fragment.actions), *fragment.extras.items()):
            if name not in self._actions_and_extras:
                self._actions_and_extras[name] = np.zeros((self.capacity, *extra.shape[2:]), extra.dtype)
            self._actions_and_extras[name][span] = extra.reshape(count, *extra.shape[2:])
        self._transition_fields["reward"][span] = fragment.rewards.ravel()
        self._transition_fields["discount"][span] = self._gamma
        if fragment.is_valid is not None or self.has_reset_steps:
            self._get_reset_flags()[span] = fragment.is_valid is not None and ~fragment.is_valid.ravel()
        next_rows[span] = heads if length == 1 else np.concatenate([rows[env_count:], heads])
        if previous is not None:
            previous[rows[:env_count]] = np.where(previous[heads] == heads, rows[:env_count], previous[heads])
            previous[next_rows[span]] = rows
        first_step, self.step_count = self.step_count, self.step_count + count
        self._do_all_continue = not fragment.final_observations
        if fragment.final_observations:
            offsets = (fragment.terminated | fragment.truncated).ravel().nonzero()[0]
            self._end_episodes(first_step + offsets, fragment.final_observations, fragment.terminated.take(offsets))

    def get_next_rows(self, rows: Indices) -> Indices:
        return self._transition_fields["next"].take(rows)

    def get_extra(self, name: str) -> NDArray[Any]:
        return self._actions_and_extras[name]

    def find_unusable_rows(self, rows: Indices) -> NDArray[np.bool_]:
        """Returns which of `rows` are reset steps, or have incomplete stacks."""
        if not self.has_reset_steps:
            return self.find_incomplete_stacks(rows)
        is_reset_step = self._get_reset_flags().take(rows)
        return is_reset_step | self.find_incomplete_stacks(rows) if self.is_stacked else is_reset_step

    def find_incomplete_stacks(self, rows: Indices) -> NDArray[np.bool_]:
        """Returns which of `rows` need a frame that has been overwritten."""
        return (self._get_stack_rows(rows) == _OVERWRITTEN).any(-1)

    def gather(self, rows: Indices, n_step: int) -> Arrays:
        """Returns the n-step transitions from `rows`. One that reaches the newest step of its stream is shorter."""
        rewards, discounts, links = (
            self._transition_fields["reward"],
            self._transition_fields["discount"],
            self._transition_fields["next"],
        )
        reward, discount, next_rows = rewards.take(rows), discounts.take(rows), links.take(rows)
        for _ in range(n_step - 1):
            reward += discount * rewards.take(next_rows)
            discount *= discounts.take(next_rows)
            next_rows = links.take(next_rows)
        batch = {name: array.take(rows, 0) for name, array in self._actions_and_extras.items()}
        batch["reward"], batch["discount"] = reward, discount
        stacked = self._codec.stacked_parts
        for prefix, newest in ((OBS, rows), (NEXT_OBS, next_rows)):
            history = self._get_stack_rows(newest) if stacked else newest
            for name, array in self._observations.items():
                batch[prefix + name] = array.take(history if name in stacked else newest, 0)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Returns views of the rows that have been written."""

        def get_views(arrays: Arrays) -> dict[str, list[NDArray[Any]]]:
            return {
                name: [array[: len(self)], array[self.capacity : self._end_of_tails]] for name, array in arrays.items()
            }

        self._close_streams()
        return {
            "capacity": self.capacity,
            "steps": self.step_count,
            "observations": get_views(self._observations),
            "actions_and_extras": get_views(self._actions_and_extras),
            "transition_fields": get_views(self._transition_fields),
            "free_tails": np.array(self._free_tails, np.int64),
            "final_tails": np.array(self._final_tails, np.int64),
            "heads": [[stream, *head] for stream, head in self._heads.items()],
        }

    def load_state_dict(self, state: dict[str, Any], continues: bool) -> None:
        """Loads the newest steps that fit. Unless the run `continues`, no new step is joined to a stored one."""
        stored_capacity, tails = state["capacity"], len(state["transition_fields"]["next"][1])
        kept_count = min(state["steps"], stored_capacity, self.capacity)
        dropped_count = 0 if stored_capacity == self.capacity else state["steps"] - kept_count
        self.step_count = state["steps"] - dropped_count
        steps = np.arange(state["steps"] - kept_count, state["steps"])
        sources, targets = steps % stored_capacity, (steps - dropped_count) % self.capacity
        row_map = np.full(stored_capacity + tails + 1, _OVERWRITTEN)  # the last entry maps _OVERWRITTEN to itself
        row_map[sources], row_map[stored_capacity:-1] = targets, self.capacity + np.arange(tails)
        self._extend_tails(self.capacity + tails)
        if _IS_RESET_STEP in state["transition_fields"]:
            self._get_reset_flags()
        for arrays, key in (
            (self._observations, "observations"),
            (self._actions_and_extras, "actions_and_extras"),
            (self._transition_fields, "transition_fields"),
        ):
            for name, (body, tail) in state[key].items():
                if name not in arrays:
                    arrays[name] = np.zeros((self.capacity, *body.shape[1:]), body.dtype)
                if name in _LINKS and key == "transition_fields":
                    body, tail = row_map[body], row_map[tail]
                for start in range(0, kept_count, _ROWS_PER_COPY):  # in chunks, so that memory does not double
                    chunk = slice(start, start + _ROWS_PER_COPY)
                    arrays[name][targets[chunk]] = body[sources[chunk]]
                arrays[name][self.capacity : self._end_of_tails] = tail
        discounts = self._transition_fields["discount"]
        discounts[targets] = np.where(discounts[targets] > 0, self._gamma, 0)
        self._free_tails = row_map[state["free_tails"]].tolist()
        self._final_tails = deque(
            (step - dropped_count, int(row_map[tail])) for step, tail in state["final_tails"].tolist()
        )
        if continues:
            self._heads = {stream: row_map[head].tolist() for stream, *head in state["heads"]}

    def _get_reset_flags(self) -> NDArray[np.bool_]:
        """Allocates the field on first use."""
        if not self.has_reset_steps:
            self.has_reset_steps = True
            self._transition_fields[_IS_RESET_STEP] = np.zeros(len(self._transition_fields["next"]), bool)
        return self._transition_fields[_IS_RESET_STEP]

    def _get_stack_rows(self, rows: Indices) -> Indices:
        """Returns [..., frames]: the rows of each stack, oldest first."""
        history = [rows]
        for _ in range(self._codec.frame_stack - 1):
            history.append(
                np.where(
                    history[-1] == _OVERWRITTEN, _OVERWRITTEN, self._transition_fields["previous"].take(history[-1])
                )
            )
        return np.stack(history[::-1], axis=-1)

    def _link_streams(self, streams: tuple[int, ...], first_rows: Indices, last_rows: Indices) -> Indices:
        """Joins each environment to its stream's previous step, and returns the streams' tails."""
        if streams != self._open_streams:
            self._close_streams()
            # A new stream has no row yet, so its tail is used.
            heads = [self._heads.get(stream) or self._allocate_tails(1).tolist() * 2 for stream in streams]
            self._open_streams, (self._open_tails, self._open_newest) = streams, np.array(heads).T
            self._do_all_continue = False
        tails, newest, next_rows = self._open_tails, self._open_newest, self._transition_fields["next"]
        if self._do_all_continue:
            next_rows[newest] = first_rows
        else:  # a row that links elsewhere has ended an episode, or is overwritten
            links = next_rows[newest]
            next_rows[newest] = np.where((links == tails) & (newest != tails), first_rows, links)
        self._open_newest = last_rows
        return tails

    def _close_streams(self) -> None:
        for stream, *head in zip(
            self._open_streams, self._open_tails.tolist(), self._open_newest.tolist(), strict=True
        ):
            self._heads[stream] = head

    def _end_episodes(self, steps: Indices, finals: Arrays, terminated: NDArray[np.bool_]) -> None:
        fields, oldest_step = self._transition_fields, self.step_count - self.capacity
        while self._final_tails and self._final_tails[0][0] < oldest_step:
            self._free_tails.append(self._final_tails.popleft()[1])
        rows, tails = steps % self.capacity, self._allocate_tails(len(steps))
        self._final_tails.extend(zip(steps.tolist(), tails.tolist(), strict=True))
        if self.is_stacked:
            first_rows = fields["next"][rows]  # of the next episodes
            fields["previous"][first_rows], fields["previous"][tails] = first_rows, rows
        fields["next"][rows] = tails
        fields["discount"][rows[terminated]] = 0
        for name, array in finals.items():
            self._observations[name][tails] = array

    def _allocate_tails(self, count: int) -> Indices:
        if (missing_count := count - len(self._free_tails)) > 0:
            self._free_tails += range(self._end_of_tails, self._end_of_tails + missing_count)
            self._extend_tails(self._end_of_tails + missing_count)
        tails = np.array(self._free_tails[-count:])
        del self._free_tails[-count:]
        self._transition_fields["discount"][tails] = 1
        for link in _LINKS[: 1 + self.is_stacked]:
            self._transition_fields[link][tails] = tails
        return tails

    def _extend_tails(self, end: int) -> None:
        self._end_of_tails = end
        if end > len(self._transition_fields["next"]):
            for array in (*self._observations.values(), *self._transition_fields.values()):
                array.resize((end + (end - self.capacity) // 2, *array.shape[1:]), refcheck=False)
