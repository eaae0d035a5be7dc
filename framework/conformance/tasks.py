"""The toy tasks, one for each kind of action. Their observations are discrete, so that a table can learn them."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

_MAX_GRADE = 10
_DISTRACTOR_REWARD = 0.2


class Task(gym.Env[int, Any]):
    """The agent observes a cue, acts, observes the action's grade, and one step later gets a reward of up to 1.

    A low grade gives a small immediate reward, so an agent that does not bootstrap learns the worst actions. So does
    one that bootstraps past termination, since a low-grade episode ends in the state of the maximum grade. Half of the
    episodes begin with an idle step, which desynchronises the environments.
    """

    target_actions: ClassVar[tuple[float, ...]]  # the optimal action for each cue
    return_threshold: ClassVar[float]  # the mean return required to pass

    def __init__(self) -> None:
        self._idle_state = len(self.target_actions)  # the states are: cues, idle, grades, terminal
        self.observation_space = gym.spaces.Discrete(self._idle_state + _MAX_GRADE + 3)  # type: ignore[assignment]

    def compute_accuracy(self, action: Any, target_action: float) -> float:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._idle_state if self.np_random.random() < 0.5 else self._sample_cue()
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state > self._idle_state:
            reward = (self._state - self._idle_state - 1) / _MAX_GRADE
            max_grade_state = self._idle_state + 1 + _MAX_GRADE
            return max_grade_state if reward < 0.5 else max_grade_state + 1, reward, True, False, {}
        if self._state == self._idle_state:
            self._state = self._sample_cue()
            return self._state, 0.0, False, False, {}
        grade = round(_MAX_GRADE * self.compute_accuracy(action, self.target_actions[self._state]))
        self._state = self._idle_state + 1 + grade
        return self._state, _DISTRACTOR_REWARD * (1 - grade / _MAX_GRADE), False, False, {}

    def _sample_cue(self) -> int:
        return int(self.np_random.random() * len(self.target_actions))


class DiscreteTask(Task):
    """One untrained network in 6,561 is optimal for every cue."""

    action_space = gym.spaces.Discrete(3)
    target_actions = (1, 2, 0, 2, 0, 1, 2, 1)
    return_threshold = 0.99

    def compute_accuracy(self, action: Any, target_action: float) -> float:
        return float(action == target_action)


class ContinuousTask(Task):
    """The bounds exclude zero, and no target action is near a bound or their midpoint."""

    action_space = gym.spaces.Box(np.float32([2]), np.float32([6]))
    target_actions = (2.8, 5.0, 5.2, 3.0, 4.8, 3.2)
    return_threshold = 0.9

    def compute_accuracy(self, action: Any, target_action: float) -> float:
        return max(0.0, 1 - abs(float(action[0]) - target_action) / 2)


class FactorisedTask(Task):
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Discrete(2, start=5)])
    target_actions = (1, 5, 0, 2, 3, 4)  # 2 * the first entry + the index of the second
    return_threshold = 0.99

    def compute_accuracy(self, action: Any, target_action: float) -> float:
        return (int(action[0] == target_action // 2) + int(action[1] - 5 == target_action % 2)) / 2


class MixedTask(ContinuousTask):
    action_space: Any = gym.spaces.Dict(quantity=ContinuousTask.action_space, is_large=gym.spaces.Discrete(2))

    def compute_accuracy(self, action: Any, target_action: float) -> float:
        is_right = action["is_large"] == (target_action > 4)
        return super().compute_accuracy(action["quantity"], target_action) * (1 if is_right else 0.7)


TASKS: dict[str, type[Task]] = {
    "discrete": DiscreteTask,
    "continuous": ContinuousTask,
    "factorised": FactorisedTask,
    "mixed": MixedTask,
}
