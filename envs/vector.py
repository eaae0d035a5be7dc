"""The base of the batches that step all their environments in one call."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.batch import EnvBatch, Mask
from noisyrl.envs.calls import EnvCall, apply_call
from noisyrl.envs.spaces import Spaces


class VectorBatch(EnvBatch):
    """Keeps the return and the length of each game, with no loop over environments."""

    def __init__(self, spaces: Spaces, size: int) -> None:
        super().__init__(spaces, size)
        self._returns, self._start_steps = np.zeros(size), np.zeros(size, np.int64)
        self._step_count = 0
        self._layers: list[Any] = []  # outermost first; empty if calls cannot reach the environments
        self._calls: list[EnvCall] = []

    def call_envs(self, call: EnvCall) -> list[Any]:
        if not self._layers:
            return super().call_envs(call)
        results = apply_call(self._layers, call)
        self._calls.append(copy.deepcopy(call))
        return results

    def _repeat_calls(self, state: dict[str, Any]) -> None:
        for call in state.get("calls", ()):
            self.call_envs(EnvCall(*call))

    def _record_rewards(self, reward: NDArray[Any], raw_reward: NDArray[Any]) -> None:
        """Begins the result of a step."""
        if self.result.may_have_flags:
            self._clear_flags()
        self._step_count += 1
        self.result.reward[:] = reward
        self._returns += raw_reward

    def _find_capped_games(self, step_cap: int) -> Mask:
        return self._start_steps <= self._step_count - step_cap

    def _record_ends(self, terminated: Mask, truncated: Mask, is_game_over: Mask, is_active: Mask | None) -> None:
        """Sets the flags of the episodes that end, and reports and restarts the statistics of the games."""
        result = self.result
        result.terminated[:], result.truncated[:], result.is_game_over[:] = terminated, truncated, is_game_over
        np.logical_or(terminated, truncated, result.is_first)
        result.may_have_flags = True
        if is_active is not None:
            self._flags &= is_active
        result.game_return[:] = self._returns
        np.subtract(self._step_count, self._start_steps, result.game_length)
        if self._info is not None:
            for key, values in self._info.finish_games(result.is_game_over.nonzero()[0]).items():
                result.game_info[key][result.is_game_over] = values
        self._reset_statistics(is_game_over)

    def _reset_statistics(self, is_selected: Mask | slice = np.s_[:]) -> None:
        self._returns[is_selected], self._start_steps[is_selected] = 0, self._step_count
        if self._info is not None:
            self._info.discard_games(is_selected)
