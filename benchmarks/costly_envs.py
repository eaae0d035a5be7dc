"""CartPole with the step time of a slow simulator."""

import random
import time
from pathlib import Path
from typing import Any

import gymnasium as gym


class Costly(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))

    def step(self, action: Any) -> Any:
        self.simulate_cost()
        return super().step(action)

    def simulate_cost(self) -> None:
        raise NotImplementedError


class Burns(Costly):
    """1 ms of CPU per step."""

    def simulate_cost(self) -> None:
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass


class Waits(Costly):
    """5 ms per step, as for a simulator on another machine."""

    def simulate_cost(self) -> None:
        time.sleep(0.005)


class Uneven(Costly):
    """Steps of 50-500 ms and resets of 2 s. Every step of instance 0 takes 500 ms. Logs its busy intervals."""

    def __init__(self, directory: str, index: int) -> None:
        super().__init__()
        self._log_path, self._index, self._random = Path(directory, f"{index}.csv"), index, random.Random(index)

    def reset(self, **options: Any) -> Any:
        self._wait(2.0)
        return super().reset(**options)

    def simulate_cost(self) -> None:
        self._wait(0.5 if self._index == 0 else 0.05 * 10 ** self._random.random())

    def _wait(self, seconds: float) -> None:
        start_time = time.time()
        time.sleep(seconds)
        with self._log_path.open("a") as log:
            log.write(f"{start_time},{time.time()}\n")
