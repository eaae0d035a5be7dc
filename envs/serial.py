"""Steps ordinary Gymnasium environments one after another."""

import copy
import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.attributes import AttributeTracker, compress_json, decompress_json, warn_of_unrestored_state
from noisyrl.envs.batch import EnvBatch, Mask, StepResult
from noisyrl.envs.calls import EnvCall, apply_call
from noisyrl.envs.episode_recorder import find_recorder
from noisyrl.envs.masks import is_allowed
from noisyrl.envs.observations import MASK
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.validation import (
    MAX_REWARD,
    NUMBER_TYPES,
    RESET_FIELDS,
    STEP_FIELDS,
    InvalidEnvOutput,
    InvalidValue,
    convert_flag,
    convert_reward,
    describe_env_error,
    unpack_result,
)
from noisyrl.envs.wrappers import Env, list_layers

MAX_RESTORABLE_LENGTH = 100_000


class SerialBatch(EnvBatch):
    """Validates everything that the environments return.

    Many environments pickle without error and lose their state. So `restore` replays the actions of the current game,
    and loads the state that persists across games from the attributes of the environment and its wrappers.
    """

    def __init__(self, make_env: Callable[[int], Env], spaces: Spaces, size: int) -> None:
        super().__init__(spaces, size)
        self._spaces, self._env_indices = spaces, range(size)
        with ExitStack() as resources:
            self._envs = [resources.enter_context(make_env(env_index)) for env_index in self._env_indices]
            self._resources = resources.pop_all()
        self._recorders = [find_recorder(list_layers(env)) for env in self._envs]
        self._trackers: list[AttributeTracker] = []
        self._call_count = 0
        # With each environment's game, as its resets before that game, and the step in it.
        self._calls: list[tuple[EnvCall, list[tuple[int, int]]]] = []

    def reset(self, seed: np.random.SeedSequence) -> None:
        size = len(self._envs)
        self._seed_progressions = seed.generate_state(2 * size).reshape(size, 2).tolist()  # start and stride
        self._reset_counts = [0] * size
        self._resets_before_game = [0] * size
        self._attributes_before_game: list[Any] = [None] * size
        self._game_actions: list[list[Any]] = [[] for _ in range(size)]
        for env_index in self._env_indices:
            self._begin_episode(env_index, is_restart=True)
            self._check_observation(env_index)
        if not self._trackers:
            self._trackers = [AttributeTracker(list_layers(env)) for env in self._envs]

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        result, decode, codec = self.result, self._spaces.actions.decode, self._spaces.observations
        if result.may_have_flags:
            self._clear_flags()
        action_list, observations = actions.tolist(), result.observation
        for env_index in self._env_indices if is_active is None else is_active.nonzero()[0].tolist():
            self._game_actions[env_index].append(action_list[env_index])
            try:
                output = self._envs[env_index].step(decode(action_list[env_index]))
                # The usual types pass these cheap tests, and any other is converted or rejected.
                if type(output) is not tuple or len(output) != 5 or type(output[4]) is not dict:
                    output = unpack_result(output, "step", STEP_FIELDS)
                observation, reward, terminated, truncated, info = output
                if type(reward) not in NUMBER_TYPES or not -MAX_REWARD <= float(reward) <= MAX_REWARD:
                    reward = convert_reward(reward)
                if terminated is not False:
                    terminated = convert_flag(terminated, "terminated")
                if truncated is not False:
                    truncated = convert_flag(truncated, "truncated")
                codec.write(observations, env_index, observation, info, terminated or truncated)
            except (TypeError, ValueError, SystemExit) as error:
                self._report_error(error, env_index, "step", STEP_FIELDS)
            result.reward[env_index] = reward
            if self._info is not None:
                self._info.add_step(env_index, info)
            if terminated or truncated:
                self._check_observation(env_index)
                for name, array in observations.items():
                    result.final_observation[name][env_index] = array[env_index]
                self._flag_episode_end(env_index, terminated, truncated)
                self._begin_episode(env_index)
        try:
            codec.check_values(observations)
        except InvalidValue as error:
            self._report_invalid_value(error, error.row or 0)
        self._call_count += 1
        if self._call_count % 4096 == 0:
            for history in self._game_actions:  # bounds the memory of an endless episode
                del history[MAX_RESTORABLE_LENGTH + 1 :]
        return result

    def call_envs(self, call: EnvCall) -> list[Any]:
        results = [result for env in self._envs for result in apply_call(list_layers(env), call)]
        positions = list(zip(self._resets_before_game, map(len, self._game_actions), strict=True))
        self._calls.append((copy.deepcopy(call), positions))
        return results

    def state_dict(self) -> dict[str, Any]:
        instances = [
            {
                "attributes": tracker.state_dict(self._attributes_before_game[env_index]),
                "recorder": self._recorders[env_index].state_dict(),
                "info": self._info.get_totals(env_index) if self._info else {},
            }
            for env_index, tracker in enumerate(self._trackers)
        ]
        action_dtype = self._spaces.actions.allocate().dtype
        return {
            "observations": self.result.observation,
            "seed_progressions": self._seed_progressions,
            "resets": list(self._reset_counts),
            "resets_before_game": list(self._resets_before_game),
            "game_actions": [np.array(history, action_dtype) for history in self._game_actions],
            "scores": [recorder.score for recorder in self._recorders],
            "instances": compress_json(instances),
            "calls": self._calls,
        }

    def restore(self, state: dict[str, Any]) -> Mask:
        if "resets" not in state:  # a vector environment saved it
            return np.ones(len(self._envs), bool)
        self._calls = [(EnvCall(*call), positions) for call, positions in copy.deepcopy(state.get("calls", []))]
        if "instances" in state:
            self._seed_progressions = state["seed_progressions"]
            instances = decompress_json(state["instances"])
            outcomes = [self._restore_instance(index, state, instances[index]) for index in self._env_indices]
        else:  # format version 1 has no attributes
            outcomes = [(self._replay_game(index, state, deque()), []) for index in self._env_indices]
        warn_of_unrestored_state(name for _, names in outcomes for name in names)
        is_restarted = np.array([not is_restored for is_restored, _ in outcomes])
        for env_index in is_restarted.nonzero()[0].tolist():
            self._reset_counts[env_index] = state["resets"][env_index]
            self._begin_episode(env_index, is_restart=True)
        return is_restarted

    def close(self) -> None:
        self._resources.close()

    def _begin_episode(self, env_index: int, is_restart: bool = False) -> None:
        """`is_restart` discards the current game."""
        start, stride = self._seed_progressions[env_index]
        reset_count = self._reset_counts[env_index]
        attributes = self._trackers[env_index].copy_attributes() if self._trackers else None
        self._reset_env(env_index, (start + reset_count * (stride | 1)) % 2**31)
        self._reset_counts[env_index] += 1
        game = self._recorders[env_index].pop_finished_game()
        if is_restart or game is not None:
            self._resets_before_game[env_index], self._attributes_before_game[env_index] = reset_count, attributes
            self._game_actions[env_index] = []
        if not is_restart and game is not None:
            self._flag_game_over(env_index, *game)
        elif is_restart and self._info is not None:
            self._info.set_totals(env_index, {})

    def _reset_env(self, env_index: int, seed: int) -> None:
        try:
            observation, info = unpack_result(self._envs[env_index].reset(seed=seed), "reset", RESET_FIELDS)
            self._spaces.observations.write(self.result.observation, env_index, observation, info)
        except (TypeError, ValueError, SystemExit) as error:
            self._report_error(error, env_index, "reset", RESET_FIELDS)

    def _check_observation(self, env_index: int) -> None:
        row = {name: array[env_index : env_index + 1] for name, array in self.result.observation.items()}
        try:
            self._spaces.observations.check_values(row)
        except InvalidValue as error:
            self._report_invalid_value(error, env_index)

    def _report_invalid_value(self, error: InvalidValue, env_index: int) -> NoReturn:
        self._report_error(error, env_index, "step" if self._game_actions[env_index] else "reset", STEP_FIELDS)

    def _report_error(self, error: BaseException, env_index: int, method: str, fields: tuple[str, ...]) -> NoReturn:
        step = len(self._game_actions[env_index])
        if step > MAX_RESTORABLE_LENGTH:  # the history is truncated
            step = self._recorders[env_index].length
        call = "reset()" if method == "reset" else f"step {step:,} of its episode"
        if (problem := describe_env_error(error, method, fields)) is None:
            raise error
        raise InvalidEnvOutput(f"{problem} That was environment {env_index}, at {call}.") from None

    def _restore_instance(self, index: int, state: dict[str, Any], instance: dict[str, Any]) -> tuple[bool, list[str]]:
        """Returns whether the game continues, and the names of the attributes that could not be restored."""
        tracker, attributes = self._trackers[index], instance["attributes"]
        game_calls = deque[tuple[int, EnvCall]]()
        for call, positions in self._calls:
            if positions[index][0] == state["resets_before_game"][index]:
                game_calls.append((positions[index][1], call))
            else:
                apply_call(list_layers(self._envs[index]), call)
        if state["resets_before_game"][index]:
            tracker.load_state_dict(attributes, before_reset=True)
        is_replayed = self._replay_game(index, state, game_calls)
        self._repeat_calls(index, game_calls, math.inf)
        can_load_game = not is_replayed and tracker.can_restore_without_replay(attributes)
        unrestored = tracker.load_state_dict(attributes)
        if can_load_game and not unrestored:
            for name, array in self.result.observation.items():
                array[index] = state["observations"][name][index]
            self._reset_counts[index] = state["resets"][index]
            self._resets_before_game[index] = state["resets_before_game"][index]
            self._game_actions[index] = state["game_actions"][index].tolist()
            self._recorders[index].load_state_dict(instance["recorder"])
            if self._info is not None:
                self._info.set_totals(index, instance["info"])
            return True, []
        return is_replayed, unrestored

    def _repeat_calls(self, env_index: int, game_calls: deque[tuple[int, EnvCall]], step: float) -> None:
        """Removes and applies the calls up to `step` of the game."""
        while game_calls and game_calls[0][0] <= step:
            apply_call(list_layers(self._envs[env_index]), game_calls.popleft()[1])

    def _replay_game(self, env_index: int, state: dict[str, Any], game_calls: deque[tuple[int, EnvCall]]) -> bool:
        history, observations = state["game_actions"][env_index], self.result.observation
        if len(history) > MAX_RESTORABLE_LENGTH:
            return False
        self._reset_counts[env_index] = state["resets_before_game"][env_index]
        if self._reset_counts[env_index]:
            self._begin_episode(env_index, is_restart=True)
        else:  # `reset` has started the first game
            self._reset_counts[env_index] = 1
        actions, is_active = self._spaces.actions.allocate(len(self._envs)), np.equal(self._env_indices, env_index)
        masked_actions = self._spaces.observations.masked_actions
        for step, action in enumerate(history):
            self._repeat_calls(env_index, game_calls, step)
            actions[env_index] = action
            if masked_actions and not is_allowed(masked_actions, observations[MASK][env_index], action):
                return False  # the trajectory has diverged, and a masked action may crash the environment
            self.step(actions, is_active)
        return (
            self._reset_counts[env_index] == state["resets"][env_index]
            and self._recorders[env_index].score == state["scores"][env_index]
            and all(
                np.array_equal(array[env_index], state["observations"][name][env_index])
                for name, array in observations.items()
            )
        )
