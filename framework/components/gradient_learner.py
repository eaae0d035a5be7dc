"""Learns by gradient descent. An algorithm supplies the losses; the rest of an update is here, once."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisyrl.envs.observations import Arrays
from noisyrl.errors import RunError, UsageError
from noisyrl.framework.algorithm import Algorithm, get_loss_terms
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.learner import Learner
from noisyrl.framework.components.optimisers import create_optimiser
from noisyrl.framework.components.unrolling import unroll_batch
from noisyrl.framework.config.algo import NetworkSettings, TargetNetworkSettings
from noisyrl.framework.data import NOISE, PRIORITY, WEIGHT, Batch, Gradients
from noisyrl.framework.engine.dry_run import Function
from noisyrl.framework.engine.inputs import Inputs
from noisyrl.framework.engine.precision import Bfloat16Convolutions
from noisyrl.framework.engine.routine import Routine
from noisyrl.framework.networks.network import Model
from noisyrl.framework.networks.noise import NetworkNoise
from noisyrl.framework.networks.recurrent import find_recurrent_encoder
from noisyrl.framework.networks.weights import Weights, export_weights, import_weights
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import SeedName, make_generator, restore_generator

Outputs = tuple[dict[str, Tensor], list[Tensor]]  # scalar metrics, and other tensors
_Function = Callable[[dict[str, Tensor]], Outputs]

_NO_CLIPPING = 1e30
# Indices into the hyperparameter tensor. Each phase's learning rate and update count follow.
_PROGRESS, _MAX_NORM, _TARGET_RATE, _PHASES = range(4)
_UNCOMPILED_ROUTINES = ("apply", "prepare", ())  # routines that are too small or too rare to justify a build


@register("learner", "gradient")
class GradientLearner(Learner):
    """`update` is one graph. `compute_gradients` and `apply_gradients` are its halves, for workers."""

    reads: type = NetworkSettings

    def __init__(self, blueprint: Blueprint, network: Model, stream: str = SeedName.LEARNER) -> None:
        self._phases = blueprint.algorithm.phases()
        super().__init__(blueprint, network)
        self._should_prepare = type(blueprint.algorithm).prepare is not Algorithm.prepare
        self._has_target = isinstance(self.settings, TargetNetworkSettings)
        self.target = copy.deepcopy(network).eval() if self._has_target else None
        # A target that moves in only some updates does so outside the graph, so that the others skip it.
        self._target_period = self.settings.target_sync_updates if self._has_target else 0
        self._parameters = self._group_parameters(network)
        if self.target is not None:
            self._target_weights = self.flatten_weights(self.target)
            self.target.requires_grad_(False)
        self._recurrent_encoders = list(filter(None, map(find_recurrent_encoder, (network, self.target))))
        for encoder in self._recurrent_encoders[1:]:
            encoder.set_role("target/")
        self._configured_lr = getattr(blueprint.config.algo, "lr", self.settings.lr)  # a schedule scales every phase
        phase_count = len(self._phases)
        self._optimisers = [create_optimiser(self.settings, block) for block in self.weights.blocks[:phase_count]]
        self.mutable_buffers = self._list_mutable_buffers()
        self._unguarded = [(tensor, torch.empty_like(tensor)) for tensor in self._list_unguarded_tensors()]
        self._always_due = tuple(range(phase_count)) if all(phase.period == 1 for phase in self._phases) else ()
        self._generator = make_generator(blueprint.seed(stream), blueprint.device)
        self._schedule_inputs = Inputs({"values": np.zeros(_PHASES + 2 * phase_count, np.float32)}, blueprint.device)
        self._hyperparameters = self._schedule_inputs.tensors["values"]
        self.progress_tensor = self._hyperparameters[_PROGRESS]
        self._compilable_routines: list[Routine] = []
        self._routines: dict[tuple[object, int], tuple[Routine, Inputs, list[str]]] = {}

    @property
    def engine_name(self) -> str:
        """The engine in use, which is slower than the selected one if `auto` fell back."""
        names = [routine.engine.name for routine in self._compilable_routines]
        return next((name for name in ("eager", "traced") if name in names), self.blueprint.engine.name)

    def flatten_weights(self, network: Model) -> Weights:
        return Weights(network, self._group_parameters(network))

    def update(self, batch: Arrays, progress: float) -> Arrays:
        """Returns the rows' new priorities, if the batch has weights."""
        due = self.find_due_phases()
        for tensor, saved in self._unguarded:
            saved.copy_(tensor)
        metrics, priorities = self._run_routine(due, self.update_tensors, batch, progress)
        try:
            self.count_update(metrics)
        except RunError:
            for tensor, saved in self._unguarded:
                tensor.copy_(saved)
            raise
        self.sync_target_if_due()
        return {PRIORITY: priorities[0].numpy(force=True)} if priorities else {}

    def compute_gradients(self, batch: Arrays, progress: float) -> Gradients:
        """Returns the gradient of the first phase. It changes no weight."""
        before = export_weights(self.network) if self._unguarded else {}
        metrics, (flat,) = self._run_routine("gradients", self._compute_gradients, batch, progress)
        after = export_weights(self.network) if before else {}
        changed = {name: array for name, array in after.items() if not np.array_equal(array, before[name])}
        return Gradients(flat.numpy(force=True), metrics, changed)

    def apply_gradients(self, gradients: Gradients, progress: float) -> None:
        self.require_finite(gradients.metrics)
        metrics, _ = self._run_routine("apply", self._apply_gradients, {"gradient": gradients.flat}, progress)
        self.count_update(gradients.metrics | metrics)
        for name, array in gradients.buffers.items():
            self.network.get_buffer(name).copy_(torch.tensor(array))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "target": None if self.target is None else export_weights(self.target),
            "optimisers": [{"mean": optimiser.mean, "square": optimiser.square} for optimiser in self._optimisers],
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.target is not None:
            import_weights(self.target, state["target"])
        for optimiser, stored in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.mean.copy_(torch.tensor(stored["mean"]))
            optimiser.square.copy_(torch.tensor(stored["square"]))
        restore_generator(self._generator, state["generator"])

    # These functions run under the engine: tensors only, and no branch on their values.

    def update_tensors(self, inputs: dict[str, Tensor]) -> Outputs:
        """Runs the due phases under the values of `load_hyperparameters`, and returns the metrics and priorities."""
        metrics: dict[str, Tensor] = {}
        priorities: list[Tensor] = []
        should_commit = None
        batch = self._make_batch(inputs, self._should_prepare)
        for index in self.find_due_phases():
            terms, gradient, priority = self._differentiate(index, batch)
            priorities += priority
            norm = gradient.norm()
            is_finite = (norm + terms["loss"]).abs() < math.inf
            should_commit = is_finite if should_commit is None else should_commit & is_finite
            self._step_optimiser(index, gradient, norm, should_commit)
            prefix = self._phases[index].name and f"{self._phases[index].name}/"
            metrics |= {prefix + name: value for name, value in (terms | {"grad_norm": norm}).items()}
        if self._target_period == 1:
            rate = self._hyperparameters[_TARGET_RATE]
            self._target_weights.soft_update(self.weights, rate if should_commit is None else rate * should_commit)
        return metrics, priorities

    def _compute_gradients(self, inputs: dict[str, Tensor]) -> Outputs:
        terms, gradient, _ = self._differentiate(0, self._make_batch(inputs, self._should_prepare))
        return terms, [gradient]

    def _apply_gradients(self, inputs: dict[str, Tensor]) -> Outputs:
        norm = inputs["gradient"].norm()
        self._step_optimiser(0, inputs["gradient"], norm, norm < math.inf)
        return {"grad_norm": norm}, []

    def _make_batch(self, inputs: dict[str, Tensor], prepare: bool) -> Batch:
        batch = Batch.from_tensors(inputs, self.network.reward_scale, self.progress_tensor)
        if self.settings.reward_scale is None:
            # An n-step reward is a difference of two returns, so only what the scale has not counted can exceed this.
            limit = 2 * self.settings.max_scaled_return
            batch = replace(batch, reward=batch.reward.clamp(-limit, limit))
        return replace(batch, extras=batch.extras | self._compute_prepared_extras(batch)) if prepare else batch

    def _compute_prepared_extras(self, batch: Batch) -> dict[str, Tensor]:
        self._set_noise(batch)
        with torch.no_grad():
            return self.blueprint.algorithm.prepare(self.network, self._unroll_batch(batch))

    def _unroll_batch(self, batch: Batch) -> Batch:
        for encoder in self._recurrent_encoders:
            batch = unroll_batch(encoder, batch, self.settings.count_sequence_steps())
        return batch

    def _set_noise(self, batch: Batch) -> None:
        if NOISE in batch.extras:
            NetworkNoise(self.network).set_sample(batch.extras[NOISE])
        else:
            self.network.resample_noise()

    def _differentiate(self, index: int, batch: Batch) -> tuple[dict[str, Tensor], Tensor, list[Tensor]]:
        """Returns the metrics, the flat gradient, and the priorities if this phase supplies them."""
        self._set_noise(batch)
        if self.target is not None:
            self.target.resample_noise()
        with Bfloat16Convolutions() if self.blueprint.config.train.precision == "bfloat16" else nullcontext():
            loss = self._phases[index].loss(self.network, self.target, self._unroll_batch(batch))
            terms = get_loss_terms(loss, batch)
        priority = terms.pop(PRIORITY, None)
        priorities = []
        if WEIGHT in batch.extras and index == 0:
            if terms["loss"].shape != batch.extras[WEIGHT].shape:
                raise UsageError("A prioritised replay needs a loss for each row of the batch, not their mean.")
            priorities.append((terms["loss"] if priority is None else priority).detach().abs())
            terms["loss"] = terms["loss"] * batch.extras[WEIGHT]
        terms = {name: value.float().mean() if value.dim() else value for name, value in terms.items()}
        gradients = torch.autograd.grad(terms["loss"], self._parameters[index], materialize_grads=True)
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        return {name: value.detach().float() for name, value in terms.items()}, flat, priorities

    def _step_optimiser(self, index: int, gradient: Tensor, norm: Tensor, commit: Tensor) -> None:
        hyperparameters = self._hyperparameters
        lr, count = hyperparameters[_PHASES + 2 * index], hyperparameters[_PHASES + 2 * index + 1]
        self._optimisers[index].step(gradient, norm, hyperparameters[_MAX_NORM], lr, count, commit)

    # These functions run on the host.

    def load_hyperparameters(self, progress: float) -> None:
        """Writes the values that change between updates or runs into the tensor that graphs read."""
        self.blueprint.scheduler.load_values(progress)
        settings, update = self.settings, self.update_count + 1
        values = [progress, settings.max_grad_norm or _NO_CLIPPING, settings.target_tau if self._has_target else 0.0]
        decay = 1 + progress * (settings.final_lr_factor - 1)
        for phase in self._phases:
            lr = phase.lr * (settings.lr / self._configured_lr) if phase.lr else settings.lr
            values += lr * decay, update // phase.period
        self._schedule_inputs.load({"values": values})

    def sync_target_if_due(self) -> None:
        if self._target_period > 1 and self.update_count % self._target_period == 0:
            self._target_weights.soft_update(self.weights, self._hyperparameters[_TARGET_RATE])

    def make_routine(
        self, function: Function, unverified: Sequence[Tensor] = (), may_compile: bool = True, label: str = "the update"
    ) -> Routine:
        engine = self.blueprint.engine if may_compile else self.blueprint.engine.without_compiler()
        watched = {"self": self.blueprint.algorithm, "phases": self._phases, "network": self.network}
        routine = Routine(function, engine, self._generator, label, watched, unverified)
        if may_compile:
            self._compilable_routines.append(routine)
        return routine

    def find_due_phases(self) -> tuple[int, ...]:
        return self._always_due or tuple(
            index for index, phase in enumerate(self._phases) if (self.update_count + 1) % phase.period == 0
        )

    def _run_routine(
        self, key: object, function: _Function, arrays: Arrays, progress: float
    ) -> tuple[dict[str, float], Sequence[Tensor]]:
        cache_key = key, len(next(iter(arrays.values())))  # a graph serves one shape
        if cache_key not in self._routines:
            inputs = Inputs(arrays, self.blueprint.device)
            self._routines[cache_key] = self._bind_inputs(function, inputs, key not in _UNCOMPILED_ROUTINES)
        routine, inputs, names = self._routines[cache_key]
        inputs.load(arrays)
        self.load_hyperparameters(progress)
        values, *outputs = routine()
        return dict(zip(names, values.tolist(), strict=True)), outputs

    def _bind_inputs(self, function: _Function, inputs: Inputs, may_compile: bool) -> tuple[Routine, Inputs, list[str]]:
        names: list[str] = []

        def run_and_stack_metrics() -> list[Tensor]:
            metrics, outputs = function(inputs.tensors)
            names[:] = metrics
            return [torch.stack(list(metrics.values())) if metrics else torch.zeros(0), *outputs]

        return self.make_routine(run_and_stack_metrics, may_compile=may_compile), inputs, names

    def _list_unguarded_tensors(self) -> list[Tensor]:
        """Returns what an update writes before its finite check: earlier phases, and buffers such as BatchNorm's."""
        tensors = [
            tensor
            for optimiser in self._optimisers[:-1]
            for tensor in (optimiser.parameters, optimiser.mean, optimiser.square)
        ]
        return tensors + self.mutable_buffers

    def _list_mutable_buffers(self) -> list[Tensor]:
        copies = (self.weights, self._target_weights) if self._has_target else (self.weights,)
        buffers = [block for weights in copies for block in weights.blocks[len(self._phases) :]]
        return buffers if self.network.has_custom_buffers() else []

    def _group_parameters(self, network: Model) -> list[list[Tensor]]:
        return [[tensor for tensor in phase.parameters(network) if tensor.requires_grad] for phase in self._phases]
