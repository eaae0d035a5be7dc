"""Chooses the automatic reward scale from the discounted returns so far, without their outliers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.framework.components.outliers import FloatArray, OutlierFilter
from noisyrl.framework.data import Fragment

_MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 16, 256  # in steps of each environment
_CHUNKS_PER_BLOCK = 16
_MIN_OPEN_WEIGHT = 0.01  # a return is complete once later rewards have less weight in it
_MAX_OPEN_LENGTH = 10_000  # bounds the memory of an endless episode with gamma = 1
_SPARSE_ZERO_FRACTION = 0.25
_MIN_GOAL_REWARD = 0.5  # a smaller sparse reward may be a distractor, with the goal not yet found
_MIN_RETURN = 1e-20  # keeps the scale finite in float32


@dataclass
class _History:
    """The recent steps of one collector's environments."""

    # [3 or 4, time, env]: reward, terminated, truncated and any `is_valid` of the steps that are not yet in a block
    pending: list[NDArray[np.float32]]
    pending_length: int
    processed_length: int
    open_returns: NDArray[np.float32]  # [2, time, env]: each incomplete return, and the weight of the next reward in it


class RewardScaler:
    """Steps are processed in blocks that end at fixed step counts, so fragment boundaries have no effect."""

    def __init__(self, gamma: float, max_scaled_return: float) -> None:
        self._gamma, self._max_scaled_return = gamma, max_scaled_return
        self._filter = OutlierFilter.create_empty(1)
        self._histories: dict[tuple[int, ...], _History] = {}
        self._max_return = self._max_reward = 0.0  # magnitudes
        self._is_sparse = False

    def get_scale(self) -> float | None:
        """None until a reward other than 0 has recurred."""
        if not self._max_return:
            return None
        scale = self._max_scaled_return / max(self._max_return, _MIN_RETURN)
        return min(scale, 1.0) if self._is_sparse and self._max_reward < _MIN_GOAL_REWARD else scale

    def add_fragment(self, fragment: Fragment) -> None:
        if (history := self._histories.get(fragment.streams)) is None:
            open_returns = np.zeros((2, 0, len(fragment.streams)), np.float32)
            history = self._histories[fragment.streams] = _History([], 0, 0, open_returns)
        fields = [fragment.rewards, fragment.terminated, fragment.truncated, fragment.is_valid]
        history.pending.append(np.array(fields[:3] if fragment.is_valid is None else fields, np.float32))
        history.pending_length += len(fragment.rewards)
        # Short blocks at first, while the scale still changes quickly.
        while history.pending_length >= (
            length := min(max(history.processed_length // 8, _MIN_BLOCK_LENGTH), _MAX_BLOCK_LENGTH)
        ):
            pending = np.concatenate(history.pending, 1)
            self._process_block(history, *pending[:, :length].astype(float))
            history.pending = [pending[:, length:]]
            history.pending_length -= length
            history.processed_length += length

    def state_dict(self) -> dict[str, Any]:
        histories = [
            {"streams": streams} | vars(replace(history, pending=[np.concatenate(history.pending, 1)]))
            for streams, history in self._histories.items()
        ]
        return {
            "filter": self._filter,
            "histories": histories,
            "max_return": self._max_return,
            "max_reward": self._max_reward,
            "is_sparse": self._is_sparse,
        }

    def load_state_dict(self, state: dict[str, Any], continues: bool) -> None:
        self._filter = OutlierFilter(np.array(state["filter"][0]), state["filter"][1])
        self._max_return, self._max_reward = state["max_return"], state["max_reward"]
        self._is_sparse = state["is_sparse"]
        self._histories = {
            tuple(stored["streams"]): _History(
                [np.array(steps) for steps in stored["pending"]],
                stored["pending_length"],
                stored["processed_length"],
                np.array(stored["open_returns"]),
            )
            for stored in (state["histories"] if continues else ())
        }

    def _process_block(
        self, history: _History, rewards: FloatArray, terminated: Any, truncated: Any, is_valid: Any = None
    ) -> None:
        """The arrays are [time, env]. A return continues past a time limit, as a bootstrapped value does."""
        length, env_count = rewards.shape
        step_count = rewards.size if is_valid is None else is_valid.sum()
        self._is_sparse |= bool(np.count_nonzero(rewards) <= (1 - _SPARSE_ZERO_FRACTION) * step_count)
        chunk_length = min(history.processed_length + length, _MAX_BLOCK_LENGTH) // _CHUNKS_PER_BLOCK
        self._filter, rewards = self._filter.filter_values(rewards.reshape(1, -1), chunk_length * env_count, margin=0)
        rewards, discounts = rewards.reshape(length, env_count), self._gamma * (1 - terminated)
        if is_valid is not None:  # a return passes through a reset step unchanged
            rewards, discounts = rewards * is_valid, np.where(is_valid, discounts, 1.0)
        self._max_reward = max(self._max_reward, float(np.abs(rewards).max()))

        returns, weights = _compute_returns(rewards, discounts)
        open_returns, open_weights = history.open_returns
        returns = np.concatenate([open_returns + open_weights * returns[0], returns])
        weights = np.concatenate([open_weights * weights[0], weights])
        open_length = min(int(np.count_nonzero(weights.max(1) >= _MIN_OPEN_WEIGHT)), _MAX_OPEN_LENGTH)
        history.open_returns = np.array([returns, weights], np.float32)[:, len(returns) - open_length :]
        self._max_return = max(self._max_return, self._max_reward, float(np.abs(returns).max()))

        # A time limit that interrupts a constant positive reward hides a value of reward / (1 - gamma).
        is_interrupted = (truncated > terminated)[1:] & (rewards[1:] == rewards[:-1])
        if self._gamma < 1 and is_interrupted.any():
            self._max_return = max(self._max_return, float(rewards[1:][is_interrupted].max()) / (1 - self._gamma))


def _compute_returns(rewards: FloatArray, discounts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The discounted return from each step to the last, and the weight of the following reward in it. [time, env]."""
    returns, weights, span = rewards.copy(), discounts.copy(), 1
    while span < len(returns):  # each pass doubles the number of steps summed
        returns[:-span] += weights[:-span] * returns[span:]
        weights[:-span] = weights[:-span] * weights[span:]
        span *= 2
    return returns, weights
