"""Gymnasium's vector CartPole, which steps a whole batch in the time that the serial one takes for six."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from numpy.typing import NDArray

from noisyrl.envs.batch import Mask, StepResult
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.vector import VectorBatch

_POOL_SIZE = 256


class CartPoleBatch(VectorBatch):
    """The vector environment has no same-step autoreset, partial reset or checkpoint, so this writes its attributes.

    A second instance samples a pool of initial states.
    """

    def __init__(self, spaces: Spaces, size: int, time_limit: int) -> None:
        super().__init__(spaces, size)
        (self._observation,) = self.result.observation.values()
        (self._final_observation,) = self.result.final_observation.values()
        self._envs: Any = CartPoleVectorEnv(size, time_limit)
        self._layers = [self._envs]
        self._pool: Any = CartPoleVectorEnv(_POOL_SIZE)

    def reset(self, seed: np.random.SeedSequence) -> None:
        self._seed, self._reset_count = int(seed.generate_state(1, np.uint64)[0]), 0
        self._envs.reset(seed=0)
        self._reset_envs(np.arange(len(self._observation)))
        self._reset_statistics()

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        observation, reward, terminated, truncated, _ = self._envs.step(actions)
        self._observation[:] = observation
        self._record_rewards(reward, reward)
        if len(ended_indices := self._envs.prev_done.nonzero()[0]):
            self._final_observation[:] = observation
            self._record_ends(terminated, truncated, self._envs.prev_done, is_active)
            self._reset_envs(ended_indices)
        return self.result

    def state_dict(self) -> dict[str, Any]:
        state = {"cart_states": self._envs.state, "steps": self._envs.steps, "reset_count": self._reset_count}
        return state | {"calls": self._calls}

    def restore(self, state: dict[str, Any]) -> Mask:
        if "cart_states" not in state:  # serial environments saved it
            return np.ones(len(self._observation), bool)
        self._repeat_calls(state)
        self._envs.state[:], self._envs.steps[:] = state["cart_states"], state["steps"]
        self._returns[:], self._start_steps[:] = state["steps"], self._step_count - state["steps"]  # each reward is 1
        self._observation[:], self._reset_count = self._envs.state.T, state["reset_count"]
        self._refill_pool()
        return np.zeros(len(self._observation), bool)

    def close(self) -> None:
        pass

    def _refill_pool(self) -> None:
        self._pool.reset(seed=self._seed + self._reset_count // _POOL_SIZE)

    def _reset_envs(self, env_indices: NDArray[np.intp]) -> None:
        self._envs.steps[env_indices] = 0
        self._envs.prev_done.fill(False)
        while len(env_indices):
            if (start := self._reset_count % _POOL_SIZE) == 0:
                self._refill_pool()
            chunk, env_indices = env_indices[: _POOL_SIZE - start], env_indices[_POOL_SIZE - start :]
            self._envs.state.T[chunk] = self._observation[chunk] = self._pool.state.T[start : start + len(chunk)]
            self._reset_count += len(chunk)
