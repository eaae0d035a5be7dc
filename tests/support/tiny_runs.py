"""Sub-second training runs, and helpers to inspect and compare them."""

import importlib
import json
from pathlib import Path

import numpy as np
import pandas as pd

import noisyrl
from noisyrl.framework.runs.checkpoints import Checkpoints
from noisyrl.framework.training.events import Evaluated

BASE_SETTINGS = {
    "env.num_envs": 2,
    "algo.hidden": [8],
    "algo.rollout_steps": 4,
    "train.total_steps": 240,
    "train.engine": "eager",
    "train.log_every_steps": 40,
    "eval.every_steps": 80,
    "eval.episodes": 2,
}
REPLAY_SETTINGS = {
    "algo.batch_size": 8,
    "algo.buffer_size": 100,
    "algo.learning_starts": 60,
    "algo.updates_per_step": 0.125,
}
PLUGIN_PATH = str(Path(__file__).with_name("tiny_plugin.py"))
WALK_SETTINGS = {"plugins": [PLUGIN_PATH], "env.id": "tiny_plugin:Walk"}

# A user module. Importing it creates a marker file next to it.
USER_MODULE_SOURCE = """
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

Path(__file__).with_suffix(".imported").touch()


class Pole(CartPoleEnv):
    pass


class Wrap(gym.Wrapper):
    pass


gym.register(f"{__name__}-v0", Pole, max_episode_steps=30)
"""


def make_settings(algorithm="noisy_dqn", overrides=None):
    return BASE_SETTINGS | (REPLAY_SETTINGS if "dqn" in algorithm else {}) | (overrides or {})


def make_cli_arguments(algorithm="noisy_dqn", overrides=None):
    return [algorithm, *(f"{key}={json.dumps(value)}" for key, value in make_settings(algorithm, overrides).items())]


def train(out, overrides=None, algorithm="noisy_dqn", **options):
    return noisyrl.train(algorithm, make_settings(algorithm, overrides), out, progress=False, **options)


def train_with_early_best(out):
    """Rewards are negative in the last third of this run, so its best checkpoint precedes its last."""
    hooks = importlib.import_module("tiny_plugin").hooks

    def set_reward_hook(event):
        if isinstance(event, Evaluated):
            hooks["step"] = (lambda: {"reward": -1.0}) if 160 <= event.step < 240 else dict

    hooks["event"] = set_reward_hook
    try:
        return train(out, WALK_SETTINGS | {"recorders": ["hooked"]})
    finally:
        hooks.clear()


def resume(run, overrides=None, **options):
    return noisyrl.resume(run, overrides, progress=False, **options)


def load_checkpoint_part(run, checkpoint="last", part="weights"):
    return Checkpoints(Path(run)).load(checkpoint, part)


def have_same_weights(first, second):
    return all(np.array_equal(array, second["network"][name]) for name, array in first["network"].items())


def assert_same_run(first, second, checkpoints=("last", "best"), tables=("episodes", "evals", "metrics")):
    for name in checkpoints:
        np.testing.assert_equal(load_checkpoint_part(first, name), load_checkpoint_part(second, name))
    for name in tables:
        frames = [
            pd.read_csv(Path(run, f"{name}.csv"), dtype=str).drop(
                columns=["train_seconds", "steps_per_second"], errors="ignore"
            )
            for run in (first, second)
        ]
        assert len(frames[0]) > 0
        pd.testing.assert_frame_equal(*frames)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
