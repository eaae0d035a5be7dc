"""Seconds to a solved score: our presets against the peers' tuned settings. Run it on an idle machine.

Each run appends a line to the results file, and the table covers the whole file, so the runs can be split up.
"""

import json
import math
import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import cyclopts
from contenders import (
    NOISYRL,
    PEERS,
    RESULTS,
    BenchmarkProcess,
    Entry,
    measure_interleaved,
    split_arguments,
    use_empty_caches,
)
from jobs import Job
from stopwatch import print_row
from workloads import FIRST_SEED, SOLVE, Workload, can_run

Result = dict[str, Any]
app = cyclopts.App(help=__doc__)


@cyclopts.Parameter(name="*")
@dataclass
class Options:
    only: str = ",".join([*PEERS, "noisyrl"])
    """Comma-separated libraries."""
    preset: str = "fastest"
    """The noisyrl preset in each environment's directory."""
    seeds: int = 5
    """The seed count. 0 only prints the table."""
    first_seed: int = FIRST_SEED
    results: Path = RESULTS / "solve.jsonl"


def time_training(job: Job) -> Result:
    with closing(BenchmarkProcess(job)) as process:
        return process.send_request()


def time_command(job: Job) -> Result:
    with use_empty_caches() as variables, tempfile.TemporaryDirectory() as directory:
        start_time = perf_counter()
        if job.library in PEERS:
            with closing(BenchmarkProcess(job, variables)) as process:
                result = process.send_request()
            return result | {"seconds": perf_counter() - start_time}
        overrides = [f"train.stop_at_return={job.goal}", f"train.seed={job.seed}", *job.overrides]
        command = [NOISYRL, "train", job.preset, *overrides, "--out", directory]
        completed = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        seconds = perf_counter() - start_time
        if completed.returncode:
            raise SystemExit(completed.stderr)
        summary = json.loads(Path(directory, "summary.json").read_text())
    score = summary["last_return"]
    return {"solved": score >= job.goal, "seconds": seconds, "steps": summary["steps"], "score": score}


def rank_peers(work: Workload, peers: list[str]) -> list[Job]:
    """Return a job per peer, at its faster thread count, in descending order of throughput on `work`."""
    unlimited = replace(work, total_steps=10**9)
    entries = [Entry(peer, Job(peer, unlimited, threads=threads)) for threads in (1, 2) for peer in peers]
    return [entry.job for entry in sorted(measure_interleaved(entries, 2, 0.5).values(), key=lambda entry: -entry.rate)]


def benchmark_env(measure: Callable[[Job], Result], env: str, overrides: list[str], options: Options) -> None:
    """Alternate noisyrl with the fastest peer. Stop each other peer once it cannot beat the best peer's median."""
    libraries, _ = split_arguments(options.only.split(","), [*PEERS, "noisyrl"])
    (goal, work), preset = SOLVE[env], f"{env}/{options.preset}"
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    def run_and_record(job: Job, seed: int, timeout: float = math.inf) -> Result:
        setup = f"threads={job.threads}" if job.library in PEERS else " ".join([preset, *job.overrides])
        run = {"measure": measure.__name__, "env": env, "library": job.library, "setup": setup, "seed": seed}
        run |= measure(replace(job, work=work, kind="solve", seed=seed, goal=goal, cap_seconds=timeout, preset=preset))
        with options.results.open("a") as file:
            print(json.dumps(run), file=file)
        return run

    engines = [[]] if measure is time_command else [[], ["train.engine=compiled"]]
    noisyrl_jobs = [Job("noisyrl", work, overrides=engine + overrides) for engine in engines if "noisyrl" in libraries]
    peers = rank_peers(work, [library for library in libraries if library in PEERS and can_run(library, work)])
    runs_by_seed = [[run_and_record(job, seed) for job in (*noisyrl_jobs, *peers[:1])] for seed in seeds]
    best = compute_median_seconds([turn[-1] for turn in runs_by_seed])
    for peer in peers[1:]:
        runs: list[Result] = []
        for seed in seeds:
            if sum(not run["solved"] or run["seconds"] > best for run in runs) <= len(seeds) // 2:
                runs.append(run_and_record(peer, seed, best))
        best = min(best, compute_median_seconds(runs))


def benchmark_envs(measure: Callable[[Job], Result], envs: list[str], overrides: list[str], options: Options) -> None:
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    for env in envs if options.seeds else ():
        benchmark_env(measure, env, overrides, options)
    runs = map(json.loads, options.results.read_text().splitlines())
    print_table([run for run in runs if run["measure"] == measure.__name__])


def compute_median_seconds(runs: list[Result]) -> float:
    return median(run["seconds"] if run["solved"] else math.inf for run in runs)


def print_table(runs: list[Result]) -> None:
    """A later run replaces an earlier one of the same seed. The peers' rows have no ratio."""
    by_seed: dict[tuple[str, str, str], dict[int, Result]] = defaultdict(dict)
    for run in runs:
        by_seed[run["env"], run["library"], run["setup"]][run["seed"]] = run
    groups = {key: [seeds[seed] for seed in sorted(seeds)] for key, seeds in sorted(by_seed.items())}
    medians = {key: compute_median_seconds(group) for key, group in groups.items()}
    print_row("Task", "Library", "Setup", "Solved", "Median, s", "Ratio", "Each seed, s", is_header=True)
    for (env, library, setup), group in groups.items():
        seconds = medians[env, library, setup]
        peer = min((value for key, value in medians.items() if key[0] == env and key[1] in PEERS), default=math.inf)
        print_row(
            *(env, PEERS.get(library, library), setup, f"{sum(run['solved'] for run in group)} of {len(group)}"),
            f"{seconds:.2f}" if seconds < math.inf else "unsolved",
            f"{peer / seconds:.1f}x" if library not in PEERS and max(seconds, peer) < math.inf else "-",
            ", ".join(("{:.2f}" if run["solved"] else "unsolved at {:.1f}").format(run["seconds"]) for run in group),
        )


@app.default
def benchmark_training(*arguments: str, options: Options | None = None) -> None:
    """Time collection and learning, excluding start-up, evaluation, tracing and compiling for every library.

    Args:
        arguments: Names of environments, and key=value overrides for noisyrl. Default: all four.
    """
    benchmark_envs(time_training, *split_arguments(arguments, SOLVE), options or Options())


@app.command(name="command")
def benchmark_command(*overrides: str, options: Options | None = None) -> None:
    """Time the whole command for CartPole, from empty caches, process start to exit."""
    benchmark_envs(time_command, *split_arguments(overrides, ["cartpole"]), options or Options())


if __name__ == "__main__":
    app()
