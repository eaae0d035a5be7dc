"""Runs a job with noisyrl, as an ordinary run that writes its CSV files."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from jobs import Job, LapTimer, exit_if_finished, receive_job, serve_actions
from workloads import EVAL_EPISODES, EVAL_EVERY_STEPS, MINATAR, PENDULUM, PONG, Workload, get_tensor_id

import noisyrl
from noisyrl.framework.config.parsing import parse_override
from noisyrl.framework.config.schema import Config
from noisyrl.framework.engine.activity import get_build_seconds
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.training.events import Evaluated, Event, Measured


def build_overrides(work: Workload) -> dict[str, Any]:
    """Return overrides that match the peers' algorithm. Gradients are clipped as in Stable-Baselines3."""
    algo = {"hidden": list(work.hidden), "rollout_steps": work.rollout, "lr": work.lr, "gamma": work.gamma}
    algo |= {"final_lr_factor": 1, "layer_norm": False, "normalise_observations": False, "reward_scale": 1}
    algo["activation"] = work.activation
    if work.is_on_policy:
        algo |= {"gae_lambda": work.gae_lambda, "entropy_coef": work.entropy, "max_grad_norm": 0.5}
    else:
        algo |= {"batch_size": work.batch, "updates_per_step": work.updates_per_step}
        algo |= {"buffer_size": work.buffer, "learning_starts": work.starts, "n_step": 1}
    hard_sync = {"target_tau": 1, "target_sync_updates": round(work.target_steps * work.updates_per_step)}
    epsilon = dict(zip(("epsilon_start", "epsilon_end", "epsilon_fraction"), work.epsilon, strict=True))
    algo |= {
        "dqn": hard_sync | epsilon | {"td_loss": "huber"},
        "noisy_dqn": hard_sync | {"td_loss": "huber"},
        "rainbow": hard_sync | {"n_step": 3},
        "a2c": {},
        "ppo": {"epochs": work.epochs, "minibatches": work.minibatches} if work.is_on_policy else {},
        "sac": {"target_tau": work.tau, "max_grad_norm": None, "temperature": 1.0},
        "td3": {"target_tau": work.tau, "max_grad_norm": None, "action_noise": 0.1},
    }[work.algorithm]
    run = {"env.id": work.env, "env.num_envs": work.envs, "train.total_steps": work.total_steps, "eval.episodes": 0}
    if work.is_tensor:
        run |= {"env.id": get_tensor_id(work.env), "train.iteration": "fused"}
    elif work.env in (MINATAR, PONG, PENDULUM):
        run["train.log_every_steps"] = 100  # a lap ends at a row of metrics.csv, and these workloads are slow
    return run | {f"algo.{name}": value for name, value in algo.items()}


def train(
    job: Job, source: str, overrides: dict[str, Any], directory: Path, on_event: Callable[[Config, Event], None]
) -> None:
    @noisyrl.register("recorder", "benchmark")
    class CallbackRecorder(Recorder):
        def __init__(self, config: Config, directory: Path, state: Any = None) -> None:
            self.record = partial(on_event, config)

    # Checkpoints are scheduled by wall-clock time, which advances while this process is blocked between laps.
    overrides = overrides | {"train.seed": job.seed, "recorders": ["benchmark"], "checkpoint.every_seconds": 1e9}
    noisyrl.train(source, overrides | dict(map(parse_override, job.overrides)), directory, progress=False)


def count_parameters(directory: Path) -> int:
    return sum(parameter.numel() for parameter in noisyrl.load(directory, "last").network.parameters())


def run_laps(job: Job, directory: Path) -> None:
    updates = 0
    timer = LapTimer(
        lambda: updates, lambda: {"parameters": count_parameters(directory), "build_seconds": get_build_seconds()}
    )

    def on_event(config: Config, event: Event) -> None:
        nonlocal updates
        if isinstance(event, Measured):
            updates = event.updates
            timer.on_round_end(event.step)

    train(job, job.work.algorithm, build_overrides(job.work) | {"train.threads": job.threads}, directory, on_event)


def run_solve(job: Job, directory: Path) -> None:
    def on_event(config: Config, event: Event) -> None:
        if isinstance(event, Evaluated):
            is_last = event.step >= config.train.total_steps
            build_seconds = get_build_seconds()
            seconds = event.train_seconds + build_seconds
            exit_if_finished(job, event.step, seconds, build_seconds, event.score.mean_return, is_last)

    overrides = {"eval.every_steps": EVAL_EVERY_STEPS, "eval.episodes": EVAL_EPISODES, "train.stop_at_return": None}
    train(job, job.preset, overrides, directory, on_event)


def run_act(job: Job, directory: Path) -> None:
    short_run = {"train.total_steps": job.work.round_steps, "train.engine": "eager"}
    train(job, job.work.algorithm, build_overrides(job.work) | short_run, directory, lambda config, event: None)
    observation = gym.make(job.work.env).reset(seed=job.seed)[0]
    serve_actions(partial(noisyrl.load(directory).act, observation), count_parameters(directory))


if __name__ == "__main__":
    job = receive_job()
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"laps": run_laps, "solve": run_solve, "act": run_act}[job.kind](job, Path(temporary_directory))
