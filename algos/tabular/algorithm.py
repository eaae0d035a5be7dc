"""Q-learning (Watkins, 1989) and Sarsa (Rummery and Niranjan, 1994)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from noisyrl.algos.tabular.settings import TabularSettings
from noisyrl.algos.tabular.table import Table
from noisyrl.envs.observations import MASK, Arrays
from noisyrl.errors import UsageError
from noisyrl.framework.algorithm import Algorithm
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.learner import Learner
from noisyrl.framework.data import NEXT_OBS, Batch
from noisyrl.framework.registry import register


class Step(NamedTuple):
    row: int
    action: int
    reward: float
    discount: float


@register("learner", "q_learning")
class QLearningLearner(Learner):
    """Q(s, a) += lr * (r + discount * max Q(s', .) - Q(s, a)), applied sequentially."""

    reads = TabularSettings

    def __init__(self, blueprint: Blueprint, network: Table) -> None:
        if blueprint.device.type != "cpu":
            raise UsageError(f"Tabular learners do not support train.device={blueprint.device}. Use train.device=cpu.")
        super().__init__(blueprint, network)
        self.q = network.q.numpy()  # shares the tensor's memory

    def update(self, batch: Arrays, progress: float) -> Arrays:
        self._lr = self.settings.lr * (1 + progress * (self.settings.final_lr_factor - 1))
        self._epsilon, self._squared_error_sum = self.settings.epsilon(progress), 0.0
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        steps = Batch.from_tensors(tensors, reward_scale=torch.ones(()), progress=torch.ones(()))
        fields = [self.network.compute_row_index(steps.obs), steps.action, steps.reward, steps.discount]
        fields += [self.network.compute_row_index(steps.next_obs), steps.extras["ended"], steps.extras["stream"]]
        masks = batch.get(NEXT_OBS + MASK)
        for env_index, trajectory in enumerate(zip(*(field.T.tolist() for field in fields), strict=True)):
            for time_index, (*step, next_row, ended, stream) in enumerate(zip(*trajectory, strict=True)):
                mask = slice(None) if masks is None else masks[time_index, env_index]
                self.learn_step(Step(*step), next_row, mask, ended, stream)
        self.count_update({"loss": self._squared_error_sum / steps.reward.numel()})
        return {}

    def learn_step(self, step: Step, next_row: int, mask: slice | NDArray[np.bool_], ended: bool, stream: int) -> None:
        self.apply_td_update(step, max(self.q[next_row, mask].tolist()))

    def apply_td_update(self, step: Step, next_value: float) -> None:
        error = step.reward + step.discount * next_value - self.q.item(step.row, step.action)
        self.q[step.row, step.action] += self._lr * error
        self._squared_error_sum += error * error


@register("learner", "sarsa")
class SarsaLearner(QLearningLearner):
    """The next value is Q(s', a'), so a step is pending until its environment's next action is known."""

    def __init__(self, blueprint: Blueprint, network: Table) -> None:
        super().__init__(blueprint, network)
        self._pending_steps: dict[int, Step] = {}  # by stream

    def learn_step(self, step: Step, next_row: int, mask: slice | NDArray[np.bool_], ended: bool, stream: int) -> None:
        if (previous := self._pending_steps.pop(stream, None)) is not None:
            self.apply_td_update(previous, self.q.item(step.row, step.action))
        if ended:  # there is no next action after truncation, so use the expectation under the policy
            next_q = self.q[next_row, mask]
            self.apply_td_update(step, float((1 - self._epsilon) * next_q.max() + self._epsilon * next_q.mean()))
        else:
            self._pending_steps[stream] = step

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waiting": list(self._pending_steps.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._pending_steps = {stream: Step(*step) for stream, step in state["waiting"]}


@register("algorithm", "q_learning")
class QLearning(Algorithm):
    Settings = TabularSettings
    is_value_based = True
    defaults = {
        "components.network": "table",
        "components.policy": "greedy_random_ties",
        "components.replay": "rollout",
        "components.learner": "q_learning",
        "train.total_steps": 400_000,
        "eval.every_steps": 20_000,
        "algo.epsilon_fraction": 0.5,
    }


@register("algorithm", "sarsa")
class Sarsa(QLearning):
    defaults = {"components.learner": "sarsa"}
