"""Measures the speed-up from workers, excluding start-up. Run it on an idle machine."""

import tempfile
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from contenders import Entry, measure_interleaved
from jobs import Job
from stopwatch import TimedInterval, print_row, time_noisyrl
from workloads import Workload

from noisyrl.framework.machine import count_cores

ENVS_FILE = Path(__file__).with_name("costly_envs.py")
# The class, its seconds per step, env.num_envs, and the worker counts.
SIMULATORS = [("Burns", 0.001, 16, [2]), ("Burns", 0.001, 1, [2]), ("Waits", 0.005, 1, [8, 16])]
A3C_ROLLOUT = 8
SETTINGS: dict[str, dict[str, Any]] = {
    "noisy_dqn": {
        **{"algo.hidden": [64, 64], "algo.batch_size": 128, "algo.updates_per_step": 1 / 16},
        **{"algo.learning_starts": 128, "components.replay": "counting"},
    },
    "noisy_a3c": {"algo.hidden": [64, 64], "algo.rollout_steps": A3C_ROLLOUT},
}

app = cyclopts.App(help=__doc__)


def build_worker_overrides(count: int, mode: str = "async") -> dict[str, Any]:
    return {"runtime.workers": count, "runtime.mode": mode}


def time_sb3(algorithm: str, env: str, envs: int, seconds: float) -> float:
    """The same networks, batches and updates per step, without noise. A2C replaces A3C."""
    if algorithm == "noisy_a3c":
        work = Workload("a2c", f"costly_envs:{env}", (64, 64), envs * A3C_ROLLOUT, envs, A3C_ROLLOUT)
    else:
        rollout, updates = max(1, 16 // envs), max(1, envs // 16)
        work = Workload("dqn", f"costly_envs:{env}", (64, 64), 128, envs, rollout, updates, starts=128)
    return measure_interleaved([Entry("sb3", Job("sb3", work))], 1, seconds)["sb3"].rate


def format_driver_cost(interval: TimedInterval, algorithm: str, workers: int, num_envs: int) -> tuple[str, str]:
    """Return the driver's CPU ms per fragment, including updates, and the worker count that saturates one core."""
    first, last = interval.first, interval.last
    rollouts = (last.step - first.step) / (A3C_ROLLOUT * num_envs)
    fragments = rollouts if algorithm == "noisy_a3c" else last.fragment_count - first.fragment_count
    cpu_seconds = last.cpu_seconds - first.cpu_seconds
    return f"{1000 * cpu_seconds / fragments:.2f}", f"{workers * (last.wall_time - first.wall_time) / cpu_seconds:.0f}"


@app.command(name="simulators")
def time_simulators(*, mode: str = "async", seconds: float = 8.0) -> None:
    """Print steps per second on slow environments. Stable-Baselines3 gets as many environments, one per process."""
    print_row(
        *("Environment", "`env.num_envs`", "Algorithm", "Workers", "One process", "On workers", "Gain", "SB3"),
        *("Ratio to SB3", "Ceiling", "Ceiling / SB3", "Driver ms per fragment", "Workers at saturation (projected)"),
        is_header=True,
    )
    for env, step_seconds, num_envs, worker_counts in SIMULATORS:
        for algorithm, settings in SETTINGS.items():
            settings = settings | {
                "env.id": f"{ENVS_FILE}:{env}",
                "env.num_envs": num_envs,
                "train.log_every_steps": 200,
            }
            local_rate = time_noisyrl(algorithm, settings, seconds).steps_per_second
            for workers in worker_counts:
                interval = time_noisyrl(algorithm, settings | build_worker_overrides(workers, mode), seconds)
                worker_rate = interval.steps_per_second
                sb3_rate = time_sb3(algorithm, env, workers * num_envs, seconds)
                ceiling = (min(workers, count_cores()) if env == "Burns" else workers * num_envs) / step_seconds
                print_row(
                    *(
                        env,
                        num_envs,
                        algorithm,
                        workers,
                        f"{local_rate:,.0f}",
                        f"{worker_rate:,.0f}",
                        f"{worker_rate / local_rate:.2f}x",
                    ),
                    *(
                        f"{sb3_rate:,.0f}",
                        f"{worker_rate / sb3_rate:.2f}x",
                        f"{ceiling:,.0f}",
                        f"{ceiling / sb3_rate:.2f}x",
                    ),
                    *format_driver_cost(interval, algorithm, workers, num_envs),
                )


@app.command(name="uneven")
def time_uneven(*, workers: int = 4, seconds: float = 30.0) -> None:
    """Print each environment's utilisation, with one straggler and an evaluation every 100 steps."""
    print_row("Algorithm", "Mode", "Steps/s", "Straggler", "Other workers", "Evaluation", is_header=True)
    for algorithm, mode in (("noisy_dqn", "async"), ("noisy_a3c", "async"), ("noisy_dqn", "sync")):
        with tempfile.TemporaryDirectory() as directory:
            settings = SETTINGS[algorithm] | build_worker_overrides(workers, mode)
            settings |= {"env.id": f"{ENVS_FILE}:Uneven", "env.num_envs": 1, "env.kwargs.directory": directory}
            settings |= {"env.index_kwarg": "index", "train.log_every_steps": 16}
            settings |= {"eval.episodes": 1, "eval.every_steps": 100, "eval.max_episode_steps": 30}
            interval = time_noisyrl(algorithm, settings, seconds)
            busy = [_format_utilisation(Path(directory, f"{index}.csv"), interval) for index in range(workers + 1)]
        others = ", ".join(busy[1:-1])
        print_row(algorithm, mode, f"{interval.steps_per_second:.1f}", busy[0], others, busy[-1])


def _format_utilisation(log_path: Path, interval: TimedInterval) -> str:
    """Exclude the last 2 s, since a call that is still running at the end is not logged."""
    start_time, end_time = interval.first.wall_time, interval.last.wall_time - 2
    spans = (
        np.loadtxt(log_path, delimiter=",", ndmin=2).clip(start_time, end_time)
        if log_path.exists()
        else np.zeros((1, 2))
    )
    return f"{np.diff(spans).sum() / (end_time - start_time):.1%}"


@app.command(name="balanced")
def time_balanced(*, seconds: float = 10.0) -> None:
    """Time one async worker and the learner, at the update ratio where learning takes as long as collecting."""
    print_row("Preset", "Steps per update", "Collecting alone", "One process", "One worker", "Gain", is_header=True)
    for preset in ("minatar/noisy_dueling_dqn", "atari/noisy_dueling_dqn"):
        settings = {"algo.buffer_size": 50_000, "algo.learning_starts": 1000, "train.log_every_steps": 1000}
        settings |= {"env.num_envs": 16, "algo.batch_size": 32, "train.engine": "traced"}
        collection_rate, probe_rate = (
            time_noisyrl(preset, settings | {"algo.updates_per_step": ratio}, seconds / 2).steps_per_second
            for ratio in (1 / 4000, 1 / 32)
        )
        ratio = (1 / collection_rate) / (32 * (1 / probe_rate - 1 / collection_rate))
        settings |= {"algo.updates_per_step": ratio}
        local_rate = time_noisyrl(preset, settings, seconds).steps_per_second
        worker_rate = time_noisyrl(preset, settings | build_worker_overrides(1), seconds).steps_per_second
        rates = (f"{rate:,.0f}" for rate in (collection_rate, local_rate, worker_rate))
        print_row(preset, f"{1 / ratio:.0f}", *rates, f"{worker_rate / local_rate:.2f}x")


if __name__ == "__main__":
    app()
