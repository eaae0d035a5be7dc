"""How close each compiled update is to the time of its matrix products alone. Run it on an idle machine."""

from collections.abc import Callable
from contextlib import closing
from itertools import cycle
from statistics import median
from timeit import Timer

import cyclopts
import torch
from contenders import split_arguments
from ours import build_overrides
from stopwatch import print_row
from torch.utils.flop_counter import FlopCounterMode
from workloads import EQUAL_WORK, Workload

from noisyrl.framework.blueprint import Blueprint, inspect_env, make_env_factory
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.engine.choice import configure_torch
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.launch.assembly import build_trainer
from noisyrl.framework.runtimes.messages import CollectorInitialState
from noisyrl.framework.training.iterations.host import HostIteration

_SIDE = 1024


def seconds_of(action: Callable[[], object]) -> float:
    timer = Timer(action)
    calls = max(1, int(0.05 / min(timer.repeat(3, 1))))
    return median(timer.repeat(7, calls)) / calls


def peak_flops() -> float:
    """One core's rate on a large product, through the faster of torch's two libraries."""
    square = torch.randn(_SIDE, _SIDE)
    ways = (lambda: square @ square, lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], ""))
    return 2 * _SIDE**3 / min(map(seconds_of, ways))


def measure(work: Workload) -> tuple[float, float, float]:
    """An update's seconds and floating-point operations in products, and the seconds of one environment step."""
    config = load_config(work.algorithm, build_overrides(work))
    factory = make_env_factory(config)
    blueprint = Blueprint.from_config(config, inspect_env(config, factory), Engine("compiled"))
    trainer = build_trainer(blueprint, None)
    iteration = HostIteration(blueprint, factory, trainer.updater, trainer.statistics, [CollectorInitialState(0)])
    with closing(iteration):
        next(event for event in trainer.run(iteration, None) if trainer.learner.update_count >= 2)
        actions, envs = cycle(iteration.collector.collect(500, 0, 0).actions), iteration.collector._envs
        step = seconds_of(lambda: envs.step(next(actions))) / work.envs
    # TD3 has two graphs, which take turns.
    routines = [routine for routine, _, _ in trainer.learner._routines.values() if routine.engine.name == "compiled"]
    with FlopCounterMode(display=False) as counter:
        for routine in routines:
            routine._exact()
    seconds = sum(seconds_of(routine._graph) for routine in routines)
    return seconds / len(routines), counter.get_total_flops() / len(routines), step


def main(*rows: str) -> None:
    """The ceiling is the rate if only the environments took time, and the updates' products on two cores at peak.

    Args:
        rows: Names of speed.py's rows. No name means every row.
    """
    with configure_torch(1):
        peak = peak_flops()
        titles = ("Update, us", "Its products at peak, us", "Share", "Environment step, us", "Ceiling, steps/s")
        print_row("Work", *titles, is_header=True)
        for name in split_arguments(rows, EQUAL_WORK)[0]:
            update, flops, step = measure(EQUAL_WORK[name])
            floor = flops / peak
            ceiling = 1 / (step + EQUAL_WORK[name].updates_per_step * floor / 2)
            times = f"{update * 1e6:,.0f}", f"{floor * 1e6:,.0f}", f"{floor / update:.0%}", f"{step * 1e6:,.1f}"
            print_row(name, *times, f"{ceiling:,.0f}")
    print(f"\nOne core's peak: {peak / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    cyclopts.run(main)
