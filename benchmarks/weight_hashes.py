"""Prints a hash of the final weights and the episode rows of short seeded runs, one line per run.

A refactoring must leave every line unchanged. Hashes depend on the processor and the library versions, so compare two
checkouts on one machine:

    python benchmarks/weight_hashes.py > after.txt && diff before.txt after.txt
"""

import argparse
import hashlib
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

import noisyrl

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMON = {"train.seed": 100, "train.total_steps": 1200, "train.engine": "traced", "eval.episodes": 2}
REPLAY = {"algo.learning_starts": 200, "algo.batch_size": 16, "algo.buffer_size": 700, "algo.hidden": [16]}
ALGORITHMS = {
    **dict.fromkeys(("a2c", "a3c", "noisy_a3c", "pqn"), {"algo.hidden": [16]}),  # noqa: RUF024
    "ppo": {"algo.hidden": [16], "algo.rollout_steps": 16},
    **dict.fromkeys(("ddpg", "sac", "td3"), REPLAY | {"env.id": "Pendulum-v1", "train.total_steps": 600}),
    **dict.fromkeys(("q_learning", "sarsa"), {"env.id": "FrozenLake-v1"}),  # noqa: RUF024
    **dict.fromkeys(("dqn", "double_dqn", "dueling_dqn", "noisy_dqn", "noisy_dueling_dqn", "per_dqn"), REPLAY),
    **dict.fromkeys(("c51", "qr_dqn", "rainbow", "soft_q", "bootstrapped_dqn"), REPLAY),
}
PREFETCH = REPLAY | {"algo.buffer_size": 5000, "train.total_steps": 6000, "algo.draw_ahead": 0.1, "env.num_envs": 1}
VARIANTS = {
    "prefetch": ("noisy_dqn", PREFETCH),
    "prefetch, 4 environments": ("dqn", PREFETCH | {"env.num_envs": 4, "algo.n_step": 3, "env.id": "Acrobot-v1"}),
    "prefetch, not normalised": ("dqn", PREFETCH | {"algo.normalise_observations": False}),
    "frame stack, replay": ("noisy_dqn", PREFETCH | {"env.frame_stack": 3, "env.num_envs": 2}),
    "frame stack, rollout": ("a2c", {"env.frame_stack": 3, "env.num_envs": 3}),
    "noise per episode": ("noisy_dqn", REPLAY | {"algo.noise_hold": "episode", "env.num_envs": 3}),
    "action masks": ("noisy_dqn", REPLAY | {"env.id": "Taxi-v4", "env.num_envs": 2}),
    "continuous actions": ("ppo", {"env.id": "Pendulum-v1", "algo.rollout_steps": 32}),
    "explorer": ("dqn", REPLAY | {"plugins": [str(EXAMPLES / "rnd.py")], "explorer.name": "rnd"}),
    "32 environments": ("a2c", {"env.num_envs": 32, "train.total_steps": 6400}),
    "atari": (
        "dqn",
        REPLAY
        | {
            "env.id": "ALE/Breakout-v5",
            "env.num_envs": 2,
            "env.kwargs": {"episodic_life": True},
            "train.total_steps": 600,
            "eval.episodes": 0,
        },
    ),
}


def compute_hash(algorithm: str, settings: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as directory:
        run = noisyrl.train(algorithm, COMMON | settings, Path(directory, "run"), progress=False)
        weights = noisyrl.load(run, checkpoint="last").network.state_dict()
        tables = [run.episodes, run.evals.drop(columns="train_seconds", errors="ignore")]
    weights_hash = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values()))
    tables_hash = hashlib.sha256("".join(map(pd.DataFrame.to_csv, tables)).encode())
    return f"{weights_hash.hexdigest()[:16]} {tables_hash.hexdigest()[:16]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects runs by name")
    pattern = parser.parse_args().pattern
    logging.getLogger("noisyrl").setLevel(logging.ERROR)
    cases = {f"local {name}": (name, settings) for name, settings in ALGORITHMS.items()}
    cases |= {f"local {name}": case for name, case in VARIANTS.items()}
    workers = {"runtime.workers": 2, "runtime.mode": "sync"}
    cases |= {f"workers {name}": (name, settings | workers) for name, settings in ALGORITHMS.items()}
    for name, case in cases.items():
        if re.search(pattern, name):
            print(compute_hash(*case), name, flush=True)


if __name__ == "__main__":
    main()
