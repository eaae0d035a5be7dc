"""Trains on seeds that no setting was tuned on, and scores each run's best checkpoint on fresh episodes."""

import json
import logging
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

import cyclopts
from contenders import RESULTS
from records import count_reliable_episodes
from stopwatch import print_row
from workloads import get_tensor_id

import noisyrl
from noisyrl.framework.config.presets import list_presets
from noisyrl.framework.config.resolve import load_config

EXAMPLES = Path(__file__).parents[1] / "examples"
RESCALED_ENVS = Path(__file__).with_name("rescaled_envs.py")
OPERATIONS_ENVS = Path(__file__).with_name("operations_envs.py")


class Task(NamedTuple):
    title: str
    source: str
    overrides: tuple[str, ...]
    goal: float
    episode_count: int
    seed_count: int
    scoring_overrides: tuple[str, ...] = ()


# By preset directory: the goal score, the evaluation episode count, and the seed count.
SOLVE_CRITERIA = {
    "cartpole": (475, 100, 5),
    "acrobot": (-100, 100, 5),
    "mountaincar": (-110, 100, 5),
    "lunarlander": (200, 100, 5),
    "doorkey": (0.9, 1000, 5),
    "pendulum": (-170, 100, 5),
    "frozenlake": (0.7, 1000, 5),
    "cliffwalking": (-13, 1, 5),
    "deepsea": (10_000, 0, 5),
}
TENSOR_PRESETS = (
    *("cartpole/fastest", "cartpole/noisy_dqn", "acrobot/fastest", "acrobot/a3c"),
    *("mountaincar/fastest", "pendulum/sac", "pendulum/ppo"),
)
MIN_SAFE_PATH_RETURN = -19  # a CliffWalking return from -15 down to this reaches the goal and avoids the edge
# No default was tuned on these, except FrozenLake and Chain, on seeds below 100.
# A random policy scores about -1,200 on Pendulum, and the best on Chain is 11.
HELD_OUT = {
    "Taxi": (("env.id=Taxi-v4",), 7.5, 1000),
    "FrozenLake": (("env.id=FrozenLake-v1",), 0.70, 1000),
    "Chain of 20 (sparse rewards)": (("env.id=noisyrl/Chain-v0", "env.kwargs.length=20"), 10, 10),
    "Pendulum, 5 actions, rewards x 10,000": ((f"env.id={RESCALED_ENVS}:make_large_reward_pendulum",), -2e6, 100),
    "Pendulum, 5 actions, badly scaled observations": ((f"env.id={RESCALED_ENVS}:make_shifted_pendulum",), -200, 100),
    "Taxi with no time limit": (
        ("env.id=Taxi-v4", "env.kwargs.max_episode_steps=-1", "eval.max_episode_steps=200"),
        *(7.5, 1000),
    ),
}


def build_tensor_task(preset: str) -> Task:
    """Train on the tensor version of the preset's environment, and score on Gymnasium's."""
    env = load_config(preset).env.id
    overrides = (f"env.id={get_tensor_id(env)}", "train.iteration=fused")
    criteria = SOLVE_CRITERIA[preset.split("/")[0]]
    return Task(f"{preset} on {get_tensor_id(env)}", preset, overrides, *criteria, (f"env.id={env}",))


def list_operations_tasks() -> list[Task]:
    """Each run stops once an evaluation is a fifth of the way from its goal to the optimum, which is 1."""
    cases = [
        ("4 demands", "MatchDemands", (), ("ppo", "noisy_dqn"), 0.9),
        ("10 demands", "MatchDemands", ("env.kwargs.item_count=10",), ("ppo", "noisy_dqn"), 0.9),
        ("supplier and quantity", "ChooseSupplier", (), ("ppo", "sac"), 0.95),
        ("a cue after 20 steps", "RecallCue", ("algo.recurrent=gru", "eval.episodes=32"), ("ppo", "noisy_dqn"), 0.95),
    ]
    return [
        Task(
            *(f"{algorithm} on {title}", algorithm),
            (f"env.id={OPERATIONS_ENVS}:{env}", f"train.stop_at_return={goal + (1 - goal) / 5}", *overrides),
            *(goal, 100, 5),
        )
        for title, env, overrides, algorithms, goal in cases
        for algorithm in algorithms
    ]


