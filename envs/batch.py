"""The interface that steps several environments as one, and the result of a step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.calls import EnvCall
from noisyrl.envs.info import InfoAccumulator
from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError

Mask = NDArray[np.bool_]
UNSUPPORTED_CALL = (
    "A callback cannot reach '{}' of environments that are stepped in a graph or in native code. "
    "For a tensor environment, set env.backend=serial."
)


@dataclass(slots=True)
class StepResult[Array]:
    """Preallocated [env, ...] arrays, which each step overwrites.

    An environment is reset in the step that ends its episode. A game is what a score covers: one episode, or several
    if a lost life ends an episode.
    """

    observation: dict[str, Array]  # the input of the next action
    reward: Array
    terminated: Array
    truncated: Array
    is_first: Array  # terminated or truncated, so `observation` starts an episode
    final_observation: dict[str, Array]  # valid where `is_first`
    is_game_over: Array
    game_return: Array  # this field and the next two are valid where `is_game_over`; rewards are raw
    game_length: Array
    game_info: dict[str, Array]  # by the keys of `env.info_keys`
    may_have_flags: bool = False  # False means that every mask is empty, so host code skips the masked work
    # False in a reset step, which only resets its environment. That step has no reward, and is flagged as a truncated
    # episode of its own, so nothing is joined across it. None if the batch has no reset steps.
    is_valid: Array | None = None


class EnvBatch:
    def __init__(self, spaces: Spaces, size: int) -> None:
        self._flags = np.zeros((4, size), bool)
        self.result: StepResult[NDArray[Any]] = StepResult(
            observation=spaces.observations.allocate(size),
            reward=np.zeros(size, np.float32),
            terminated=self._flags[0],
            truncated=self._flags[1],
            is_first=self._flags[2],
            final_observation=spaces.observations.allocate(size),
            is_game_over=self._flags[3],
            game_return=np.zeros(size),
            game_length=np.zeros(size, np.int64),
            game_info={},
        )
        self._info: InfoAccumulator | None = None

    def track_info(self, accumulator: InfoAccumulator) -> None:
        """Fills `game_info` from `accumulator`. Call it before `reset`."""
        self._info = accumulator
        self.result.game_info = {entry.key: np.zeros(len(self.result.reward)) for entry in accumulator.keys}

    def reset(self, seed: np.random.SeedSequence) -> None:
        """Writes `result.observation`."""
        raise NotImplementedError

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        """Returns `result`. An environment that is not active sets no flag, and may or may not be stepped."""
        raise NotImplementedError

    def call_envs(self, call: EnvCall) -> list[Any]:
        """Returns the result of each environment object. A batch that supports this repeats its calls in `restore`."""
        raise UsageError(UNSUPPORTED_CALL.format(call.name))

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, state: dict[str, Any]) -> Mask:
        """Call it after `reset` with the original seed. Returns which environments started a new episode instead."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _clear_flags(self) -> None:
        self._flags.fill(False)
        self.result.may_have_flags = False

    def _flag_episode_end(self, env_index: int, terminated: bool, truncated: bool) -> None:
        result = self.result
        result.terminated[env_index], result.truncated[env_index] = terminated, truncated
        result.is_first[env_index] = result.may_have_flags = True

    def _flag_game_over(self, env_index: int, game_return: float, game_length: int) -> None:
        result = self.result
        result.is_game_over[env_index] = True
        result.game_return[env_index], result.game_length[env_index] = game_return, game_length
        if self._info is not None:
            for key, value in self._info.finish_game(env_index).items():
                result.game_info[key][env_index] = value
