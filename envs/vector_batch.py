"""Steps a Gymnasium vector environment, in any autoreset mode."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

from noisyrl.envs.attributes import AttributeTracker, compress_json, decompress_json, warn_of_unrestored_state
from noisyrl.envs.batch import Mask, StepResult
from noisyrl.envs.envpool_env import PoolEnv
from noisyrl.envs.info import InfoAccumulator
from noisyrl.envs.masks import MASK, METHOD_MASK
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.validation import (
    RESET_FIELDS,
    STEP_FIELDS,
    InvalidEnvOutput,
    InvalidValue,
    convert_flags,
    convert_rewards,
    describe_env_error,
    unpack_result,
)
from noisyrl.envs.vector import VectorBatch
from noisyrl.envs.vector_layers import (
    RawRewardRecorder,
    Vector,
    has_known_partial_reset,
    has_reset_steps,
    keeps_pending_resets,
    read_autoreset_mode,
    seed_spaces,
    supports_partial_reset,
)
from noisyrl.envs.wrappers import list_layers

_ALL = np.s_[:]
_MAX_SEED = 2**30  # an environment's index is added to it, and some simulators need an int32


class VectorEnvBatch(VectorBatch):
    """Validates and copies everything that `envs` returns. `task` is the layer whose rewards make up the scores.

    An ended episode restarts by same-step autoreset, or else by a partial reset, or else in a reset step. Without a
    partial reset, an environment that reaches `step_cap` is *suspended*: its steps are ignored until every active
    environment is suspended, and then all are reset.
    """

    def __init__(self, envs: Vector, task: Vector, spaces: Spaces, step_cap: int | None = None) -> None:
        size = envs.num_envs
        super().__init__(spaces, size)
        self.envs, self._layers = envs, list_layers(envs)
        self.on_episode_end: Callable[[Mask], None] | None = None  # called while the final states still exist
        self._codec, self._actions, self._step_cap = spaces.observations, spaces.actions, step_cap
        self._mode, self._can_reset_some = read_autoreset_mode(envs), supports_partial_reset(self._layers)
        self._should_verify_reset = not has_known_partial_reset(envs.unwrapped)
        self._raw_rewards = None if task is envs else RawRewardRecorder(task)
        self._is_resetting, self._is_suspended = np.zeros((2, size), bool)  # in the next step
        self._may_skip_steps = False  # false if both are empty
        self._has_reset_steps = has_reset_steps(self._layers)
        if self._has_reset_steps:
            self.result.is_valid = np.ones(size, bool)
        self._tracker: AttributeTracker | None = None

    def reset(self, seed: np.random.SeedSequence) -> None:
        self._seed, self._generation = seed, 0
        if self._tracker is None:
            seed_spaces(self._layers, int(seed.generate_state(1)[0]))
        self._reset_all()
        if self._tracker is None:
            self._track_attributes()

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        if self._may_skip_steps and self._are_all_suspended(is_active):
            return self._resume_suspended_envs(is_active)
        try:
            self._step_envs(self._actions.decode_batch(actions), is_active)
        except (TypeError, ValueError, SystemExit):
            with _report_errors("step", STEP_FIELDS):
                raise
        return self.result

    def will_skip_step(self, env_index: int) -> bool:
        """Whether the next step of that environment belongs to no episode."""
        return bool(self._is_resetting[env_index] or self._is_suspended[env_index])

    def state_dict(self) -> dict[str, Any]:
        assert self._tracker is not None
        info = [self._info.get_totals(env_index) for env_index in range(self.envs.num_envs)] if self._info else []
        return {
            "generation": self._generation,
            "layers": compress_json({"attributes": self._tracker.state_dict(None), "info": info}),
            "observations": self.result.observation,
            "returns": self._returns,
            "lengths": self._step_count - self._start_steps,
            "is_resetting": self._is_resetting,
            "calls": self._calls,
        }

    def restore(self, state: dict[str, Any]) -> Mask:
        """Episodes continue if the attributes of the layers hold all their state. Otherwise all restart."""
        assert self._tracker is not None
        self._repeat_calls(state)
        self._generation, is_restored = state.get("generation", 0), False
        if "layers" in state and len(state["returns"]) == self.envs.num_envs:
            saved = decompress_json(state["layers"])
            is_complete = self._is_core_tracked and self._tracker.can_restore_without_replay(saved["attributes"])
            warn_of_unrestored_state(unrestored := self._tracker.load_state_dict(saved["attributes"]))
            is_restored = is_complete and not unrestored
        if is_restored:
            for name, array in self.result.observation.items():
                array[:] = state["observations"][name]
            self._returns[:], self._start_steps[:] = state["returns"], self._step_count - state["lengths"]
            self._is_resetting[:], self._may_skip_steps = state["is_resetting"], True
            for env_index, totals in enumerate(saved["info"]):
                if self._info is not None:
                    self._info.set_totals(env_index, totals)
        else:
            self._generation += 1
            self._reset_all()
        return np.full(self.envs.num_envs, not is_restored)

    def close(self) -> None:
        self.envs.close()

    def _step_envs(self, actions: Any, is_active: Mask | None) -> None:
        result, size = self.result, len(self._is_suspended)
        if self._device is not None:
            torch = sys.modules["torch"]
            actions = torch.utils._pytree.tree_map(partial(torch.as_tensor, device=self._device), actions)
        output = self.envs.step(actions)
        if type(output) is not tuple or len(output) != 5 or type(output[4]) is not dict:
            output = unpack_result(output, "step", STEP_FIELDS)
        observation, reward, terminated, truncated, info = output
        reward = convert_rewards(reward, size)
        terminated, truncated = (
            convert_flags(terminated, "terminated", size),
            convert_flags(truncated, "truncated", size),
        )
        has_ended, is_same_step = terminated | truncated, self._mode is AutoresetMode.SAME_STEP
        self._codec.write_rows(result.observation, _ALL, observation, info, False if is_same_step else has_ended)
        if self._has_reset_steps and result.may_have_flags:
            result.is_valid.fill(True)  # type: ignore[union-attr]
        self._record_rewards(reward, reward if self._raw_rewards is None else self._raw_rewards.pop_total(reward))
        is_skipped = self._discard_skipped_steps(has_ended) if self._may_skip_steps else None
        if self._info is not None:
            self._add_info(self._info, info, has_ended, is_skipped)
        is_over = has_ended | self._find_capped_games(self._step_cap) if self._step_cap else has_ended
        if is_skipped is None and not np.count_nonzero(is_over):
            return

        for name, array in result.final_observation.items():
            array[:] = result.observation[name]
        if is_same_step and has_ended.any():
            self._read_final_observations(info, has_ended.nonzero()[0])
        elif "final_obs" in info and not is_same_step:
            raise InvalidValue(
                f"info has 'final_obs', as in SAME_STEP mode, but the autoreset_mode is {self._mode.name}."
            )
        is_capped = is_over & ~has_ended
        if is_skipped is not None:
            is_counted = ~is_skipped
            terminated, truncated, is_over = terminated & is_counted, truncated & is_counted, is_over & is_counted
        self._record_ends(terminated, truncated | is_capped, is_over, is_active)
        if is_skipped is not None:
            self._flag_skipped_steps(is_skipped if is_active is None else is_skipped & is_active)
        if self.on_episode_end is not None:
            self.on_episode_end(is_capped if is_same_step else is_over)
        self._restart_episodes(has_ended, is_capped)

    def _discard_skipped_steps(self, has_ended: Mask) -> Mask:
        if (is_unexpected := has_ended & self._is_resetting).any():
            problem = "The step after an episode's end has terminated or truncated set; expected a reset in that step"
            raise InvalidValue(f"{problem}, as the autoreset_mode is NEXT_STEP.", int(is_unexpected.argmax()))
        is_skipped = self._is_resetting | self._is_suspended
        self.result.reward[is_skipped] = 0
        self._reset_statistics(is_skipped)
        return is_skipped

    def _flag_skipped_steps(self, is_skipped: Mask) -> None:
        result = self.result
        result.truncated |= is_skipped
        result.is_first |= is_skipped
        if result.is_valid is not None:
            np.logical_not(is_skipped, result.is_valid)

    def _restart_episodes(self, has_ended: Mask, is_capped: Mask) -> None:
        if self._can_reset_some:
            is_selected = is_capped if self._mode is AutoresetMode.SAME_STEP else has_ended | is_capped
            if is_selected.any():
                self._reset_some(is_selected)
            self._may_skip_steps = False
        else:
            self._is_resetting = has_ended & self._has_reset_steps
            self._is_suspended |= is_capped
            self._may_skip_steps = bool(np.count_nonzero(self._is_resetting) or np.count_nonzero(self._is_suspended))

    def _read_final_observations(self, info: Mapping[str, Any], rows: NDArray[np.intp]) -> None:
        finals, final_info = info.get("final_obs"), _get_final_info(info)
        if finals is None:
            raise InvalidValue("info has no 'final_obs'; expected it at an episode's end in SAME_STEP mode.", rows[0])
        if isinstance(finals, np.ndarray) and finals.dtype.hasobject:  # as in Gymnasium, one observation per item
            finals = _stack_members(finals[rows].tolist(), rows, len(finals))
        masks = {key: value for key, value in final_info.items() if key.removeprefix("_") in (MASK, METHOD_MASK)}
        self._codec.write_rows(self.result.final_observation, rows, finals, masks, True)

    def _add_info(
        self, accumulator: InfoAccumulator, info: Mapping[str, Any], has_ended: Mask, is_skipped: Mask | None
    ) -> None:
        is_counted = np.ones_like(has_ended) if is_skipped is None else ~is_skipped
        if self._mode is not AutoresetMode.SAME_STEP or "final_info" not in info:
            accumulator.add_steps(info, is_counted)
            return
        # For an ended episode, `info` has what its reset returned, and what outer wrappers added to its last step.
        step_info = {key: value for key, value in info.items() if not str(key).lstrip("_").startswith("final_")}
        final_info = _get_final_info(info)
        added = {key: value for key, value in step_info.items() if key not in self._reset_keys}
        accumulator.add_steps(step_info, is_counted & ~has_ended)
        accumulator.add_steps(added | final_info, is_counted & has_ended)

    def _reset_all(self) -> None:
        seed = int(self._seed.generate_state(self._generation + 1)[-1]) % _MAX_SEED
        with _report_errors("reset", RESET_FIELDS):
            observation, info = unpack_result(self.envs.reset(seed=seed), "reset", RESET_FIELDS)
            self._codec.write_rows(self.result.observation, _ALL, observation, info)
        self._reset_keys, self._device = set(info), _find_tensor_device(observation)
        self._reset_statistics()
        self._is_suspended.fill(False)
        self._is_resetting &= keeps_pending_resets(self.envs.unwrapped)

    def _reset_some(self, is_selected: Mask) -> None:
        with _report_errors("reset", RESET_FIELDS):
            output = self.envs.reset(options={"reset_mask": is_selected.copy()})
            observation, info = unpack_result(output, "reset", RESET_FIELDS)
            self._codec.write_rows(self.result.observation, is_selected.nonzero()[0], observation, info)
            if self._should_verify_reset and not is_selected.all():
                self._should_verify_reset = False
                self._require_unchanged(observation, np.flatnonzero(~is_selected))

    def _require_unchanged(self, observation: Any, rows: NDArray[np.intp]) -> None:
        arrays = self._codec.allocate(self.envs.num_envs)
        self._codec.write_rows(arrays, rows, observation, {}, True)
        if any((arrays[name][rows] != self.result.observation[name][rows]).any() for name in self._codec.leaves):
            raise InvalidValue(
                "reset(options={'reset_mask': mask}) changed the observation of an environment outside the mask; "
                "expected it to reset only those in the mask, and to return the current observations of all."
            )

    def _are_all_suspended(self, is_active: Mask | None) -> bool:
        return bool(
            self._step_cap and (self._is_suspended if is_active is None else self._is_suspended[is_active]).all()
        )

    def _resume_suspended_envs(self, is_active: Mask | None) -> StepResult[NDArray[Any]]:
        self._generation += 1
        self._reset_all()
        self._clear_flags()
        self.result.reward.fill(0)
        self._flag_skipped_steps(np.ones_like(self._is_suspended) if is_active is None else is_active)
        self.result.may_have_flags = True
        return self.result

    def _track_attributes(self) -> None:
        """The state of an environment in another process or in native code is out of reach."""
        core = self.envs.unwrapped
        self._is_core_tracked = not isinstance(core, AsyncVectorEnv | PoolEnv)
        self._tracker = AttributeTracker(self._layers if self._is_core_tracked else self._layers[:-1])
        if isinstance(core, SyncVectorEnv) and self._tracker.has_opaque_state:
            self._tracker, self._is_core_tracked = AttributeTracker(self._layers[:-1]), False


@contextmanager
def _report_errors(method: str, fields: tuple[str, ...]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, SystemExit) as error:
        if (problem := describe_env_error(error, method, fields)) is None:
            raise
        source = "the vector environment" if (row := getattr(error, "row", None)) is None else f"environment {row}"
        raise InvalidEnvOutput(f"{problem} That was {source}, in {method}().") from None


def _get_final_info(info: Mapping[str, Any]) -> dict[str, Any]:
    final_info = info.get("final_info", {})
    if not isinstance(final_info, Mapping):
        raise InvalidValue(f"info['final_info'] is a {type(final_info).__name__}; expected a dict of arrays.")
    return dict(final_info)


def _stack_members(items: list[Any], rows: NDArray[np.intp], env_count: int) -> Any:
    """Returns the structure of one observation, with arrays [env, ...] that hold `items` in `rows`."""
    if isinstance(first := items[0], Mapping):
        return {key: _stack_members([item[key] for item in items], rows, env_count) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack_members(list(members), rows, env_count) for members in zip(*items, strict=True))
    stacked = np.asarray(items)
    array = np.zeros((env_count, *stacked.shape[1:]), stacked.dtype)
    array[rows] = stacked
    return array


def _find_tensor_device(observation: Any) -> Any:
    """A simulator that returns torch tensors takes them too. Returns None for any other."""
    while isinstance(observation, Mapping | tuple) and observation:
        observation = next(iter(observation.values() if isinstance(observation, Mapping) else observation))
    return observation.device if hasattr(observation, "requires_grad") else None
