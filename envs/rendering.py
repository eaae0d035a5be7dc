"""Records one environment of a batch, without changing the behaviour of any."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from noisyrl.envs.atari import AtariFactory
from noisyrl.envs.batch import EnvBatch, Mask, StepResult
from noisyrl.envs.envpool_env import PoolEnv
from noisyrl.envs.episode_recorder import EpisodeSummary
from noisyrl.envs.factory import GymFactory
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.observations import Arrays
from noisyrl.envs.serial import SerialBatch
from noisyrl.envs.spaces import ResetSample, Spaces
from noisyrl.envs.vector_batch import VectorEnvBatch
from noisyrl.envs.vector_factory import VectorFactory
from noisyrl.envs.vector_layers import Vector
from noisyrl.envs.wrappers import Env
from noisyrl.errors import UsageError
from noisyrl.extras import make_missing_extra_error

DEFAULT_FRAME_RATE = 15


class RecordingComplete(Exception):
    """The recorded environment has finished all its episodes."""


class RenderingEnvFactory(EnvFactory):
    """Its batch behaves as `factory`'s does, and passes each frame of the environment `env_index` to `add_frame`.

    `games` lists the recorded games that have ended, and `size` is that of the last batch.
    """

    def __init__(self, factory: EnvFactory, add_frame: Callable[[Any, float], None]) -> None:
        self.frame_stack, self.indices = factory.frame_stack, factory.indices
        self._factory, self.add_frame = factory.for_evaluation(), add_frame
        self.env_index, self.size = 0, 1
        self.games: list[EpisodeSummary] = []

    def for_evaluation(self) -> "RenderingEnvFactory":
        return self

    def sample(self) -> ResetSample:
        return self._factory.sample()

    def batch(self, spaces: Spaces, size: int, step_cap: int | None = None) -> Any:
        factory, self.size = self._factory, size
        if isinstance(factory, AtariFactory):
            return _RecordedAtari(factory.batch(spaces, size, step_cap), self, factory.for_rendering(), step_cap)
        if spaces.vector is not None:
            vector_factory = factory.get_vector_factory() if isinstance(factory, GymFactory) else factory
            assert isinstance(vector_factory, VectorFactory)
            return _RecordedVectorEnv(vector_factory.batch(spaces, size, step_cap, should_render=True), self)
        assert isinstance(factory, GymFactory)
        if factory.uses_vector_cartpole(size):
            return _RecordedCartPole(factory.batch(spaces, size, step_cap), self)

        def make_env(env_index: int) -> Env:
            is_recorded = env_index == self.env_index
            env = factory.make(step_cap, factory.indices[env_index], should_render=is_recorded)
            return _FrameCaptureWrapper(env, self) if is_recorded else env

        return RecordedBatch(SerialBatch(make_env, spaces, size), self)

    def render_frame(self, env: Env | Vector) -> None:
        try:
            frame = _render_sub_env(env, self.env_index) if isinstance(env, VectorEnv) else env.render()
        except gym.error.DependencyNotInstalled:
            raise make_missing_extra_error("Rendering this environment", "video") from None
        except NotImplementedError:
            frame = None
        if frame is None:
            raise UsageError(
                "Cannot record the environment: render() returned no image in 'rgb_array' mode; "
                "expected a [height, width, 3] array."
            )
        self.add_frame(frame, env.metadata.get("render_fps") or DEFAULT_FRAME_RATE)


def _render_sub_env(envs: Vector, env_index: int) -> Any:
    core = envs.unwrapped
    if isinstance(core, PoolEnv):
        return core.render_env(env_index)
    if isinstance(core, SyncVectorEnv):  # its `render` would draw every environment
        core.envs[env_index].unwrapped.render_mode = "rgb_array"
        return core.envs[env_index].render()
    if envs.render_mode != "rgb_array":
        if isinstance(core, AsyncVectorEnv):
            raise UsageError("Cannot record an AsyncVectorEnv unless its function takes render_mode and passes it on.")
        core.render_mode = "rgb_array"
    frames = envs.render()
    return None if frames is None else frames[env_index]


class _FrameCaptureWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Defers an episode's first frame to its first step, since a batch also resets episodes that it never steps."""

    def __init__(self, env: Env, factory: RenderingEnvFactory) -> None:
        super().__init__(env)
        self._factory = factory

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._is_first = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._is_first:
            self._is_first = False
            self._factory.render_frame(self.env)
        result = self.env.step(action)
        self._factory.render_frame(self.env)
        return result


