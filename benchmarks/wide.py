"""Times every algorithm by engine and by kind of environment, and whole commands. Run it on an idle machine."""

import logging
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import cyclopts
from contenders import NOISYRL, split_arguments
from stopwatch import print_row, time_noisyrl
from workloads import CARTPOLE, FIRST_SEED, PENDULUM, get_tensor_id

import noisyrl
from noisyrl.framework import registry
from noisyrl.framework.config.parsing import parse_override
from noisyrl.framework.config.presets import list_presets
from noisyrl.framework.config.resolve import load_config

SIZES: dict[str, dict[str, Any]] = {
    "small": {"train.total_steps": 8000, "algo.hidden": [32, 32]},
    # Few updates, since only the size of the network, the replay and the tables matters here.
    "large": {
        **{"train.total_steps": 1_000_000, "algo.hidden": [512, 512], "algo.buffer_size": 1_000_000},
        **{"env.num_envs": 64, "algo.updates_per_step": 0.001, "eval.every_steps": 100_000},
        "checkpoint.keep_replay": True,
    },
}
_STEPS_ON_RESUME = 1000
_TAXI, _CHAIN = "Taxi-v4", "noisyrl/Chain-v0"
_VECTOR_ENV_ID = f"{Path(__file__).resolve().with_name('vector_envs.py')}:make_envs"
_ENV_KINDS = ("serial", "vector", "tensor")
app = cyclopts.App(help=__doc__)


def find_supported_env(algorithm: str) -> str:
    """Return the first candidate environment that `algorithm` accepts."""
    for env in (CARTPOLE, PENDULUM, _TAXI):
        with tempfile.TemporaryDirectory() as directory:
            try:
                noisyrl.train(
                    algorithm, {"env.id": env, "train.total_steps": 1, "eval.episodes": 0}, directory, progress=False
                )
            except noisyrl.UsageError as error:
                last_error = error
            else:
                return env
    raise last_error


@app.command(name="algorithms")
def benchmark_algorithms(*arguments: str, engines: str = "eager,traced,compiled", seconds: float = 1.5) -> None:
    """Print steps per second with each algorithm's defaults: one lap, without start-up, compiling or evaluation.

    Args:
        arguments: Names of algorithms, and key=value overrides. Default: every algorithm.
        engines: Comma-separated engines.
    """
    names, overrides = split_arguments(arguments, registry.list_names("algorithm"))
    print_row("Algorithm", "Environment", *(f"`{engine}`" for engine in engines.split(",")), is_header=True)
    for name in names:
        settings = dict(map(parse_override, overrides))
        env = settings.get("env.id") or find_supported_env(name)
        rates = [
            measure_rate(name, {"env.id": env, "train.engine": engine} | settings, seconds)
            for engine in engines.split(",")
        ]
        print_row(name, env, *rates)


def build_env_overrides(env: str, kind: str) -> dict[str, Any]:
    """Return the overrides that select Gymnasium's task `env` as an environment of `kind`."""
    return {
        "serial": {"env.id": env, "env.backend": "serial"},
        "vector": {"env.id": _VECTOR_ENV_ID, "env.kwargs.env_id": env},
        "tensor": {"env.id": _CHAIN if env == _TAXI else get_tensor_id(env)},
    }[kind]


def measure_rate(algorithm: str, overrides: dict[str, Any], seconds: float) -> str:
    """Return a table cell: steps per second, or the reason why `overrides` were rejected."""
    try:
        return f"{time_noisyrl(algorithm, overrides, seconds).steps_per_second:,.0f}"
    except noisyrl.UsageError as error:
        if overrides.get("train.iteration") == "fused":
            return measure_rate(algorithm, overrides | {"train.iteration": "host"}, seconds) + " (not fused)"
        return f"rejected: {error}"


@app.command(name="environments")
def benchmark_environments(
    *arguments: str, num_envs: str = "16,256", engine: str = "compiled", seconds: float = 1.0
) -> None:
    """Print steps per second with each algorithm's defaults, on serial, vector and tensor environments.

    Taxi has no tensor version, so the tabular algorithms' tensor environment is Chain.

    Args:
        arguments: Names of algorithms, and key=value overrides. Default: every algorithm.
        num_envs: Comma-separated values of env.num_envs.
        engine: The value of train.engine.
        seconds: The duration of each cell's one lap.
    """
    names, overrides = split_arguments(arguments, registry.list_names("algorithm"))
    print_row("Algorithm", "Task", "`env.num_envs`", *map(str.title, _ENV_KINDS), is_header=True)
    for name in names:
        env = find_supported_env(name)
        for env_count in map(int, num_envs.split(",")):
            rates = []
            for kind in _ENV_KINDS:
                settings = {"env.num_envs": env_count, "train.engine": engine, "train.total_steps": 10**9}
                settings |= {"train.iteration": "fused" if kind == "tensor" else "auto"}
                settings |= build_env_overrides(env, kind) | dict(map(parse_override, overrides))
                rates.append(measure_rate(name, settings, seconds))
            print_row(name, env, env_count, *rates)


