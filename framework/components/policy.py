"""The base of every policy. A policy chooses actions for a batch of environments, and owns its exploration."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noisyrl.envs.batch import Mask
from noisyrl.envs.frames import push_frames
from noisyrl.envs.observations import Arrays
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.acting_noise import ActingNoise
from noisyrl.framework.engine.inputs import Inputs
from noisyrl.framework.engine.routine import Routine
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import Model
from noisyrl.framework.networks.recurrent import STATE, find_recurrent_encoder
from noisyrl.framework.networks.weights import share_weights
from noisyrl.framework.seeding import Seed, make_generator, restore_generator


class Policy:
    """Acts with `network`'s current weights, under a separate noise sample for each of `size` environments.

    A subclass writes `choose` and `reset_memory` in plain torch, and the engine runs them. State between their calls
    belongs in a tensor of `memory`, written in place, which checkpoints hold. `exploring` is false in evaluation.
    """

    action_kinds: ClassVar[frozenset[str]] = frozenset({"discrete", "continuous"})

    def __init__(self, blueprint: Blueprint, network: Model, size: int, seed: Seed, exploring: bool) -> None:
        self.blueprint, self.settings = blueprint, blueprint.algorithm.settings
        self.exploring = exploring
        device, codec = blueprint.device, blueprint.spaces.observations
        self.network: Any = share_weights(network).eval()
        self.generator = make_generator(seed, device)
        self.noise = ActingNoise(blueprint.config, self.network, size, self.generator, exploring)
        self.memory: dict[str, Tensor] = {}
        self._recurrent_encoder = find_recurrent_encoder(self.network)
        if self._recurrent_encoder is not None:
            self.memory[STATE] = torch.zeros(size, self._recurrent_encoder.state_size, device=device)
        stacks = codec.allocate(size, stacked=True)
        self.frame_stacks = {
            name: torch.tensor(stacks[name], device=device) for name in stacks if name in codec.stacked_parts
        }
        self._extra_names: list[str] = []
        self._to_numpy = Tensor.numpy if device.type == "cpu" else partial(Tensor.numpy, force=True)
        # The graph writes into this tensor, which avoids converting a new one at each step.
        self._actions = torch.tensor(blueprint.spaces.actions.allocate(size), device=device)
        self._host_actions = self._actions.numpy() if self._actions.is_cpu else None
        self._inputs = Inputs(codec.allocate(size), device)
        self._flags = Inputs({"is_first": np.zeros(size, bool)}, device)
        self._has_loaded_flags = False
        self._routine = Routine(self._act_on_inputs, blueprint.engine, self.generator, "the policy", {"policy": self})

    def choose(self, observation: Observation) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns actions, as indices [envs] or vectors [envs, entries], and extras [envs, ...] to store with them."""
        raise NotImplementedError

    def reset_memory(self, is_first: Tensor) -> None:
        """Runs before each `choose`. `is_first` [envs] marks the environments whose episode starts."""

    def begin_rollout(self, step: int, version: int) -> None:
        """`step` counts the run's steps, and `version` its updates."""
        self.noise.begin_rollout(version)
        if (scheduler := self.blueprint.scheduler).is_active:
            scheduler.load_values(self.blueprint.config.train.progress(step))

    def act(self, observations: Arrays, is_first: Mask | None = None) -> tuple[NDArray[Any], Arrays]:
        """Resamples the noise that is due, and acts under the engine. `is_first` is None if no episode starts."""
        self.noise.begin_step(is_first)
        if is_first is not None or self._has_loaded_flags:
            self._has_loaded_flags = is_first is not None
            self._flags.load({"is_first": False if is_first is None else is_first})
        self._inputs.load(observations)
        if self.frame_stacks:  # outside the graph, because a CPU build shifts uint8 frames very slowly
            self._push_frames(self._inputs.tensors, None if is_first is None else self._flags.tensors["is_first"])
        extras = self._routine()
        actions = self._to_numpy(self._actions) if self._host_actions is None else self._host_actions.copy()
        return actions, dict(zip(self._extra_names, map(self._to_numpy, extras), strict=True)) if extras else {}

    @torch.no_grad()
    def act_tensors(self, observation: Observation, is_first: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Acts on single frames under the held noise. It reads no value on the host, so a graph can contain it."""
        self._push_frames(observation, is_first)
        return self._act_on_stacks(observation, is_first)

    def export_frame_stacks(self) -> Arrays:
        return {name: stacks.numpy(force=True).copy() for name, stacks in self.frame_stacks.items()}

    def state_dict(self) -> dict[str, Any]:
        state = {"generator": self.generator.get_state(), "frames": self.frame_stacks, "memory": self.memory}
        return self.noise.state_dict() | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_generator(self.generator, state["generator"])
        self.noise.load_state_dict(state)
        for key, tensors in (("memory", self.memory), ("frames", self.frame_stacks)):
            for name, tensor in tensors.items():
                tensor.copy_(torch.tensor(state[key][name]))

    def _push_frames(self, observation: Observation, is_first: Tensor | None) -> None:
        for name, stacks in self.frame_stacks.items():
            stacks.copy_(push_frames(stacks, observation[name], is_first, torch))

    def _act_on_stacks(self, observation: Observation, is_first: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        self.reset_memory(is_first)
        observation, stored = observation | self.frame_stacks, {}
        if (encoder := self._recurrent_encoder) is not None:
            state = torch.where(is_first[:, None], 0, self.memory[STATE])
            observation[encoder.features_key], next_state = encoder.step(observation, state)
            self.memory[STATE].copy_(next_state)
            stored[STATE] = state
        actions, extras = self.choose(observation)
        expected = self._actions
        if actions.shape != expected.shape or actions.is_floating_point() != expected.is_floating_point():
            raise UsageError(
                f"{type(self).__name__}.choose returned actions of shape {list(actions.shape)} and {actions.dtype}; "
                f"expected {list(expected.shape)} and {expected.dtype}."
            )
        stored = stored | self.noise.network_noise.sample_extras(len(actions)) if self.exploring else {}
        return actions.to(expected.dtype), extras | stored

    @torch.no_grad()
    def _act_on_inputs(self) -> list[Tensor]:
        actions, extras = self._act_on_stacks(self._inputs.tensors, self._flags.tensors["is_first"])
        self._extra_names = list(extras)
        self._actions.copy_(actions)
        return [tensor.detach() for tensor in extras.values()]
