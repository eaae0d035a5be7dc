"""Measures how often parameter noise changes the chosen action."""

from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noisyrl.envs.frames import push_frames
from noisyrl.envs.observations import Arrays
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.data import Fragment
from noisyrl.framework.engine.random_numbers import use_generator
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.networks.network import Model
from noisyrl.framework.networks.noise import NetworkNoise, find_noisy_modules
from noisyrl.framework.seeding import SeedName, fork_global_rngs, seed_generator
from noisyrl.framework.user_code.modules import is_user_class

NOISE_PROBE_METRIC = "noise_changes_action"

_LOG_INTERVALS_PER_MEASUREMENT = 5
_LARGE_NOISE_SIZE = 4096  # elements per noise sample
_NOISE_SAMPLE_COUNT = 16
_MAX_BATCH_SIZE = 128
_MAX_NOISE_ELEMENTS = 2**20  # per batch: each observation's noise can be as large as the network


class _FragmentSlice(NamedTuple):
    observations: Arrays  # [time + 1, env, ...]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    streams: tuple[int, ...]


class NoiseProbe:
    """Compares the policy's greedy actions with and without noise, on the most recent observations.

    It uses a separate policy instance and separate seeds, so it does not affect training.
    """

    def __init__(self, blueprint: Blueprint, network: Model) -> None:
        config = blueprint.config
        self._blueprint, self._codec = blueprint, blueprint.spaces.observations
        max_size = min(_MAX_BATCH_SIZE, _MAX_NOISE_ELEMENTS // max(1, NetworkNoise(network).size))
        self._batch_size = max(1, max_size // _NOISE_SAMPLE_COUNT) * _NOISE_SAMPLE_COUNT
        self._window_steps = self._batch_size + (self._codec.frame_stack - 1) * config.training_env_count
        eager, seed = replace(blueprint, engine=Engine("eager")), blueprint.seed(SeedName.NOISE_PROBE)
        with fork_global_rngs(seed):
            self._policy: Policy = eager.build("policy", network, self._batch_size, seed, exploring=False)
        self._initial_memory = {name: tensor.clone() for name, tensor in self._policy.memory.items()}
        self._noise = NetworkNoise(self._policy.network)
        self._noise.set_floor(getattr(config.algo, "noise_floor", 0.0))
        # Only user code samples from the global generators, and forking those costs as much as a forward pass.
        parts = (self._policy, *self._policy.network.modules())
        self._has_user_code = any(is_user_class(type(part)) for part in parts)
        self._slices: list[_FragmentSlice] = []
        self._due_step = self._get_next_due_step(0)

    def observe(self, fragment: Fragment, step: int) -> None:
        """`step` includes the fragment's steps. The retained steps do not depend on fragment boundaries."""
        if (overlap := step + self._window_steps - self._due_step) > 0:
            start = max(0, (fragment.step_count - overlap) // len(fragment.streams))
            observations = {name: part[start:] for name, part in fragment.observations.items()}
            ends = fragment.terminated[start:], fragment.truncated[start:]
            self._slices.append(_FragmentSlice(observations, *ends, fragment.streams))

    def pop_metrics(self, step: int) -> dict[str, float]:
        if step < self._due_step:
            return {}
        batches = list(self._iterate_policy_inputs())
        self._slices, self._due_step = [], self._get_next_due_step(step)
        if not batches:
            return {}
        joined = {name: np.concatenate([part[name] for part in batches]) for name in batches[0]}
        indices = np.arange(self._batch_size) * len(next(iter(joined.values()))) // self._batch_size
        observation = {
            name: torch.as_tensor(part[indices], device=self._blueprint.device) for name, part in joined.items()
        }
        return {NOISE_PROBE_METRIC: self._measure_change_rate(observation, step)}

    def state_dict(self) -> dict[str, Any]:
        return {"due_step": self._due_step, "slices": self._slices}

    def load_state_dict(self, state: dict[str, Any] | None, step: int) -> None:
        self._due_step = self._get_next_due_step(step)
        if state and state["due_step"] == self._due_step:
            self._slices = [
                _FragmentSlice(deepcopy(observations), terminated.copy(), truncated.copy(), tuple(streams))
                for observations, terminated, truncated, streams in state["slices"]
            ]

    def _get_next_due_step(self, step: int) -> int:
        interval = self._blueprint.config.train.log_every_steps
        # A measurement runs eagerly, so its relative cost is higher in a compiled run.
        period = interval * _LOG_INTERVALS_PER_MEASUREMENT * (4 if self._blueprint.engine.name == "compiled" else 1)
        period *= 2 if self._noise.size > _LARGE_NOISE_SIZE else 1
        return interval if step < interval else (step // period + 1) * period

    @torch.no_grad()
    def _measure_change_rate(self, observation: dict[str, Tensor], step: int) -> float:
        seed = self._blueprint.seed(SeedName.NOISE_PROBE, step)
        generator = seed_generator(self._policy.generator, seed)
        with fork_global_rngs(seed) if self._has_user_code else nullcontext():
            if self._noise.user_noise:  # a user's reset_noise() can depend on the shape of the previous noise
                self._noise.set_sample(torch.zeros(self._noise.size, device=generator.device))
            samples = self._noise.sample(_NOISE_SAMPLE_COUNT, generator=generator)
            # Adjacent rows share a sample, and mostly come from different environments.
            self._noise.set_sample(samples.repeat_interleave(self._batch_size // _NOISE_SAMPLE_COUNT, dim=0))
            rng_state = generator.get_state()
            noiseless = self._choose_actions(observation, noisy=False)
            generator.set_state(rng_state)  # the policy's sampling must not count as a change
            return int((self._choose_actions(observation, noisy=True) != noiseless).sum()) / noiseless.numel()

    def _choose_actions(self, observation: dict[str, Tensor], noisy: bool) -> Tensor:
        self._noise.set_enabled(noisy)
        for name, initial in self._initial_memory.items():
            self._policy.memory[name].copy_(initial)
        with use_generator(self._policy.generator):
            return self._policy.choose(observation)[0].clone()

    def _iterate_policy_inputs(self) -> Iterator[Arrays]:
        """Yields batches of frame-stacked observations, skipping stacks that start before the window."""
        if not self._codec.stacked_parts:
            for piece in self._slices:
                yield {name: part[:-1].reshape(-1, *part.shape[2:]) for name, part in piece.observations.items()}
            return
        states: dict[tuple[int, ...], tuple[Arrays, int, Any]] = {}
        for observations, terminated, truncated, streams in self._slices:
            stacks, frame_count, is_first = states.get(streams) or (
                self._codec.allocate(len(streams), stacked=True),
                0,
                None,
            )
            for time, ended in enumerate(terminated | truncated):
                stacks = {
                    name: push_frames(stacks[name], part[time], is_first)
                    if name in self._codec.stacked_parts
                    else part[time]
                    for name, part in observations.items()
                }
                frame_count, is_first = frame_count + 1, ended
                if frame_count >= self._codec.frame_stack:
                    yield stacks
            states[streams] = stacks, frame_count, is_first


def create_noise_probe(blueprint: Blueprint, network: Model) -> NoiseProbe | None:
    """Returns None without noisy modules, and for continuous actions, which any noise changes."""
    is_applicable = not blueprint.spaces.actions.continuous_size and find_noisy_modules(network)
    return NoiseProbe(blueprint, network) if is_applicable else None
