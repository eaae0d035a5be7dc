"""Regenerates the plots of docs/results.md, and prints its tables, from the files in docs/results."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from studies import TABLES, get_table_path

import noisyrl

PAIRS = (("dqn", "hyper_dqn"), ("dqn", "noisy_dqn"))
STUDIES = {"dqn": ("small", "minatar")}  # by baseline
TASKS = ("MountainCar", "Acrobot", "Chain", "DeepSea", "Breakout", "Freeway", "Seaquest")
# Read off the plots of Young and Tian (2019) and of Obando-Ceron and Castro (2021).
PUBLISHED = {
    "Asterix": (17, 28, 27, 42),
    "Breakout": (10, 7.5, 8, 11.3),
    "Freeway": (50, 60, 60, 57),
    "Seaquest": (20, 5.5, 5.5, 10),
    "SpaceInvaders": (44, 34, 32, 92),
}
# Read off a plot of Li et al. (2024): episodes by size.
PUBLISHED_DEEPSEA = {
    "HyperAgent": {20: 400, 40: 1400, 50: 1900, 80: 3400, 100: 4300},
    "HyperAgent, optimistic": {50: 1100, 100: 2900},
}
FIGURE_WIDTH = 9  # inches


def read_tables(*names: str) -> pd.DataFrame:
    """Concatenate the tables `names`, and shorten the task names."""
    rows = pd.concat([pd.read_csv(get_table_path(name)) for name in names], ignore_index=True)
    return rows.assign(task=rows["task"].str.replace(r".*/|-v\d.*", "", regex=True))


def read_claim(*studies: str) -> pd.DataFrame:
    rows = read_tables(*(f"claim-{study}" for study in studies))
    return rows.sort_values("task", key=lambda tasks: tasks.map(TASKS.index), kind="stable")


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def format_estimate(value: float, low: float, high: float) -> str:
    digits = 1 if max(abs(low), abs(high)) >= 1.5 else 2
    return "{} [{}, {}]".format(*(f"{number:z.{digits}f}" for number in (value, low, high)))


def format_pair_table(runs: pd.DataFrame, baseline: str, noisy: str) -> str:
    ordered = pd.concat([runs[runs["agent"] == agent] for agent in (noisy, baseline)])
    comparison = noisyrl.Comparison(ordered[ordered["task"].isin(runs.loc[runs["agent"] == noisy, "task"])])
    scores = {
        (row.task, row.agent): format_estimate(row.iqm, row.low, row.high) for row in comparison.table.itertuples()
    }
    rows = [
        (
            *(pair.task, scores.get((pair.task, baseline), ""), scores.get((pair.task, noisy), "")),
            format_estimate(pair.probability, pair.low, pair.high),
            "< 0.001" if pair.p_adjusted < 0.001 else f"{pair.p_adjusted:.3f}",
            {noisy: "**Noise**", baseline: "**Baseline**", "": ""}[pair.better],
        )
        for pair in comparison.pairs.itertuples()
    ]
    return format_table(("Task", baseline, noisy, "P(noise wins)", "p", "Better"), rows)


def format_with_margin(mean: float, deviation: float, episodes: int) -> str:
    """Format `mean` with its 95% Student's t interval. `deviation` is the standard deviation with ddof=0."""
    return f"{mean:.1f} ± {stats.t.ppf(0.975, episodes - 1) * deviation / math.sqrt(episodes - 1):.1f}"


def format_minatar_table() -> str:
    scores = read_tables("minatar")
    rows = [
        (
            *(game, f"**{runs['mean_return'].mean():.1f}**"),
            *(format_with_margin(run.mean_return, run.std_return, run.episodes) for run in runs.itertuples()),
            *(f"{runs['training_return'].mean():.1f}", f"{runs['seconds'].mean() / 60:.1f}", *PUBLISHED[str(game)]),
        )
        for game, runs in scores.groupby("task")
    ]
    seeds = (f"Seed {seed}" for seed in scores["seed"].unique())
    published = ("DQN, 5M", "DQN, 10M", "Noisy DQN, 10M", "Rainbow, 10M")
    return format_table(("Game", "Mean", *seeds, "In training", "Minutes", *published), rows)


def format_pong_table() -> str:
    rows = [
        (
            *(f"{run.steps:,}", run.seed, f"**{format_with_margin(run.mean_return, run.std_return, run.episodes)}**"),
            *(f"{run.steps_to_goal:,.0f}", f"{run.seconds / 60:.1f}"),
            format_with_margin(run.sticky_return, run.sticky_std, run.episodes),
        )
        for run in read_tables("pong", "pong-half").itertuples()
    ]
    return format_table(("Steps", "Seed", "Score", "First +18, steps", "Minutes", "With sticky actions"), rows)


def format_deepsea_table() -> str:
    runs = pd.read_csv(get_table_path("deepsea"))
    sizes = sorted(runs["size"].unique())

    def format_cell(seeds: pd.DataFrame) -> str:
        return " ".join(f"{run.episodes:.0f}" if run.solved else "-" for run in seeds.itertuples())

    rows = [
        (f"`{agent}`", *(format_cell(seeds[seeds["size"] == size]) for size in sizes))
        for agent, seeds in runs.groupby("agent", sort=False)
    ]
    return format_table(("Agent", *(f"Size {size}" for size in sizes)), rows)


def format_deepsea_training_table() -> str:
    rows = [
        (run.seed, f"{run.greedy_episodes:,}", f"{run.training_episodes:,.0f}", f"{run.seconds / 60:.1f}")
        for run in pd.read_csv(get_table_path("deepsea-training")).itertuples()
    ]
    return format_table(("Seed", "Greedy policy, episodes", "90 of 100 in training, episodes", "Minutes"), rows)


def format_tables() -> Iterator[str]:
    for baseline, noisy in PAIRS:
        yield format_pair_table(read_claim(*STUDIES[baseline]), baseline, noisy)
    yield from (format_deepsea_table(), format_deepsea_training_table(), format_minatar_table(), format_pong_table())


def save_deepsea_plot(file: Path) -> None:
    """A point is the median of the seeds, with a bar for their range, where most seeds solved that size."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for agent, runs in pd.read_csv(get_table_path("deepsea")).groupby("agent", sort=False):
        solved = runs[runs["solved"] & (runs.groupby("size")["solved"].transform("mean") > 0.5)]
        if len(points := solved.groupby("size")["episodes"].agg(["median", "min", "max"])):
            margins = [points["median"] - points["min"], points["max"] - points["median"]]
            axes.errorbar(points.index, points["median"], margins, marker="o", capsize=3, label=agent)
    for (name, published), style in zip(PUBLISHED_DEEPSEA.items(), ("x--", "+:"), strict=True):
        axes.plot(list(published), list(published.values()), style, color="grey", label=f"{name} (published)")
    axes.set(xlabel="Size", ylabel="Episodes to solve", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=130)


def save_plots(output_directory: Path = TABLES) -> None:
    for baseline, studies in STUDIES.items():
        curves = read_claim(*(f"{study}-curves" for study in studies))
        noisyrl.plot(curves, width=FIGURE_WIDTH, out=output_directory / f"{baseline}-returns.png")
    save_deepsea_plot(output_directory / "deepsea.png")
    preset_names = {"best": "minatar/best", "pong": "atari/pong"}
    records = read_tables("minatar-curves", "pong-curves").replace({"agent": preset_names})
    noisyrl.plot(records, width=FIGURE_WIDTH, out=output_directory / "records.png")


if __name__ == "__main__":
    save_plots()
    print(*format_tables(), sep="\n\n")
