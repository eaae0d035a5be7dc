"""Atari games, through ale-py's native vector environment or EnvPool."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from noisyrl.envs.batch import Mask, StepResult
from noisyrl.envs.envpool_env import AtariPoolEnv
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.spaces import ResetSample, Spaces
from noisyrl.envs.vector import VectorBatch
from noisyrl.errors import UsageError, suggest_name

# The protocol of Machado et al. (2018), with DQN's preprocessing. The id adds the game and the sticky actions.
_PROTOCOL: dict[str, Any] = {
    "frameskip": 4,
    "maxpool": True,
    "grayscale": True,
    "img_height": 84,
    "img_width": 84,
    "noop_max": 30,
    "use_fire_reset": False,
    "full_action_space": False,
    "max_num_frames_per_episode": 108_000,
    "reward_clipping": True,
    "episodic_life": False,
    "num_threads": None,  # the factory's `thread_count`
}
_EMULATOR_FRAME_RATE = 60
_FROM_SPEC = ("game", "repeat_action_probability")
_STANDARD_KWARGS = {"full_action_space": False, "max_num_frames_per_episode": 108_000}
_INFO_KEYS = ("lives", "frame_number", "episode_frame_number")

_Opener = Callable[[Mapping[str, Any], int], Any]


def is_standard_atari(spec: EnvSpec, kwargs: Mapping[str, Any], interface_version: int) -> bool:
    """Whether `spec` is one of ale-py's standard specs. The protocol would override the kwargs of any other."""
    if not str(spec.entry_point).startswith("ale_py") or "obs_type" in kwargs:
        return False
    others = {name: value for name, value in spec.kwargs.items() if name not in _FROM_SPEC}
    is_standard = any(others == _STANDARD_KWARGS | {"frameskip": frameskip} for frameskip in (1, 4, (2, 5)))
    is_unwrapped = spec.max_episode_steps is None and not spec.additional_wrappers
    return spec.kwargs.keys() >= set(_FROM_SPEC) and (interface_version == 1 or (is_standard and is_unwrapped))


class AtariFactory(EnvFactory):
    frame_stack = 4
    uses_threads = True

    def __init__(self, spec: EnvSpec, kwargs: Mapping[str, Any], uses_envpool: bool = False) -> None:
        self._open_envs: _Opener = AtariPoolEnv if uses_envpool else _open_ale_envs
        self._options = _PROTOCOL | {name: spec.kwargs[name] for name in _FROM_SPEC}
        for name in kwargs.keys() - self._options.keys():
            raise UsageError(f"env.kwargs: Atari has no option '{name}'. {suggest_name(name, self._options)}")
        self._options |= kwargs

    @property
    def frame_rate(self) -> float:
        return _EMULATOR_FRAME_RATE / self._options["frameskip"]

    def for_rendering(self) -> Self:
        """An evaluation factory whose observations are in colour and at full resolution."""
        factory = self.for_evaluation()
        assert isinstance(factory, type(self))
        factory._options = self._options | {"grayscale": False, "img_height": 210, "img_width": 160}
        return factory

    def sample(self) -> ResetSample:
        with closing(self._open_envs(self._options | {"num_threads": 1}, 1)) as envs:
            frame = envs.reset(seed=0)[0][0, 0]
            screen = gym.spaces.Box(0, 255, frame.shape, np.uint8)
            time_limit = self._options["max_num_frames_per_episode"] // self._options["frameskip"]
            return ResetSample(screen, envs.single_action_space, frame, {}, time_limit, False, self.interface_version)

    def batch(self, spaces: Spaces, size: int, step_cap: int | None = None) -> "AtariBatch":
        options = dict(self._options)
        if options["num_threads"] is None:
            options["num_threads"] = min(size, self.thread_count)
        if self.is_for_evaluation:
            options["episodic_life"] = False
            if step_cap:  # the cap ends a game, so the emulator's limit must be larger
                min_frames = 2 * step_cap * options["frameskip"] + options["noop_max"]
                frame_limit = max(min_frames, options["max_num_frames_per_episode"])
                options["max_num_frames_per_episode"] = min(frame_limit, 2**31 - 1)
        return AtariBatch(self._open_envs(options, size), options, spaces, step_cap)


def _open_ale_envs(options: Mapping[str, Any], size: int) -> Any:
    from ale_py import ALEInterface, LoggerMode
    from ale_py.vector_env import AtariVectorEnv

    ALEInterface.setLoggerMode(LoggerMode.Error)
    # Clipping, lives and stacks are handled outside, so that scores stay raw and the replay gets single frames.
    overrides = {"reward_clipping": False, "episodic_life": False, "stack_num": 1, "autoreset_mode": "SameStep"}
    return AtariVectorEnv(num_envs=size, **{**options, **overrides})


class AtariBatch(VectorBatch):
    def __init__(self, envs: Any, options: Mapping[str, Any], spaces: Spaces, step_cap: int | None) -> None:
        super().__init__(spaces, envs.num_envs)
        (self._observation,) = self.result.observation.values()
        (self._final_observation,) = self.result.final_observation.values()
        self._envs, self._step_cap, self._lives = envs, step_cap, np.zeros(envs.num_envs, np.int64)
        self._clips_rewards, self._life_ends_episode = options["reward_clipping"], options["episodic_life"]

    def reset(self, seed: np.random.SeedSequence) -> None:
        self._seed, self._generation = seed, 0
        self._start_games()

    def step(self, actions: NDArray[Any], is_active: Mask | None = None) -> StepResult[NDArray[Any]]:
        frames, raw_reward, terminated, truncated, info = self._envs.step(actions)
        self._observation[:] = frames[:, 0]
        self._record_rewards(np.clip(raw_reward, -1, 1) if self._clips_rewards else raw_reward, raw_reward)
        has_lost_life = (info["lives"] < self._lives) & self._life_ends_episode
        self._lives = info["lives"].copy()
        has_ended = terminated | truncated
        was_reset = has_ended & ("final_obs" in info)  # ALE resets in the same step, and EnvPool does not
        is_game_over = has_ended | self._find_capped_games(self._step_cap) if self._step_cap else has_ended
        if self._info is not None:  # after a reset, `info` describes the next game
            self._info.add_steps({name: info[name] for name in _INFO_KEYS if name in info}, ~was_reset)
        if (is_game_over | has_lost_life).any():
            self._final_observation[:] = self._observation
            if was_reset.any():
                self._final_observation[was_reset] = info["final_obs"][was_reset, 0]
            is_capped = is_game_over & ~has_ended
            self._record_ends(terminated | has_lost_life, truncated | is_capped, is_game_over, is_active)
            if (needs_reset := is_game_over & ~was_reset).any():
                self._observation[:] = self._reset_envs(options={"reset_mask": needs_reset})[:, 0]
        return self.result

    def state_dict(self) -> dict[str, Any]:
        return {"generation": self._generation}

    def restore(self, state: dict[str, Any]) -> Mask:
        """The vector environment cannot save its state, so every game restarts, with unused seeds."""
        self._generation = state.get("generation", 0) + 1
        self._start_games()
        return np.ones(len(self._observation), bool)

    def close(self) -> None:
        self._envs.close()

    def _start_games(self) -> None:
        size = len(self._observation)
        seeds = self._seed.generate_state(size * (self._generation + 1))[-size:] >> 1
        self._observation[:] = self._reset_envs(seed=seeds.astype(np.int64))[:, 0]
        self._reset_statistics()

    def _reset_envs(self, **arguments: Any) -> NDArray[np.uint8]:
        frames, info = self._envs.reset(**arguments)
        self._lives = info["lives"].copy()
        return frames
