"""One task as a single environment, in Gymnasium's vector environments, and as a batched simulator.

An observation is (episode id, step index), and the reward is the new step index. An episode lasts 1 + id % 5 steps, and
is terminated if its id is even, else truncated. Action `step index % 3` is masked. Every output buffer is reused.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

MODES = [mode.value for mode in AutoresetMode]
OBSERVATION_SPACE = spaces.Box(0, 2**20, (2,), np.float32)


def compute_length(episode_id):
    return 1 + episode_id % 5


def draw_frame(observation):
    return np.full((16, 16, 3), 40 * observation[1], np.uint8)


class Clock(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space, action_space = OBSERVATION_SPACE, spaces.Discrete(3)

    def __init__(self, reuses_buffer=True):
        self.state, self.reuses_buffer = np.zeros(2, np.float32), reuses_buffer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.np_random.integers(2**20), 0
        return self.observe(), {"action_mask": np.arange(3) != 0, "time": -100.0}

    def step(self, action):
        assert action != self.state[1] % 3, "a masked action was taken"
        self.state[1] += 1
        episode_id, time = self.state.tolist()
        has_ended = time == compute_length(episode_id)
        terminated = has_ended and episode_id % 2 == 0
        info = {"action_mask": np.arange(3) != time % 3, "time": time}
        if terminated:
            info["goal"] = {"is_reached": np.True_}
        return self.observe(), time, terminated, has_ended and not terminated, info

    def observe(self):
        return self.state if self.reuses_buffer else self.state.copy()

    def render(self):
        return draw_frame(self.state)


class Clocks(VectorEnv):
    """It honours `reset_mask` only if autoreset is disabled. An episode that `is_endless` must be cut by a step cap."""

    single_observation_space, single_action_space = OBSERVATION_SPACE, spaces.Discrete(3)

    def __init__(self, num_envs, mode="NextStep", is_endless=False):
        self.num_envs, self.mode, self.is_endless = num_envs, AutoresetMode(mode), is_endless
        self.metadata = {"autoreset_mode": self.mode, "render_fps": 10}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state, self.rewards = np.zeros((num_envs, 2), np.float32), np.zeros(num_envs)
        self.terminated, self.truncated = np.zeros(num_envs, bool), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        is_partial = options and self.mode is AutoresetMode.DISABLED
        self.restart(options["reset_mask"] if is_partial else np.ones(self.num_envs, bool))
        self.terminated[:] = self.truncated[:] = False
        return self.state, self.make_info()

    def step(self, actions):
        was_over = (self.terminated | self.truncated) & (self.mode is AutoresetMode.NEXT_STEP)
        assert (was_over | (np.asarray(actions) != self.state[:, 1] % 3)).all(), "a masked action was taken"
        self.state[:, 1] += 1
        self.restart(was_over)
        episode_ids, times = self.state.T
        has_ended = (times == compute_length(episode_ids)) & ~(self.is_endless & (episode_ids % 3 == 0))
        self.rewards[:] = np.where(was_over, 1000, times)  # the reward of a reset step has no meaning
        self.terminated[:] = has_ended & (episode_ids % 2 == 0)
        self.truncated[:] = has_ended & ~self.terminated
        info = self.make_info()
        if self.mode is AutoresetMode.SAME_STEP and has_ended.any():
            finals = {"final_obs": self.state.copy(), "final_info": info}
            self.restart(has_ended)
            info = self.make_info() | finals
        return self.state, self.rewards, self.terminated, self.truncated, info

    def restart(self, is_selected):
        self.state[is_selected] = 0
        self.state[is_selected, 0] = self.np_random.integers(2**20, size=is_selected.sum())

    def make_info(self):
        times = self.state[:, 1]
        goal = {"is_reached": np.ones(self.num_envs, bool), "_is_reached": self.terminated.copy()}
        return {"action_mask": np.arange(3) != times[:, None] % 3, "time": np.where(times, times, -100), "goal": goal}

    def render(self):
        return [draw_frame(observation) for observation in self.state]


def make_sync(num_envs, mode="NextStep"):
    return SyncVectorEnv([Clock] * num_envs, copy=False, autoreset_mode=mode)


def make_async(num_envs, mode="NextStep", shared_memory=True):
    creators = [lambda: Clock(reuses_buffer=mode != "SameStep")] * num_envs
    return AsyncVectorEnv(creators, shared_memory, copy=False, context="fork", autoreset_mode=mode)


def make_wrapped(num_envs, mode="NextStep"):
    return gym.wrappers.vector.RecordEpisodeStatistics(make_sync(num_envs, mode))


def make_six_clocks():
    return Clocks(6)
