"""Steps a tensor environment on the CPU, as one graph, for code that expects NumPy arrays."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noisyrl.envs.batch import EnvBatch, Mask, StepResult
from noisyrl.envs.info import InfoAccumulator
from noisyrl.envs.observations import Arrays
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.tensor.codec import check_observation_values
from noisyrl.envs.tensor.env import State
from noisyrl.envs.tensor.stepper import TensorStepper
from noisyrl.envs.validation import InvalidEnvOutput, InvalidValue, convert_reward
from noisyrl.framework.engine.random_numbers import use_generator
from noisyrl.framework.engine.routine import Engine, Routine
from noisyrl.framework.seeding import restore_generator, seed_generator

TRACED_ENGINE = Engine("traced", may_fall_back=True)


class TensorBatch(EnvBatch):
    """Validates the values of each step. `result.observation` shares memory with `stepper`."""

    def __init__(self, stepper: TensorStepper, spaces: Spaces, size: int, engine: Engine = TRACED_ENGINE) -> None:
        super().__init__(spaces, size)
        self.stepper = stepper
        self.result.observation = {name: part.numpy() for name, part in stepper.observation.items()}
        self._action_tensor = torch.tensor(spaces.actions.allocate(size))
        self._actions, self._is_over = self._action_tensor.numpy(), stepper.is_first.numpy()
        self._lengths, self._codec = stepper.tensors["length"].numpy(), spaces.observations
        self._outputs: Sequence[Tensor] = ()
        self._generator = torch.Generator()
        label = f"the environment {type(stepper.env).__name__}"
        self._routine = Routine(self._step_tensors, engine, self._generator, label, {"env": stepper.env})

    def track_info(self, accumulator: InfoAccumulator) -> None:
        super().track_info(accumulator)
        self.stepper.track_info(accumulator.keys)

    @property
    def final_state(self) -> State:
        """The state after the last step, before any autoreset."""
        return dict(zip(self.stepper.state, self._outputs[-len(self.stepper.state) :], strict=True))

    def reset(self, seed: np.random.SeedSequence) -> None:
        with use_generator(seed_generator(self._generator, seed)):
            self.stepper.reset()
        self._check_observation(self.result.observation, self._lengths)

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        result = self.result
        self._actions[:] = actions
        self._outputs = reward, game_length, *episode_outputs = self._routine()
        result.reward[:] = reward.numpy()
        if not math.isfinite(np.vdot(result.reward, result.reward)):  # faster than np.isfinite, but may overflow
            self._check_reward(game_length.numpy())
        if result.may_have_flags:
            self._clear_flags()
        if np.count_nonzero(self._is_over):
            for array, tensor in zip(_list_episode_fields(result), episode_outputs, strict=False):
                array[:] = tensor.numpy()
            result.game_length[:] = game_length.numpy()
            result.is_first[:] = result.is_game_over[:] = self._is_over
            if is_active is not None:
                self._flags &= is_active
            result.may_have_flags = True
            self._check_observation(result.final_observation, result.game_length)
        self._check_observation(result.observation, self._lengths)
        return result

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": self.stepper.tensors, "generator": self._generator.get_state()}

    def restore(self, state: dict[str, Any]) -> Mask:
        if not self.stepper.restore(state.get("tensors", {})):
            return np.ones(len(self._actions), bool)
        if "generator" in state:
            restore_generator(self._generator, state["generator"])
        return np.zeros(len(self._actions), bool)

    def close(self) -> None:
        pass

    def _step_tensors(self) -> Sequence[Tensor]:
        result, state = self.stepper.step_with_final_state(self._action_tensor)
        return [
            result.reward,
            result.game_length,
            *_list_episode_fields(result),
            *(state[name] for name in self.stepper.state),
        ]

    def _check_reward(self, lengths: NDArray[Any]) -> None:
        for env_index, reward in enumerate(self.result.reward):
            try:
                convert_reward(reward)
            except InvalidValue as error:
                _report_invalid_value(error, env_index, lengths)

    def _check_observation(self, observation: Arrays, lengths: NDArray[Any]) -> None:
        try:
            check_observation_values(self._codec, observation)
        except InvalidValue as error:
            _report_invalid_value(error, error.row or 0, lengths)


def _report_invalid_value(error: InvalidValue, env_index: int, lengths: NDArray[Any]) -> NoReturn:
    call = f"step {lengths[env_index]:,} of its episode" if lengths[env_index] else "reset()"
    raise InvalidEnvOutput(f"{error} That was environment {env_index}, at {call}.") from None


def _list_episode_fields[Array](result: StepResult[Array]) -> list[Array]:
    """The fields that matter only in a step that ends an episode."""
    fields = [result.terminated, result.truncated, result.game_return]
    return [*fields, *result.final_observation.values(), *result.game_info.values()]
