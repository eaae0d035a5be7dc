"""Records the raw return and length of a game, including the steps and rewards that outer wrappers hide."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from noisyrl.envs.validation import MAX_REWARD, NUMBER_TYPES, SEQUENCE_TYPES, as_scalar_reward
from noisyrl.envs.wrappers import Env


class EpisodeSummary(NamedTuple):
    score: float
    length: int


class RewardSum:
    """Sums the rewards of one environment or wrapper. It is NaN once any of them is not a number.

    It replaces that object's `step` method, so that outer wrappers keep their reference to the original object.
    """

    def __init__(self, env: Env) -> None:
        self.total = 0.0
        self._step = env.step
        env.step = self.record_step  # type: ignore[method-assign]

    def record_step(self, action: Any) -> Any:
        result = self._step(action)
        self._add_reward(result)
        return result

    def _add_reward(self, result: Any) -> None:
        reward = as_scalar_reward(result[1]) if isinstance(result, SEQUENCE_TYPES) and len(result) == 5 else None
        self.total += math.nan if reward is None else reward


class EpisodeRecorder(RewardSum):
    """A game is over when a reset reaches `env`. The reset after a lost life does not.

    The score is from `env`, or else from the first of `outer_wrappers`, innermost first, whose rewards are numbers.
    """

    def __init__(self, env: Env, outer_wrappers: Sequence[Env], step_cap: int | None) -> None:
        super().__init__(env)
        self.length = 0
        self._sums = [self, *map(RewardSum, outer_wrappers)]
        self._step_cap = step_cap
        self._finished: EpisodeSummary | None = None
        self._is_inside_call = False  # an environment's own reset() may call its step(), or the reverse
        self._reset = env.reset
        env.reset = self.record_reset  # type: ignore[method-assign]

    def record_step(self, action: Any) -> Any:
        if self._is_inside_call:
            return self._step(action)
        self._is_inside_call = True
        try:
            result = self._step(action)
        finally:
            self._is_inside_call = False
        self.length += 1
        reward: Any = result[1] if type(result) is tuple and len(result) == 5 else None
        if type(reward) in NUMBER_TYPES and -MAX_REWARD <= (number := float(reward)) <= MAX_REWARD:
            self.total += number
        else:
            self._add_reward(result)
        if self._step_cap and self.length >= self._step_cap and isinstance(result, SEQUENCE_TYPES):
            return *result[:3], True, *result[4:]
        return result

    def record_reset(self, *arguments: Any, **options: Any) -> Any:
        if self._is_inside_call:
            return self._reset(*arguments, **options)
        if self.length and self._finished is None:
            self._finished = EpisodeSummary(self.score, self.length)
        self.load_state_dict({"length": 0, "totals": [0.0] * len(self._sums)})
        self._is_inside_call = True
        try:
            return self._reset(*arguments, **options)
        finally:
            self._is_inside_call = False

    @property
    def score(self) -> float:
        return next((reward_sum.total for reward_sum in self._sums if not math.isnan(reward_sum.total)), math.nan)

    def pop_finished_game(self) -> EpisodeSummary | None:
        game, self._finished = self._finished, None
        return game

    def state_dict(self) -> dict[str, Any]:
        return {"length": self.length, "totals": [reward_sum.total for reward_sum in self._sums]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.length = state["length"]
        for reward_sum, total in zip(self._sums, state["totals"], strict=True):
            reward_sum.total = total


def find_recorder(layers: Sequence[Env]) -> EpisodeRecorder:
    owners = (getattr(layer.reset, "__self__", None) for layer in layers)
    return next(owner for owner in owners if isinstance(owner, EpisodeRecorder))
