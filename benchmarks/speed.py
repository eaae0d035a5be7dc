"""Steps per second at equal work, compared with other libraries (peers). Run it on an idle machine."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import cyclopts
from contenders import (
    PEERS,
    RESULTS,
    BenchmarkProcess,
    Entry,
    measure_interleaved,
    select_fastest,
    split_arguments,
    use_empty_caches,
)
from jobs import Job
from stopwatch import format_spread, print_row
from workloads import ALL_WORK, Workload, can_run

ENGINES = ("traced", "compiled")
_UPDATE_TOLERANCE = 0.02


def get_peer_work(work: Workload) -> Workload:
    """A peer has one version of each environment, so `is_tensor` does not change its work."""
    return replace(work, is_tensor=False)


def group_rows(names: Sequence[str]) -> list[list[str]]:
    """Group the rows that can share their peers' measurements."""
    groups = defaultdict(list)
    for name in names:
        groups[get_peer_work(ALL_WORK[name])].append(name)
    return list(groups.values())


def build_entries(work: Workload, names: Sequence[str], overrides: list[str]) -> list[Entry]:
    """Order by thread count first, so that a transient slowdown does not affect both entries of a name."""
    entries = []
    for threads in (1, 2):
        for name in names:
            if name in PEERS and can_run(name, work):
                entries.append(Entry(name, Job(name, get_peer_work(work), threads=threads)))
            elif name == "compiled" or (name == "traced" and threads == 1):
                job = Job("noisyrl", work, threads=threads, overrides=[f"train.engine={name}", *overrides])
                entries.append(Entry(name, job))
    return entries


def find_work_mismatches(work: Workload, entries: Sequence[Entry]) -> list[str]:
    """Compare the parameter counts and update ratios that the libraries report."""
    parameter_counts = {entry.name: entry.info["parameters"] for entry in entries}
    problems = [f"parameters differ: {parameter_counts}"] if len(set(parameter_counts.values())) > 1 else []
    for entry in entries:
        actual = entry.sum_laps("updates") / entry.sum_laps("steps")
        if not math.isclose(actual, work.updates_per_step, rel_tol=_UPDATE_TOLERANCE):
            problems.append(f"{entry.name} made {actual:.4g} updates per step, not {work.updates_per_step:.4g}")
    return problems


def time_cold_build(job: Job) -> float:
    with use_empty_caches() as variables, closing(BenchmarkProcess(job, variables)) as process:
        process.send_request()
        return process.send_request("facts")["build_seconds"]


def measure_rows(entries_by_row: dict[str, list[Entry]], repeats: int, seconds: float) -> dict[str, list[Entry]]:
    """Measure the rows in one interleaved run. An entry that several rows have is measured once."""
    unique = {repr(entry.job): entry for entries in entries_by_row.values() for entry in entries}
    measure_interleaved(list(unique.values()), repeats, seconds)
    return {name: [unique[repr(entry.job)] for entry in entries] for name, entries in entries_by_row.items()}


def summarise_row(work: Workload, entries: list[Entry], repeats: int, cold: bool) -> dict[str, Any]:
    best = select_fastest(entries, repeats)
    peer = max((entry for entry in best.values() if entry.name in PEERS), key=lambda entry: entry.rate, default=None)
    return {
        "env_kind": work.env_kind,
        "contenders": {
            name: {"median": entry.rate, "rates": entry.rates, "threads": entry.job.threads, **entry.info}
            for name, entry in best.items()
        },
        "fastest_peer": peer and peer.name,
        "ratios": {name: best[name].rate / peer.rate for name in ENGINES if peer and name in best},
        "cold_build_seconds": time_cold_build(best["compiled"].job) if cold and "compiled" in best else None,
        "unequal": find_work_mismatches(work, entries),
        "laps": [{"name": entry.name, "threads": entry.job.threads, "laps": entry.laps} for entry in entries],
    }


def format_cells(row: dict[str, Any]) -> list[str]:
    def format_cell(value: float | None, template: str) -> str:
        return "-" if value is None else template.format(value)

    def format_rate(name: str) -> str:
        result = row["contenders"].get(name)
        return format_spread(result["rates"]) + "*" * (result["threads"] > 1) if result else "-"

    engine_cells = [
        cell for name in ENGINES for cell in (format_rate(name), format_cell(row["ratios"].get(name), "{:.2f}x"))
    ]
    memory = [format_cell(row["contenders"].get(name, {}).get("peak_mb"), "{:,.0f}") for name in ("compiled", "sb3")]
    cold_build = format_cell(row["cold_build_seconds"], "{:.0f}")
    return [row["env_kind"], *map(format_rate, PEERS), *engine_cells, *memory, cold_build]


def main(
    *arguments: str,
    only: str = ",".join([*PEERS, *ENGINES]),
    repeats: int = 3,
    seconds: float = 1.0,
    cold: bool = False,
    results: Path = RESULTS / "speed.json",
) -> None:
    """Print the median and range of interleaved laps, without start-up or compiling. Unequal work is an error.

    Args:
        arguments: Names of rows, and key=value overrides for noisyrl. Default: every row.
        only: Comma-separated peers and engines.
        repeats: Timed intervals (laps) per peer and engine.
        seconds: The minimum duration of a lap. A lap ends on a round boundary.
        cold: Also build our graphs from empty caches, which is slow.
        results: The JSON file for all laps. Rows that are not run are preserved.
    """
    names, overrides = split_arguments(arguments, ALL_WORK)
    contenders, _ = split_arguments(only.split(","), [*PEERS, *ENGINES])
    rows = json.loads(results.read_text()) if results.exists() else {}
    results.parent.mkdir(parents=True, exist_ok=True)
    titles = ("`traced`", "Ratio", "`compiled`", "Ratio", "Our peak MB", "SB3's peak MB", "Cold build, s")
    print_row("Work", "Our environment", *PEERS.values(), *titles, is_header=True)
    for group in group_rows(names):
        entries_by_row = {name: build_entries(ALL_WORK[name], contenders, overrides) for name in group}
        for name, entries in measure_rows(entries_by_row, repeats, seconds).items():
            rows[name] = summarise_row(ALL_WORK[name], entries, repeats, cold) | {"overrides": overrides}
            results.write_text(json.dumps(rows, indent=1) + "\n")
            print_row(name, *format_cells(rows[name]))
    print("\nSteps per second. Ratios are to the fastest peer. A star marks two threads.")
    if unequal := [f"{name}: {problem}" for name in names for problem in rows[name]["unequal"]]:
        sys.exit("\n".join(["The work was not equal.", *unequal]))


if __name__ == "__main__":
    cyclopts.run(main)
