"""The script behind the run and the comparison beside it, which noisyrl 0.1.0 made under Python 3.11."""

from dataclasses import dataclass

import gymnasium as gym

import noisyrl

PRICES = [1.0, 10.0, 100.0]


@dataclass
class Rules:
    length: int = 5


class Shop(gym.Env):
    observation_space = gym.spaces.Discrete(6)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        reward = sum(PRICES[:2]) * (action == self.step_count % 2) + self.np_random.integers(3)
        return self.step_count, float(reward), self.step_count == Rules().length, False, {}


gym.register("Shop-v0", Shop)
SETTINGS = {"env.num_envs": 2, "train.total_steps": 160, "eval.every_steps": 80, "eval.episodes": 4}


def train(output_directory, seed=0):
    return noisyrl.train("q_learning", SETTINGS | {"train.seed": seed}, output_directory, env=Shop, progress=False)


def compare(output_directory, seed_count=2):
    overrides = SETTINGS | {"env.id": "Shop-v0"}
    return noisyrl.compare(
        "q_learning", overrides=overrides, seeds=seed_count, out=output_directory, jobs=1, progress=False
    )


if __name__ == "__main__":
    train("run")
    compare("comparison")
