"""Measures the presets' best scores: MinAtar, Pong, and the largest DeepSea that each agent solves."""

import math
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import cyclopts
import pandas as pd
from contenders import RESULTS
from studies import FIRST_REPORTED_SEED, Settings, compare_settings, get_table_path, save_curves

import noisyrl

GAMES = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
PONG_GOAL, STICKY_ACTIONS = 18, {"env.kwargs.repeat_action_probability": 0.25}
DEEPSEA_AGENTS = ("deepsea/hyper_dqn", "hyper_dqn", "noisy_dqn", "dqn")
DEEPSEA_SIZES = (10, 20, 30, 40, 60, 80, 100, 120)
DEEPSEA_EPISODES, DEEPSEA_GOAL = 4_000, 0.9

app = cyclopts.App(help=__doc__)


def run_study(study: str, preset: str, measure: Callable[[noisyrl.Run], dict[str, float]], **options: Any) -> None:
    comparison = noisyrl.compare(preset, out=RESULTS / study, **{"first_seed": FIRST_REPORTED_SEED} | options)
    rows = []
    for entry in comparison.entries:
        run = noisyrl.Run(entry.path)
        summary = run.summary
        rows.append(
            {"task": entry.settings["env.id"], "seed": entry.seed, "steps": summary["steps"]}
            | {"seconds": summary["total_seconds"], "episodes": entry.settings["eval.episodes"]}
            | {name: summary["best_score"][name] for name in ("mean_return", "std_return", "capped")}
            | measure(run)
        )
    pd.DataFrame(rows).round(3).to_csv(get_table_path(study), index=False)
    save_curves(study, "mean_return")


def measure_training_return(run: noisyrl.Run) -> dict[str, float]:
    """MinAtar's published plots show the return during training."""
    return {"training_return": run.score("episodes:return")}


def measure_pong(run: noisyrl.Run) -> dict[str, float]:
    at_goal = run.evals[run.evals["mean_return"] >= PONG_GOAL]
    sticky = noisyrl.evaluate(
        run, run.stored_config().values["eval.episodes"], seed=FIRST_REPORTED_SEED, overrides=STICKY_ACTIONS
    )
    return {
        "steps_to_goal": at_goal["step"].min(),
        "sticky_return": sticky.mean_return,
        "sticky_std": sticky.std_return,
    }


@app.command(name="minatar")
def run_minatar(seeds: int = 2, jobs: int | None = None) -> None:
    games = {"env.id": [f"MinAtar/{game}-v1" for game in GAMES]}
    run_study("minatar", "minatar/best", measure_training_return, sweep=games, seeds=seeds, jobs=jobs)


@app.command(name="pong")
def run_pong(seeds: int = 3, jobs: int | None = None, half: bool = False) -> None:
    """The half-length runs were used to choose the preset's length, so the full-length runs use other seeds."""
    shorter = {"overrides": {"train.total_steps": 400_000, "eval.every_steps": 50_000}}
    options = shorter if half else {"first_seed": FIRST_REPORTED_SEED + 3}
    run_study("pong-half" if half else "pong", "atari/pong", measure_pong, seeds=seeds, jobs=jobs, **options)


def build_deepsea_settings(agent: str, size: int) -> Settings:
    """This `mapping_seed` was not used in tuning."""
    return {
        "extends": agent,
        "env.id": "noisyrl/DeepSea-v0",
        "env.kwargs": {"size": size, "mapping_seed": FIRST_REPORTED_SEED},
        "train.total_steps": size * DEEPSEA_EPISODES,
        "train.stop_at_return": DEEPSEA_GOAL,
        "eval.every_steps": size * 50,
        "eval.episodes": 1,
    }


def sweep_sizes(agent: str, seed_count: int, jobs: int | None) -> None:
    """Train on increasing sizes until most seeds fail."""
    for size in DEEPSEA_SIZES:
        study, settings = f"deepsea/{agent}-{size}", {"agent": build_deepsea_settings(agent, size)}
        runs = compare_settings(study, settings, seeds=seed_count, first_seed=FIRST_REPORTED_SEED, jobs=jobs).runs
        if (runs["status"] != "finished").any():  # it would count as an unsolved seed
            raise SystemExit(f"A run of {study} did not finish.")
        runs = runs.assign(agent=agent, size=size, episodes=runs["steps"] // size, solved=runs["score"] >= DEEPSEA_GOAL)
        file = get_table_path("deepsea")
        earlier = [pd.read_csv(file).query("agent != @agent or size < @size")] if file.exists() else []
        pd.concat([*earlier, runs[["agent", "size", "seed", "solved", "episodes"]]]).to_csv(file, index=False)
        if runs["solved"].mean() < 0.5:
            return


@app.command(name="deepsea")
def run_deepsea(*agents: str, seeds: int = 3, jobs: int | None = None) -> None:
    """An agent is a preset, or an algorithm with its defaults."""
    for agent in agents or DEEPSEA_AGENTS:
        sweep_sizes(agent, seeds, jobs)


def count_reliable_episodes(run: noisyrl.Run) -> float:
    """Returns the training episodes until 90 of 100 in a row find the treasure, or infinity."""
    is_reliable = (run.episodes["return"] > 0.5).rolling(100).sum() >= 90
    return int(is_reliable.idxmax()) + 1 if is_reliable.any() else math.inf


@app.command(name="deepsea-training")
def run_deepsea_training(size: int = 100, seeds: int = 5, jobs: int | None = None) -> None:
    """Continue copies of the preset's runs until the exploring agent finds the treasure reliably too."""
    agent, rows = DEEPSEA_AGENTS[0], []
    study, settings = f"deepsea/{agent}-{size}", {"agent": build_deepsea_settings(agent, size)}
    for entry in compare_settings(study, settings, seeds=seeds, first_seed=FIRST_REPORTED_SEED, jobs=jobs).entries:
        with tempfile.TemporaryDirectory() as directory:
            run = noisyrl.Run(shutil.copytree(entry.path, f"{directory}/run"))
            greedy_episodes = run.summary["steps"] // size
            for episodes in range(greedy_episodes + 100, DEEPSEA_EPISODES + 1, 100):
                extension = {"train.total_steps": episodes * size, "train.stop_at_return": None}
                run = noisyrl.resume(run, extension, progress=False)
                if count_reliable_episodes(run) < math.inf:
                    break
            rows.append((size, entry.seed, greedy_episodes, count_reliable_episodes(run), run.summary["total_seconds"]))
    columns = ["size", "seed", "greedy_episodes", "training_episodes", "seconds"]
    pd.DataFrame(rows, columns=columns).to_csv(get_table_path("deepsea-training"), index=False)


if __name__ == "__main__":
    app()