def run_cli(*arguments: object) -> None:
    subprocess.run([NOISYRL, *map(str, arguments)], check=True, capture_output=True)


def time_call(action: Callable[[], object]) -> float:
    start_time = perf_counter()
    action()
    return perf_counter() - start_time


def time_training(preset: str, overrides: list[str]) -> tuple[float, float]:
    """Return the seconds of a whole run from the command line, and from Python, which excludes imports."""
    with tempfile.TemporaryDirectory(dir=".") as directory:  # on a real disk, which /tmp may not be
        return (
            time_call(partial(run_cli, "train", preset, *overrides, "--out", Path(directory, "cli"))),
            time_call(partial(noisyrl.train, preset, overrides, Path(directory, "python"), progress=False)),
        )


@app.command(name="train")
def benchmark_training(*arguments: str, repeats: int = 3) -> None:
    """Print the median seconds of a whole short run, with evaluation, on serial, vector and tensor environments.

    Args:
        arguments: Presets whose task has a tensor version, and key=value overrides. Default: one PPO and one DQN.
    """
    presets, overrides = split_arguments(arguments, list_presets(), default=["cartpole/fastest", "cartpole/noisy_dqn"])
    print_row("Preset", "Environment", "Command line, s", "Python, s", is_header=True)
    for preset in presets:
        for kind in _ENV_KINDS:
            settings = {"train.seed": FIRST_SEED} | build_env_overrides(load_config(preset).env.id, kind)
            settings |= dict(text.split("=", 1) for text in overrides)
            texts = [f"{key}={value}" for key, value in settings.items()]
            columns = zip(*(time_training(preset, texts) for _ in range(repeats)), strict=True)
            print_row(preset, kind, *(f"{median(column):.2f}" for column in columns))


def time_commands(run: noisyrl.Run, copy: Path) -> dict[str, tuple[float | None, float]]:
    """Return each operation's seconds from the command line, and from Python, which excludes imports."""
    extension = f"train.total_steps={run.summary['steps'] + _STEPS_ON_RESUME}"
    operations = {
        "`eval`, 100 episodes": (["eval"], noisyrl.evaluate),
        "`plot`": (["plot"], lambda path: noisyrl.plot(path, out=path / "curves.png")),
        "Load an agent": (None, noisyrl.load),
        f"`resume` for {_STEPS_ON_RESUME:,} steps": (
            ["resume", extension],
            partial(noisyrl.resume, overrides=[extension], progress=False),
        ),
    }

    def time_on_copy(action: Callable[[], object]) -> float:
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(run.path, copy)
        return time_call(action)

    seconds = {
        title: (
            cli_arguments and time_on_copy(partial(run_cli, cli_arguments[0], copy, *cli_arguments[1:])),
            time_on_copy(partial(call, copy)),
        )
        for title, (cli_arguments, call) in operations.items()
    }
    return seconds | {"Checkpoints, within that `resume`": (None, noisyrl.Run(copy).summary["checkpoint_seconds"])}


@app.command(name="commands")
def benchmark_commands(*arguments: str, repeats: int = 3) -> None:
    """Print the median seconds of eval, plot, load, resume and checkpoints, on a run of noisy_dqn.

    Args:
        arguments: small or large, and key=value overrides of the run. Default: both.
    """
    sizes, overrides = split_arguments(arguments, SIZES)
    print_row("Run", "Work", "Command line, s", "Python, s", is_header=True)
    for argument in ("--help", "list"):
        print_row(
            "-", f"`{argument}`", f"{median(time_call(partial(run_cli, argument)) for _ in range(repeats)):.3f}", "-"
        )
    for size in sizes:
        with tempfile.TemporaryDirectory(dir=".") as directory:  # on a real disk, which /tmp may not be
            settings = SIZES[size] | {"train.seed": FIRST_SEED} | dict(map(parse_override, overrides))
            run = noisyrl.train("noisy_dqn", settings, Path(directory, "run"), progress=False)
            repetitions = [time_commands(run, Path(directory, "copy")) for _ in range(repeats)]
        for title in repetitions[0]:
            columns = zip(*(seconds[title] for seconds in repetitions), strict=True)
            print_row(size, title, *("-" if None in column else f"{median(column):.3f}" for column in columns))


if __name__ == "__main__":
    logging.getLogger("noisyrl").setLevel(logging.ERROR)
    app()