def list_tasks(suite: str) -> list[Task]:
    if suite == "tensor":
        return list(map(build_tensor_task, TENSOR_PRESETS))
    if suite == "operations":
        return list_operations_tasks()
    if suite == "presets":
        return [
            Task(name, name, (), *SOLVE_CRITERIA[directory])
            for name in list_presets()
            if (directory := name.split("/")[0]) in SOLVE_CRITERIA
        ]
    if suite == "examples":
        munchausen = (f"plugins={EXAMPLES}/munchausen_dqn.py", "train.total_steps=50000", "eval.every_steps=5000")
        return [
            *(
                Task(f"munchausen_dqn {override}", "munchausen_dqn", (*munchausen, override), 475, 100, 5)
                for override in ("train.engine=compiled", "runtime.workers=2")
            ),
            *(
                Task(" ".join([file, *overrides]), str(EXAMPLES / file), overrides, 0.9, 1, 5)
                for file in ("rnd_dqn.yaml", "rnd_ppo.yaml")
                for overrides in ((), ("explorer.name=null",))
            ),
        ]
    if suite == "defaults":
        return [
            Task(f"{algorithm} on {title}", algorithm, *task, 3)
            for algorithm in ("noisy_dqn", "dqn", "noisy_a3c")
            for title, task in HELD_OUT.items()
        ]
    return [
        Task(f"{name} {mode} {count}", name, (f"runtime.workers={count}", f"runtime.mode={mode}"), goal, episodes, 3)
        for directory, (goal, episodes, _) in list(SOLVE_CRITERIA.items())[:2]
        for name in (f"{directory}/noisy_dqn", f"{directory}/noisy_a3c")
        for mode in ("sync", "async")
        for count in (2, 4)
    ]


def train_and_score(task: Task, seed: int, overrides: tuple[str, ...]) -> dict[str, Any]:
    logging.getLogger("noisyrl").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        run = noisyrl.train(task.source, [*task.overrides, *overrides, f"train.seed={seed}"], directory, progress=False)
        values, summary = run.stored_config().values, run.summary
        result = {"task": task.title, "algorithm": values["algo.name"], "env": values["env.id"], "seed": seed}
        result |= {name: summary[name] for name in ("steps", "total_seconds", "engine")}
        result["curve"] = run.evals[["step", "mean_return"]].to_dict("list")
        if task.source.startswith("deepsea/"):
            return result | {"score": count_reliable_episodes(run)}
        score = noisyrl.evaluate(run, task.episode_count, seed=seed, overrides=task.scoring_overrides)
        return result | {"score": score.mean_return}


def is_solved(task: Task, score: float) -> bool:
    if task.source.startswith("deepsea/"):  # its score is an episode count
        return score <= task.goal
    return MIN_SAFE_PATH_RETURN <= score < task.goal if task.source == "cliffwalking/sarsa" else score >= task.goal


def main(
    suite: Literal["presets", "workers", "defaults", "examples", "tensor", "operations"] = "presets",
    *overrides: str,
    only: str = "",
    first_seed: int = 100,
    seeds: int | None = None,
    jobs: int = 2,
    results: Path = RESULTS / "scores.jsonl",
) -> None:
    """Print a table with every seed's score. `--only` selects the rows whose title matches that pattern.

    The suite `tensor` trains on tensor environments, and scores on Gymnasium's. Each run also appends a line to
    `--results`, which `charts.py curves` plots.
    """
    tasks = [task for task in list_tasks(suite) if re.search(only, task.title)]
    results.parent.mkdir(parents=True, exist_ok=True)
    print_row("Task", "Steps", "Goal", "Solved", f"Scores, from seed {first_seed}", "Seconds", is_header=True)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures_by_task = [
            [
                pool.submit(train_and_score, task, first_seed + offset, overrides)
                for offset in range(seeds or task.seed_count)
            ]
            for task in tasks
        ]
        for task, futures in zip(tasks, futures_by_task, strict=True):
            runs = [future.result() for future in futures]
            with results.open("a") as file:
                file.writelines(json.dumps(result) + "\n" for result in runs)
            scores, steps, seconds = ([run[name] for run in runs] for name in ("score", "steps", "total_seconds"))
            solved = f"{sum(is_solved(task, score) for score in scores)}/{len(scores)}"
            cell = " ".join(f"{score:.4g}" for score in scores)
            print_row(task.title, f"{max(steps):,}", f"{task.goal:g}", solved, cell, f"{median(seconds):.0f}")


if __name__ == "__main__":
    cyclopts.run(main)
