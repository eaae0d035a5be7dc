"""Two small sparse-reward tasks that dithering cannot solve: the reward follows many unrewarded steps."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from noisyrl.envs.tensor.env import State, TensorEnv

_CELL_RGB, _WALL_RGB, _GOAL_RGB, _AGENT_RGB = (20, 70, 130), (40, 40, 40), (240, 190, 30), (255, 255, 255)


class DeepSea(TensorEnv):
    """Osband et al., "Behaviour Suite for Reinforcement Learning" (2020).

    Each step moves down one row of a `size` x `size` grid, and left or right. Right costs 0.01 / size, and `size`
    consecutive right moves give reward 1. The action that moves right differs by cell and depends only on
    `mapping_seed`, so workers and the tester share it.
    """

    render_fps = 8

    def __init__(self, size: int = 10, mapping_seed: int = 0) -> None:
        if size < 1:
            raise ValueError(f"size must be at least 1; got {size}")
        self.size = size
        self.right_action = torch.tensor(np.random.default_rng(mapping_seed).integers(2, size=(size, size)))
        self.observation_space = spaces.Discrete(size * size + 1)  # the last state is terminal
        self.action_space = spaces.Discrete(2)

    def reset(self, env_count: int) -> State:
        return dict.fromkeys(("row", "column"), torch.zeros(env_count, dtype=torch.int64))

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        row, column = state["row"], state["column"]
        moves_right = action == self.right_action[row, column]
        row, column = row + 1, torch.where(moves_right, column + 1, column - 1).clamp_min(0)
        # In float64, the return of the best episode is 0.99 to 15 digits, which `train.stop_at_return` may rely on.
        reward = (column == self.size).double().sub(moves_right.double(), alpha=0.01 / self.size)
        return {"row": row, "column": column}, reward, row == self.size

    def get_observation(self, state: State) -> Tensor:
        return state["column"].add(state["row"], alpha=self.size).clamp_max(self.size * self.size)

    def get_info(self, state: State) -> dict[str, Tensor]:
        return {"treasure": state["column"] == self.size}

    def render(self, state: State) -> NDArray[Any]:
        """One pixel per cell. The last row holds the terminal states."""
        frame = np.full((self.size + 1, self.size + 1, 3), _WALL_RGB, np.uint8)
        frame[np.tril_indices(self.size + 1)] = _CELL_RGB
        frame[-1, -1] = _GOAL_RGB
        frame[int(state["row"]), int(state["column"])] = _AGENT_RGB
        return frame


class Chain(TensorEnv):
    """Osband et al., "Deep Exploration via Bootstrapped DQN" (2016).

    The agent starts in the second of `length` states, and has `length` + 9 steps. Moving past the left end gives
    reward 0.001, and past the right end 1, so the maximum return is 11. State i is observed as i + 1 ones.
    """

    render_fps = 8

    def __init__(self, length: int = 10) -> None:
        if length < 3:
            raise ValueError(f"length must be at least 3; got {length}")
        self.length = length
        self.positions = torch.arange(length)
        self.observation_space = spaces.MultiBinary(length)
        self.action_space = spaces.Discrete(2)

    def reset(self, env_count: int) -> State:
        step_count = torch.zeros(env_count, dtype=torch.int64)
        return {"position": step_count + 1, "step_count": step_count}

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        position = state["position"].add(action, alpha=2) - 1
        reward = (position == self.length).double().add((position < 0).double(), alpha=0.001)
        state = {"position": position.clamp(0, self.length - 1), "step_count": state["step_count"] + 1}
        return state, reward, torch.zeros_like(position, dtype=torch.bool)

    def is_truncated(self, state: State) -> Tensor:
        """The horizon is part of the task, so unlike `max_episode_steps`, no setting extends it."""
        return state["step_count"] == self.length + 9

    def get_observation(self, state: State) -> Tensor:
        return self.positions <= state["position"][:, None]

    def render(self, state: State) -> NDArray[Any]:
        """One pixel per state, between two rows of margin."""
        frame = np.full((3, self.length, 3), _WALL_RGB, np.uint8)
        frame[1], frame[1, -1] = _CELL_RGB, _GOAL_RGB
        frame[1, int(state["position"])] = _AGENT_RGB
        return frame
