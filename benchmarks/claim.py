"""Tests whether noise explores better than epsilon or entropy, with no tuning on either side."""

from typing import Literal, NamedTuple

import cyclopts
from studies import FIRST_REPORTED_SEED, Settings, compare_settings, save_curves, save_scores

StudyName = Literal["small", "minatar", "a3c"]


class Study(NamedTuple):
    tasks: dict[str, Settings]
    agents: dict[str, Settings]
    seed_count: int


def build_task(env: str, steps: int, episodes: int, **kwargs: int) -> Settings:
    length = {"train.total_steps": steps, "eval.every_steps": steps // 10, "train.log_every_steps": steps // 20}
    return {"env.id": env, "env.kwargs": kwargs, "eval.episodes": episodes} | length


def build_minatar_task(name: str, episodes: int) -> Settings:
    """A smaller network and fewer updates than the defaults, so that a run takes minutes."""
    network = {"algo.hidden": [64], "algo.lr": 1e-3, "algo.reward_scale": 1.0, "train.engine": "compiled"}
    updates = {"algo.n_step": 3, "algo.updates_per_step": 0.0625, "algo.batch_size": 64}
    return build_task(f"MinAtar/{name}-v1", 500_000, episodes) | network | updates | {"eval.max_episode_steps": 2500}


def select_defaults(*algorithms: str) -> dict[str, Settings]:
    return {algorithm: {"extends": algorithm} for algorithm in algorithms}


SMALL_TASKS = {
    "mountaincar": build_task("MountainCar-v0", 120_000, 20),
    "acrobot": build_task("Acrobot-v1", 80_000, 20),
    "chain": build_task("noisyrl/Chain-v0", 58_000, 1, length=20),  # 2,000 episodes
    "deepsea": build_task("noisyrl/DeepSea-v0", 120_000, 1, size=12),  # 10,000 episodes
}
MINATAR_TASKS = {
    "breakout": build_minatar_task("Breakout", 32),
    "freeway": build_minatar_task("Freeway", 8),
    "seaquest": build_minatar_task("Seaquest", 32),
}
Q_AGENTS = select_defaults("dqn", "noisy_dqn", "hyper_dqn")
STUDIES = {
    "small": Study(SMALL_TASKS, Q_AGENTS, 5),
    "minatar": Study(MINATAR_TASKS, Q_AGENTS, 5),
    "a3c": Study(SMALL_TASKS, select_defaults("a3c", "noisy_a3c"), 10),
}


def main(*names: StudyName, jobs: int | None = None) -> None:
    """Run these studies, or all, on seeds from 100."""
    for name in names or STUDIES:
        (tasks, agents, seed_count), study = STUDIES[name], f"claim-{name}"
        settings = {f"{task}/{agent}": agents[agent] | tasks[task] for task in tasks for agent in agents}
        print(compare_settings(study, settings, seeds=seed_count, first_seed=FIRST_REPORTED_SEED, jobs=jobs))
        save_scores(study)
        save_curves(study, "mean_return")


if __name__ == "__main__":
    cyclopts.run(main)
