"""Measures the overhead of noise and Rainbow, and the latency of one action. Run it on an idle machine."""

from dataclasses import replace

import cyclopts
from contenders import Entry, measure_interleaved, split_arguments
from jobs import Job
from stopwatch import format_spread, print_row
from workloads import ALL_WORK, CARTPOLE, EQUAL_WORK

VARIANTS = {
    "Plain": ("dqn", []),
    "Factorised noise": ("noisy_dqn", []),
    "Factorised, resampled at every step": ("noisy_dqn", ["algo.noise_hold=step", "algo.noise_hold_steps=null"]),
    "Rainbow": ("rainbow", []),
}
app = cyclopts.App(help=__doc__)


@app.command(name="variants")
def time_variants(*arguments: str, repeats: int = 3, seconds: float = 1.5) -> None:
    """Print steps per second, and time as a multiple of plain DQN's at the same shape.

    Args:
        arguments: Names of speed.py's DQN rows, and key=value overrides. Default: the CartPole rows.
    """
    shapes = [name for name, work in ALL_WORK.items() if work.algorithm == "dqn"]
    default = [name for name in shapes if ALL_WORK[name].env == CARTPOLE]
    names, overrides = split_arguments(arguments, shapes, default)
    print_row("Shape", *VARIANTS, is_header=True)
    for name in names:
        entries = []
        for title, (algorithm, variant_overrides) in VARIANTS.items():
            work = replace(ALL_WORK[name], algorithm=algorithm)
            entries.append(
                Entry(title, Job("noisyrl", work, overrides=["train.engine=compiled", *variant_overrides, *overrides]))
            )
        measure_interleaved(entries, repeats, seconds)
        baseline, *others = entries
        costs = [f"{format_spread(entry.rates)}: {baseline.rate / entry.rate:.2f}x" for entry in others]
        print_row(name, format_spread(baseline.rates), *costs)


@app.command(name="act")
def time_act(*arguments: str, repeats: int = 3, seconds: float = 0.5) -> None:
    """Time `agent.act` on one observation, and Stable-Baselines3's `predict` with the same network.

    Args:
        arguments: per-step, wide, ppo-cartpole or sac-pendulum, and key=value overrides. Default: all four.
    """
    names, overrides = split_arguments(arguments, ["per-step", "wide", "ppo-cartpole", "sac-pendulum"])
    print_row("Network", "`predict`, us", "`agent.act`, us", "Ratio", is_header=True)
    for name in names:
        setups = [("sb3", 1), ("noisyrl", 1), ("sb3", 2)]
        entries = [
            Entry(library, Job(library, EQUAL_WORK[name], "act", n, overrides=overrides)) for library, n in setups
        ]
        best = measure_interleaved(entries, repeats, seconds)
        times = [format_spread([1e6 / rate for rate in best[library].rates]) for library in ("sb3", "noisyrl")]
        print_row(name, *times, f"{best['noisyrl'].rate / best['sb3'].rate:.1f}x")


if __name__ == "__main__":
    app()
