"""Epsilon-greedy that repeats a random action for a random duration (Dabney et al., 2021), for any Q agent."""

import torch
from torch import Tensor

import noisyrl
from noisyrl import Blueprint, EpsilonSettings, Policy, Seed

MAX_REPEAT_STEPS = 100


@noisyrl.register("policy", "persistent")
class PersistentPolicy(Policy):
    """All mutable state is in `memory`, so that the engine captures it and checkpoints save it."""

    reads = EpsilonSettings
    action_kinds = frozenset({"discrete"})

    def __init__(self, blueprint: Blueprint, network: noisyrl.Network, size: int, seed: Seed, exploring: bool) -> None:
        super().__init__(blueprint, network, size, seed, exploring)
        shapes = {"epsilon": (), "steps_left": (size, 1), "ranking": (size, blueprint.spaces.actions.count)}
        self.memory |= {name: torch.zeros(shape, device=blueprint.device) for name, shape in shapes.items()}

    def begin_rollout(self, step: int, version: int) -> None:
        super().begin_rollout(step, version)
        if not self.settings.is_noisy:
            self.memory["epsilon"].fill_(self.settings.epsilon(self.blueprint.config.train.progress(step)))

    def reset_memory(self, is_first: Tensor) -> None:
        self.memory["steps_left"].masked_fill_(is_first[:, None], 0)

    def choose(self, observation: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        scores = self.network.scores(observation)  # [envs, actions]
        if self.exploring:
            steps_left, ranking = self.memory["steps_left"], self.memory["ranking"]
            should_start = (steps_left == 0) & (torch.rand_like(steps_left) < self.memory["epsilon"])
            duration = (1 / torch.rand_like(steps_left)).floor().clamp(max=MAX_REPEAT_STEPS)  # P(duration >= n) = 1 / n
            steps = torch.where(should_start, duration, steps_left)
            # Store a ranking rather than an action, since a mask may forbid that action later.
            ranking.copy_(torch.where(should_start, torch.rand_like(ranking), ranking))
            scores = torch.where(steps > 0, noisyrl.masked(ranking, observation), scores)
            steps_left.copy_((steps - 1).clamp(min=0))
        return scores.argmax(-1), {}
