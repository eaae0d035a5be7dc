"""Steps environments with a policy, and returns the transitions as a fragment."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.batch import Mask, StepResult
from noisyrl.envs.calls import EnvCall
from noisyrl.envs.info import InfoAccumulator
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.observations import Arrays
from noisyrl.envs.validation import InvalidEnvOutput
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.columns import parse_info_keys
from noisyrl.framework.data import Episode, Fragment
from noisyrl.framework.networks.network import Model
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import SeedName

log = logging.getLogger(__name__)

_STREAM_ID_STRIDE = 2**32  # added to the id of a stream that has a gap, so that no steps are joined across it


@register("collector", "batched")
class Collector:
    """`index` is unique within a run, and determines the collector's seeds and stream ids."""

    def __init__(self, blueprint: Blueprint, factory: EnvFactory, network: Model, index: int) -> None:
        self.index, self._env_count = index, blueprint.config.env.num_envs
        size = self._env_count
        self._stores_stacks = blueprint.components["replay"].is_on_policy or "explorer" in blueprint.components
        self._rollout_steps = blueprint.config.algo.rollout_steps
        self._codec, self._actions = blueprint.spaces.observations, blueprint.spaces.actions
        self._streams = tuple(range(index * size, (index + 1) * size))
        self._is_first: Mask | None = np.ones(size, bool)  # None if no episode starts
        self._time: int | None = None  # the next row of the open fragment, if there is one
        seed = blueprint.seed(SeedName.POLICY, index)
        self.policy: Policy = blueprint.build("policy", network, size, seed, exploring=True)
        self._envs = factory.batch(blueprint.spaces, size)
        try:
            if keys := parse_info_keys(blueprint.config):
                self._envs.track_info(InfoAccumulator(keys, size, blueprint.validates_info_keys and index == 0))
            self._envs.reset(blueprint.seed(SeedName.ENVS, index))
        except BaseException:
            self._envs.close()
            raise

    @property
    def supports_append(self) -> bool:
        """Whether a caller may use the three parts of `collect`, which would bypass an override of it."""
        return type(self).collect is Collector.collect

    def collect(self, length: int, step: int, version: int) -> Fragment:
        """Takes `length` steps in each environment. `step` and `version` count the run's steps and updates."""
        fragment = self.begin_fragment(length, version)
        for time in range(0, length, self._rollout_steps):
            self.append_rollout(fragment, step + time * self._env_count, version)
        return self.end_fragment(fragment)

    def begin_fragment(self, length: int, version: int) -> Fragment:
        shape = (length, self._env_count)
        fragment = Fragment(
            observations=self._codec.allocate(length + 1, self._env_count),
            actions=self._actions.allocate(*shape),
            rewards=np.empty(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            final_observations={},
            streams=self._streams,
            version=version,
            is_valid=None if self._envs.result.is_valid is None else np.ones(shape, bool),
        )
        self._time = 0
        self._final_rows: list[Arrays] = []
        self._copies = [(fragment.observations[name], array) for name, array in self._envs.result.observation.items()]
        for destination, source in self._copies:
            destination[0] = source
        return fragment

    def append_rollout(self, fragment: Fragment, step: int, version: int) -> None:
        """Fills the next `algo.rollout_steps` rows of `fragment`, or as many as are left."""
        policy, envs, start = self.policy, self._envs, self._time or 0
        self._time = min(start + self._rollout_steps, len(fragment.rewards))
        policy.begin_rollout(step, version)
        for time in range(start, self._time):
            actions, extras = policy.act(envs.result.observation, self._is_first)
            fragment.actions[time] = actions
            if time == 0 and self._stores_stacks and policy.frame_stacks:
                fragment.first_stacks = policy.export_frame_stacks()
            if extras:
                _record_extras(fragment, time, extras)
            try:
                result = envs.step(actions)
            except InvalidEnvOutput as error:
                step += (time - start) * self._env_count
                raise InvalidEnvOutput(f"{error} The run had taken {step:,} steps.") from None
            fragment.rewards[time] = result.reward
            for destination, source in self._copies:
                destination[time + 1] = source
            self._is_first = None
            if result.may_have_flags:
                self._is_first = result.is_first
                self._record_episode_ends(fragment, time, result)

    def end_fragment(self, fragment: Fragment) -> Fragment:
        if rows := self._final_rows:
            fragment.final_observations = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        fragment.noise = self.policy.noise.export_for_gradient()
        self._time = None
        return fragment

    def call_envs(self, call: EnvCall) -> list[Any]:
        return self._envs.call_envs(call)

    def state_dict(self) -> dict[str, Any] | None:
        """None after an error, which leaves the environments ahead of the last returned fragment."""
        if self._time is not None:
            return None
        return {
            "streams": list(self._streams),
            "is_first": np.zeros(self._env_count, bool) if self._is_first is None else self._is_first.copy(),
            "policy": self.policy.state_dict(),
            "envs": self._envs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        is_restarted = self._envs.restore(state["envs"])
        if count := is_restarted.sum():
            log.warning("%d of %d environments cannot be restored, so their episodes restart.", count, self._env_count)
        self._is_first = state["is_first"] | is_restarted
        self._streams = tuple((state["streams"] + _STREAM_ID_STRIDE * is_restarted).tolist())

    def close(self) -> None:
        self._envs.close()

    def _record_episode_ends(self, fragment: Fragment, time: int, result: StepResult[NDArray[Any]]) -> None:
        fragment.terminated[time], fragment.truncated[time] = result.terminated, result.truncated
        self._final_rows.append(
            {name: array.compress(result.is_first, 0) for name, array in result.final_observation.items()}
        )
        if fragment.is_valid is not None:
            fragment.is_valid[time] = result.is_valid
        step, streams = (time + 1) * self._env_count, self._streams
        for index in result.is_game_over.nonzero()[0].tolist():
            info = {key: values.item(index) for key, values in result.game_info.items()} if result.game_info else None
            score, length = result.game_return.item(index), result.game_length.item(index)
            fragment.episodes.append(Episode(step, score, length, streams[index] % _STREAM_ID_STRIDE, info))


def _record_extras(fragment: Fragment, time: int, extras: Arrays) -> None:
    for name, extra in extras.items():
        if time == 0:
            fragment.extras[name] = np.empty((len(fragment.actions), *extra.shape), extra.dtype)
        fragment.extras[name][time] = extra
