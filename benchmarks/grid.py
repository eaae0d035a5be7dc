"""Times `noisyrl compare` on one core and on two, and `noisyrl report` on large runs. Run it on an idle machine."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import cyclopts
import numpy as np
import pandas as pd
import yaml

COMMAND = [sys.executable, "-m", "noisyrl.scripts.cli"]
AGENTS = ("cartpole/dqn", "cartpole/noisy_dqn")
EPISODES_PER_ROW = 50  # of metrics.csv
EVALUATIONS = 200

app = cyclopts.App(help=__doc__)


def measure_command(*arguments: object) -> tuple[float, float]:
    """Return a command's seconds, including start-up, and the peak memory of its largest process in GB."""
    start_time = perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"noisyrl {arguments[0]} exited with status {process.returncode}.")
    return perf_counter() - start_time, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@app.command(name="speed")
def time_compare(*overrides: str, seeds: int = 10, jobs: int = 2) -> None:
    """Time `compare` on two CartPole agents, sequentially and in parallel. The target speed-up is 1.7x."""
    seconds, scores = {}, {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for count in (jobs, 1):  # parallel first, so that warm caches favour the baseline
            out = Path(temporary_directory, str(count))
            seconds[count], _ = measure_command(
                "compare", *AGENTS, *overrides, "--seeds", seeds, "--jobs", count, "--out", out
            )
            scores[count] = pd.read_csv(out / "runs.csv")[["agent", "seed", "score", "steps"]]
    if not scores[1].equals(scores[jobs]):
        raise SystemExit("The two comparisons differ in runs.csv, so their times are not comparable.")
    print(f"--jobs 1: {seconds[1]:.1f} s. --jobs {jobs}: {seconds[jobs]:.1f} s. {seconds[1] / seconds[jobs]:.2f}x")


@app.command(name="report")
def time_report(*, runs: int = 100, episodes: int = 100_000, agents: int = 4) -> None:
    """Time `report` on copies of a short run with synthetic tables. The target is under 60 s and 2 GB."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        template, directory = Path(temporary_directory, "model"), Path(temporary_directory, "runs")
        measure_command("train", AGENTS[1], "train.total_steps=2000", "--out", template)
        for index in range(runs):
            write_run(template, directory / str(index), index % agents, index // agents, episodes)
        seconds, gigabytes = measure_command("report", directory)
        megabytes = (directory / "report.html").stat().st_size / 1e6
    print(f"{runs} runs of {episodes:,} episodes: {seconds:.1f} s, {gigabytes:.2f} GB, a page of {megabytes:.1f} MB")


def write_run(template: Path, directory: Path, agent: int, seed: int, episodes: int) -> None:
    """Keep the checkpoints of `template`, so that the report can record videos."""
    shutil.copytree(template, directory)
    rng = np.random.default_rng([agent, seed])
    mean_return = 20 + 480 / (1 + np.exp(5 + rng.normal() - (8 + agent) * np.linspace(0, 1, episodes)))
    lengths = np.clip(rng.normal(mean_return, 30), 8, 500).astype(int)
    steps = lengths.cumsum()
    columns = {"step": steps, "return": lengths.astype(float), "length": lengths, "env": np.arange(episodes) % 16}
    pd.DataFrame(columns).to_csv(directory / "episodes.csv", index=False)
    for name, count in {"evals": EVALUATIONS, "metrics": max(2, episodes // EPISODES_PER_ROW)}.items():
        indices = np.linspace(0, episodes - 1, min(count, episodes)).astype(int)
        table = pd.DataFrame({column: rng.random(len(indices)) for column in pd.read_csv(template / f"{name}.csv")})
        table = table.assign(step=steps[indices], train_seconds=steps[indices] / 1e4)
        if name == "evals":
            table = table.assign(
                mean_return=mean_return[indices],
                min_return=mean_return[indices] - 10,
                max_return=mean_return[indices] + 10,
                capped=0,
            )
        table.to_csv(directory / f"{name}.csv", index=False, float_format="%.6g")
    config = yaml.safe_load((template / "config.yaml").read_text())
    config["algo"]["lr"], config["train"]["seed"] = (agent + 1) / 1000, seed
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    summary = {
        "steps": int(steps[-1]),
        "train_seconds": steps[-1] / 1e4,
        "best_return": mean_return[-1],
        "best_score": {},
    }
    (directory / "summary.json").write_text(json.dumps(json.loads((template / "summary.json").read_text()) | summary))


if __name__ == "__main__":
    app()