class RecordedBatch:
    def __init__(self, batch: EnvBatch, factory: RenderingEnvFactory) -> None:
        self._batch, self._factory, self._env_index = batch, factory, factory.env_index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        index = self._env_index
        if is_active is not None and not is_active[index]:
            raise RecordingComplete
        self._render_observation(self._batch.result.observation, actions)
        result = self._batch.step(actions, is_active)
        if result.is_game_over[index]:
            self._render_observation(result.final_observation, None)
            self._factory.games.append(EpisodeSummary(result.game_return.item(index), result.game_length.item(index)))
        return result

    def _render_observation(self, observation: Arrays, actions: NDArray[Any] | None) -> None:
        """`actions` is None for a final observation. A serial environment renders through its wrapper instead."""


class _RecordedVectorEnv(RecordedBatch):
    """Same-step autoreset discards a final state before it can be rendered, so its episodes lack their last frame."""

    def __init__(self, batch: VectorEnvBatch, factory: RenderingEnvFactory) -> None:
        super().__init__(batch, factory)
        self._vector_batch, self._has_stepped = batch, False
        batch.on_episode_end = self._render_final_state

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        if is_active is not None and not self._has_stepped:  # a fixed size exceeds the number of episodes
            self._factory.size = int(is_active.sum())
        self._has_stepped = True
        return super().step(actions, is_active)

    def _render_observation(self, observation: Arrays, actions: NDArray[Any] | None) -> None:
        if actions is not None and not self._vector_batch.will_skip_step(self._env_index):
            self._factory.render_frame(self._vector_batch.envs)

    def _render_final_state(self, is_final: Mask) -> None:
        if is_final[self._env_index]:
            self._factory.render_frame(self._vector_batch.envs)


class _RecordedCartPole(RecordedBatch):
    """The observation is the whole state, so one serial CartPole can render any environment of the batch."""

    def __init__(self, batch: EnvBatch, factory: RenderingEnvFactory) -> None:
        super().__init__(batch, factory)
        self._renderer: Any = CartPoleEnv(render_mode="rgb_array")

    def close(self) -> None:
        with closing(self._batch):
            self._renderer.close()

    def _render_observation(self, observation: Arrays, actions: NDArray[Any] | None) -> None:
        (states,) = observation.values()
        self._renderer.state = states[self._env_index]
        self._factory.render_frame(self._renderer)


class _RecordedAtari(RecordedBatch):
    """The batch returns only preprocessed frames, so a replica with the same seeds and actions supplies the screen."""

    def __init__(
        self, batch: EnvBatch, factory: RenderingEnvFactory, screen_factory: AtariFactory, step_cap: int | None
    ) -> None:
        super().__init__(batch, factory)
        # A game's seed depends on its index, so the replica has every index up to the recorded one.
        self._replica = screen_factory.batch(Spaces.from_sample(screen_factory.sample()), self._env_index + 1, step_cap)
        self._frame_rate = screen_factory.frame_rate

    def reset(self, seed: np.random.SeedSequence) -> None:
        self._batch.reset(seed)
        self._replica.reset(seed)

    def close(self) -> None:
        with closing(self._batch):
            self._replica.close()

    def _render_observation(self, observation: Arrays, actions: NDArray[Any] | None) -> None:
        result = self._replica.result
        (screens,) = (result.final_observation if actions is None else result.observation).values()
        self._factory.add_frame(screens[-1], self._frame_rate)
        if actions is not None:
            self._replica.step(actions[: len(screens)])
