"""The two halves of an explorer: its bonus, beside a collector, and its learning, beside the learner."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noisyrl.envs.calls import EnvCall
from noisyrl.envs.observations import Arrays
from noisyrl.errors import RunError, UsageError
from noisyrl.framework.algorithm import Algorithm, Loss
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.gradient_learner import GradientLearner
from noisyrl.framework.components.normaliser import Normaliser
from noisyrl.framework.components.rollout import convert_to_batch, replace_reset_steps
from noisyrl.framework.config.algo import NetworkSettings
from noisyrl.framework.data import NOISE, Batch, Fragment
from noisyrl.framework.engine.inputs import Inputs
from noisyrl.framework.engine.routine import GraphError, Routine
from noisyrl.framework.explorer import Explorer
from noisyrl.framework.networks.weights import export_weights, import_weights, share_weights
from noisyrl.framework.seeding import SeedName, fork_global_rngs, make_generator, restore_generator


class _ExplorerAlgorithm(Algorithm):
    def loss(self, online: Explorer, target: None, batch: Batch) -> Loss:
        loss = online.loss(batch)
        if loss is None:
            return online.get_parameter("idle").sum() * 0
        total = loss.get("loss") if isinstance(loss, Mapping) else loss
        if isinstance(total, Tensor) and not total.requires_grad:
            raise UsageError("The explorer's loss depends on none of its parameters. With none to train, return None.")
        return loss


class Exploration:
    """Owns and trains the explorer. On a worker it only holds a copy of the driver's weights."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._settings = blueprint, blueprint.config.explorer
        with fork_global_rngs(blueprint.seed(SeedName.EXPLORER)):
            self.explorer: Explorer = blueprint.components["explorer"](self._settings, blueprint.spaces)
        self.explorer.register_parameter("idle", nn.Parameter(torch.zeros(1)))  # so that there is always a gradient
        algorithm = _ExplorerAlgorithm(NetworkSettings(lr=self._settings.lr, reward_scale=1.0))
        blueprint = replace(blueprint, algorithm=algorithm)
        self._learner = GradientLearner(blueprint, self.explorer.to(blueprint.device), stream=SeedName.EXPLORER_LEARNER)
        self._normaliser = Normaliser(self.explorer, algorithm.settings)
        self.weights = self._learner.weights
        self._bonus_sum, self._step_count = 0.0, 0

    def learn(self, fragment: Fragment, progress: float) -> None:
        assert fragment.raw_rewards is not None
        step_count = fragment.step_count if fragment.is_valid is None else int(fragment.is_valid.sum())
        if not step_count:
            return
        self._bonus_sum += float((fragment.rewards - fragment.raw_rewards).sum())
        self._step_count += step_count
        self._normaliser.update_statistics(fragment)
        steps = _convert_to_steps(fragment, self._blueprint) | {"reward": fragment.raw_rewards}
        steps = replace_reset_steps(steps, fragment, self._blueprint.config.train.seed)
        length = self._settings.update_steps
        for start in range(0, len(fragment.rewards), length):
            try:
                self._learner.update({name: array[start : start + length] for name, array in steps.items()}, progress)
            except GraphError:
                raise
            except RunError:
                raise RunError(
                    "The explorer's loss or its gradient is not finite. Check it, or lower explorer.lr."
                ) from None

    def pop_metrics(self) -> dict[str, float]:
        metrics = self._learner.pop_metrics()
        if self._step_count:
            metrics["bonus"] = self._bonus_sum / self._step_count
        self._bonus_sum, self._step_count = 0.0, 0
        return {f"explorer/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": export_weights(self.explorer),
            "learner": self._learner.state_dict(),
            "normaliser": self._normaliser.state_dict(),
            "bonus": [self._bonus_sum, self._step_count],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import_weights(self.explorer, state["network"])
        self._learner.load_state_dict(state["learner"])
        self._normaliser.load_state_dict(state["normaliser"])
        self._bonus_sum, self._step_count = state["bonus"]


def open_exploration(blueprint: Blueprint) -> Exploration | None:
    return Exploration(blueprint) if "explorer" in blueprint.components else None


class BonusCollector:
    """Wraps a collector, and adds the explorer's bonus to its rewards."""

    def __init__(self, blueprint: Blueprint, collector: Any, explorer: Explorer, index: int) -> None:
        self._blueprint, self._collector = blueprint, collector
        self._explorer = share_weights(explorer).eval()
        self._generator = make_generator(blueprint.seed(SeedName.BONUS, index), blueprint.device)
        self._size = blueprint.config.env.num_envs
        self._initial_memory = {
            name: initial.to(blueprint.device) for name, initial in explorer.initial_memory().items()
        }
        self._memory = {
            name: initial.expand(self._size, *initial.shape).clone() for name, initial in self._initial_memory.items()
        }
        self._progress = torch.zeros((), device=blueprint.device)
        self._streams: list[int] | None = None
        self._inputs: Inputs | None = None
        self._is_mid_fragment = False
        self._routine = Routine(
            self._compute_bonus, blueprint.engine, self._generator, "the bonus", {"explorer": self._explorer}
        )

    def collect(self, length: int, step: int, version: int) -> Fragment:
        fragment: Fragment = self._collector.collect(length, step, version)
        self._is_mid_fragment = True
        if self._streams and self._streams != list(fragment.streams):  # a resumed run had to restart these episodes
            is_restarted = np.not_equal(self._streams, fragment.streams)
            self._reset_memory(torch.tensor(is_restarted, device=self._blueprint.device))
        self._streams = list(fragment.streams)
        self._progress.fill_(self._blueprint.config.train.progress(step))
        steps, bonus = _convert_to_steps(fragment, self._blueprint), np.empty_like(fragment.rewards)
        first_weights = export_weights(self._explorer) if self._inputs is None else None
        for time in range(length):
            row = {name: array[time] for name, array in steps.items()}
            self._inputs = self._inputs or Inputs(row, self._blueprint.device)
            self._inputs.load(row)
            bonus[time] = self._routine()[0].numpy(force=True)
        if first_weights is not None:
            self._require_unchanged(first_weights)
        if fragment.is_valid is not None:
            bonus[~fragment.is_valid] = 0
        if not np.isfinite(bonus).all():
            raise RunError(f"The explorer's bonus is NaN or infinite, just after step {step:,}.")
        fragment.raw_rewards = fragment.rewards
        fragment.rewards = fragment.rewards + np.float32(self._blueprint.config.explorer.weight) * bonus
        self._is_mid_fragment = False
        return fragment

    def call_envs(self, call: EnvCall) -> list[Any]:
        return self._collector.call_envs(call)

    def state_dict(self) -> dict[str, Any] | None:
        collector_state = None if self._is_mid_fragment else self._collector.state_dict()
        explorer_state = {"memory": self._memory, "generator": self._generator.get_state(), "streams": self._streams}
        return collector_state and collector_state | {"explorer": explorer_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._collector.load_state_dict(state)
        explorer_state = state["explorer"]
        restore_generator(self._generator, explorer_state["generator"])
        self._streams = explorer_state["streams"]
        for name, tensor in self._memory.items():
            tensor.copy_(torch.tensor(explorer_state["memory"][name]))

    def close(self) -> None:
        self._collector.close()

    @torch.no_grad()
    def _compute_bonus(self) -> list[Tensor]:
        assert self._inputs is not None
        step = Batch.from_tensors(self._inputs.tensors, self._explorer.reward_scale, self._progress)
        memory = dict(self._memory)
        bonus = self._explorer.bonus(step, memory)
        if not isinstance(bonus, Tensor) or bonus.shape != (self._size,):
            actual = f"the shape {tuple(bonus.shape)}" if isinstance(bonus, Tensor) else f"a {type(bonus).__name__}"
            raise UsageError(f"An explorer's bonus needs a tensor with one value per environment, not {actual}.")
        if unknown := sorted(memory.keys() - self._memory.keys()):
            raise UsageError(f"The explorer's memory has no '{unknown[0]}'. Add it to initial_memory.")
        # Copies, because the bonus or a newly assigned entry may be a view of an entry that is about to change.
        bonus = bonus.float().clone()
        assigned = {name: new.clone() for name, new in memory.items() if new is not self._memory[name]}
        for name, new in assigned.items():
            self._memory[name].copy_(new)
        self._reset_memory(step.extras["ended"])
        return [bonus]

    def _require_unchanged(self, before: Arrays) -> None:
        """Such a write would work in the driver, and be lost on a worker."""
        for name, array in export_weights(self._explorer).items():
            if array.tobytes() != before[name].tobytes():
                raise UsageError(f"The explorer's bonus changed {name}. Do that in its loss, or keep it in `memory`.")

    def _reset_memory(self, ended: Tensor) -> None:
        for name, tensor in self._memory.items():
            tensor.copy_(torch.where(ended.view(-1, *[1] * (tensor.dim() - 1)), self._initial_memory[name], tensor))


def _convert_to_steps(fragment: Fragment, blueprint: Blueprint) -> Arrays:
    steps = convert_to_batch(fragment, blueprint.config.algo.gamma)
    steps.pop(NOISE, None)
    return steps
