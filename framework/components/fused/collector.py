"""Acts, steps a tensor environment and stores the transition, as one graph."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisyrl.envs.observations import Arrays
from noisyrl.envs.tensor.codec import EmptyMaskError, check_observation_values
from noisyrl.envs.validation import InvalidEnvOutput, InvalidValue
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.fused.buffers import DeviceBuffer, count_segment_rounds
from noisyrl.framework.components.fused.noise import NoiseTable
from noisyrl.framework.components.fused.ring import TensorRing
from noisyrl.framework.components.fused.storage import convert_to_fragment, make_row
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.columns import parse_info_keys
from noisyrl.framework.data import NEXT_OBS, NOISE, OBS, Episode, Fragment
from noisyrl.framework.engine.dry_run import call_without_effects
from noisyrl.framework.engine.random_numbers import use_generator
from noisyrl.framework.engine.routine import Routine
from noisyrl.framework.networks.network import Model
from noisyrl.framework.seeding import SeedName, make_generator
from noisyrl.framework.tensor_envs.factory import TensorFactory

log = logging.getLogger(__name__)

_INFO = "info/"


class FusedCollector:
    """`launch_rollout` reads nothing on the host. `read_fragment` later returns the steps of many rollouts at once.

    Its state has the format of `Collector`'s, so a worker can continue its episodes.
    """

    def __init__(self, blueprint: Blueprint, factory: TensorFactory, network: Model, index: int) -> None:
        config, size = blueprint.config, blueprint.config.env.num_envs
        self._blueprint, self._streams = blueprint, tuple(range(index * size, (index + 1) * size))
        seed = blueprint.seed(SeedName.POLICY, index)
        self.policy: Policy = blueprint.build("policy", network, size, seed, exploring=True)
        self._noise_table = None
        if NoiseTable.is_needed(self.policy.noise):
            self._noise_table = NoiseTable(self.policy.noise, blueprint.seed(SeedName.NOISE_TABLE, index))
        self._stepper = factory.make_stepper(blueprint.spaces, size, blueprint.device)
        if keys := parse_info_keys(config):
            self._stepper.track_info(keys)
        with use_generator(make_generator(blueprint.seed(SeedName.ENVS, index), blueprint.device)):
            self._stepper.reset()
        self._episodes = TensorRing(count_segment_rounds(config) * config.algo.rollout_steps, blueprint.device)
        self._unread_row_count, self._is_restored = 0, False

    def connect(self, buffer: DeviceBuffer) -> None:
        """Allocates `buffer` for this policy's rows. Call it before the first rollout."""
        self._buffer, blueprint = buffer, self._blueprint
        if not self._is_restored:
            buffer.storage.truncate_episodes()
        row, episode_row = call_without_effects(self._take_step)
        buffer.storage.allocate(row)
        self._episodes.allocate(episode_row)
        self._routine = Routine(
            self._take_and_store_step,
            blueprint.engine,
            self.policy.generator,
            "the policy and environment",
            {"policy": self.policy},
            [*buffer.storage.tensors.values(), *self._episodes.tensors.values()],
            blueprint.config.algo.rollout_steps,
        )

    def get_rollout_extras(self) -> dict[str, Tensor]:
        """Returns what an on-policy batch has besides its stored rows."""
        streams = torch.tensor(self._streams, device=self._blueprint.device)
        extras = {"stream": streams.repeat(self._blueprint.config.algo.rollout_steps, 1)}
        return extras | ({NOISE: self.policy.noise.samples} if self.policy.noise.is_used_by_learner else {})

    def launch_rollout(self, length: int, step: int, version: int) -> None:
        self._unread_row_count += length
        self.policy.begin_rollout(step, version)
        self._routine(length)

    def read_fragment(self, step: int) -> Fragment:
        """Returns the steps since the last call, which began at `step` of the run."""
        row_count, env_count = self._unread_row_count, len(self._streams)
        rows = self._buffer.storage.read_newest(row_count)
        try:
            self._check_rows(rows, step)
        except InvalidEnvOutput:
            self._buffer.discard_newest(row_count)
            raise
        observation = {name: part.numpy(force=True) for name, part in self._stepper.observation.items()}
        fragment = convert_to_fragment(rows, observation, self._streams)
        if fragment.final_observations:
            ends = np.flatnonzero(fragment.terminated | fragment.truncated)
            columns = {name: array.take(ends).tolist() for name, array in self._episodes.read_newest(row_count).items()}
            scores, lengths = columns.pop("return"), columns.pop("length")
            keys = [name.removeprefix(_INFO) for name in columns]
            infos = [dict(zip(keys, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            steps, streams = (ends // env_count + 1) * env_count, ends % env_count + self._streams[0]
            fields = steps.tolist(), scores, lengths, streams.tolist(), *([infos] if keys else [])
            fragment.episodes = list(map(Episode, *fields))
        self._unread_row_count = 0
        return fragment

    def state_dict(self) -> dict[str, Any] | None:
        """None after an error, which leaves the environments ahead of the last returned fragment."""
        if self._unread_row_count:
            return None
        policy = self.policy.state_dict() | ({"steps": int(self._noise_table.step_count)} if self._noise_table else {})
        envs = {"tensors": self._stepper.tensors}
        return {"streams": list(self._streams), "is_first": self._stepper.is_first, "policy": policy, "envs": envs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        if self._noise_table is not None:
            self._noise_table.step_count.fill_(state["policy"]["steps"])
        self._is_restored = self._stepper.restore(state["envs"]["tensors"])
        if not self._is_restored:
            log.warning("The environment's state has other tensors than the stored one, so its episodes restart.")

    def close(self) -> None:
        pass

    @torch.no_grad()
    def _take_step(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        stepper = self._stepper
        observation = {name: part.clone() for name, part in stepper.observation.items()}
        if self._noise_table is not None:
            self._noise_table.begin_step(stepper.is_first)
        action, extras = self.policy.act_tensors(observation, stepper.is_first)
        result = stepper.step(action)
        episode_row = {"return": result.game_return, "length": result.game_length}
        episode_row |= {_INFO + key: values for key, values in result.game_info.items()}
        return make_row(observation, action, extras, result), episode_row

    def _take_and_store_step(self) -> list[Tensor]:
        row, episode_row = self._take_step()
        self._buffer.add(row)
        self._episodes.append(episode_row)
        return []

    def _check_rows(self, rows: Arrays, step: int) -> None:
        """Reports the first invalid output, since it may have caused the others."""
        env_count, codec, problems = len(self._streams), self._blueprint.spaces.observations, []
        for name, source in ("action", "The policy chose the action"), ("reward", "step() returned the reward"):
            if not (is_finite := np.isfinite(rows[name])).all():
                time, env_index = np.argwhere(~is_finite)[0, :2].tolist()
                problems.append((time * env_count + env_index, 1, f"{source} {rows[name][time, env_index]}."))
        for order, prefix in (0, OBS), (2, NEXT_OBS):
            arrays = {name: rows[prefix + name] for name in self._stepper.observation}
            try:
                flat_arrays = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
                check_observation_values(codec, flat_arrays)
            except InvalidValue as error:
                source = "" if isinstance(error, EmptyMaskError) else "get_observation() returned an invalid value: "
                problems.append((error.row or 0, order, f"{source}{error}"))
        if problems:
            index, _, problem = min(problems)
            context = f"That was in environment {index % env_count}, after {step + index - index % env_count:,} steps."
            raise InvalidEnvOutput(f"{problem} {context}")
