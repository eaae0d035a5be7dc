"""An environment that mimics an external simulator: it locks a licence file, starts a process, and can fail."""

import fcntl
import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd


class Simulator(gym.Env):
    """Observes its episode's seed and step, and logs its events to `directory`.

    Instance `faulty_index` triggers `fault` at its step `fault_step`: once per run, unless `fault` is "raise always".
    """

    observation_space = gym.spaces.Box(0, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(
        self, directory, index=0, fault=None, faulty_index=0, fault_step=30, delay=0.0, faulty_delay=0, has_child=False
    ):
        self._directory, self._index, self._step_count = Path(directory), index, 0
        self._fault, self._fault_step = fault if index == faulty_index else None, fault_step
        self._delay = faulty_delay if index == faulty_index and faulty_delay else delay
        self._licence = (self._directory / f"licence{index}").open("w")
        fcntl.flock(self._licence, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if another instance has this index
        self._child = subprocess.Popen(["sleep", "600"]) if has_child else None
        self._log_event("open", self._child.pid if self._child else 0)

    def reset(self, *, seed=None, options=None):
        self._state = np.array([seed % 2**20, 0], np.float32)
        self._log_event("reset", seed)
        return self._state, {}

    def step(self, action):
        self._step_count += 1
        time.sleep(self._delay)
        marker, is_due = self._directory / "fault_triggered", self._step_count == self._fault_step
        if self._fault and is_due and (self._fault == "raise always" or not marker.exists()):
            marker.touch()
            self._trigger_fault()
        self._state = self._state + np.array([0, 1], np.float32)
        return self._state, float(action), False, bool(self._state[1] == 7), {}

    def close(self):
        if self._child:
            self._child.kill()
            self._child.wait()
        self._log_event("close")
        self._licence.close()

    def _trigger_fault(self):
        if self._fault == "hang":
            time.sleep(600)
        elif self._fault.startswith("raise"):
            raise ValueError("the solver diverged")
        else:
            os.kill(os.getpid(), {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}[self._fault])

    def _log_event(self, event, value=0):
        with (self._directory / "events.csv").open("a") as file:
            file.write(f"{event},{self._index},{os.getpid()},{value}\n")


def make_simulator_overrides(directory, **kwargs):
    return {
        "plugins": [__file__],
        "env.id": "simulators:Simulator",
        "env.index_kwarg": "index",
        "env.kwargs": {"directory": str(directory), **kwargs},
        "eval.max_episode_steps": 100,
    }


def read_events(directory):
    return pd.read_csv(Path(directory, "events.csv"), names=["event", "index", "pid", "value"])
