"""Runs laps with RLtools, on its C++ Pendulum.

Its Python package exposes neither its critics nor an update counter, so both counts are computed from its settings.
"""

import ctypes
import os
import sysconfig
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import rltools
from jobs import Job, LapTimer, receive_job
from workloads import Workload

_OBSERVATION_SIZE, _ACTION_SIZE = 3, 1
_PENDULUM = {"path": str(Path(__file__).with_name("rltools_pendulum")), "action_dim": _ACTION_SIZE}


def compile_module(job: Job) -> Any:
    os.environ["MKL_NUM_THREADS"] = str(job.threads)
    # RLtools links libpython with no run path, so the loader cannot find it outside the system's directories.
    libpython = Path(sysconfig.get_config_var("LIBDIR"), f"libpython{sysconfig.get_python_version()}.so")
    if libpython.exists():
        ctypes.CDLL(libpython)
    work = job.work
    (width,) = set(work.hidden)
    # Processes that start together need separate build directories.
    kwargs = {"interface_name": f"threads_{job.threads}", "enable_evaluation": False}
    kwargs |= {"GAMMA": work.gamma, "OPTIMIZER_ALPHA": work.lr, "N_ENVIRONMENTS": work.envs}
    for network in ("ACTOR", "CRITIC"):
        kwargs |= {f"{network}_HIDDEN_DIM": width, f"{network}_NUM_LAYERS": len(work.hidden) + 1}
        kwargs[f"{network}_ACTIVATION_FUNCTION"] = work.activation.upper()
    if work.is_on_policy:
        kwargs |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": work.rollout, "BATCH_SIZE": work.batch, "N_EPOCHS": work.epochs}
        kwargs |= {"LAMBDA": work.gae_lambda, "ACTION_ENTROPY_COEFFICIENT": work.entropy}
        return rltools.PPO(_PENDULUM, TOTAL_STEP_LIMIT=work.total_steps, **kwargs)
    kwargs |= {"ACTOR_BATCH_SIZE": work.batch, "CRITIC_BATCH_SIZE": work.batch, "CRITIC_POLYAK": 1 - work.tau}
    kwargs |= {"REPLAY_BUFFER_CAP": work.buffer, "N_WARMUP_STEPS": work.starts}
    return rltools.SAC(_PENDULUM, STEP_LIMIT=work.total_steps, **kwargs)


def count_parameters(work: Workload) -> int:
    def count_mlp_parameters(input_size: int, output_size: int) -> int:
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise([input_size, *work.hidden, output_size]))

    if work.is_on_policy:  # the actor, its log standard deviation, and the critic
        actor_count = count_mlp_parameters(_OBSERVATION_SIZE, _ACTION_SIZE) + _ACTION_SIZE
        return actor_count + count_mlp_parameters(_OBSERVATION_SIZE, 1)
    critic_count = count_mlp_parameters(_OBSERVATION_SIZE + _ACTION_SIZE, 1)
    return count_mlp_parameters(_OBSERVATION_SIZE, 2 * _ACTION_SIZE) + 2 * critic_count + 1  # 1 is the temperature


def count_updates(work: Workload, round_count: int) -> int:
    """SAC makes one update per round after its warm-up steps."""
    return round_count * work.epochs * work.minibatches if work.is_on_policy else max(0, round_count - work.starts)


def main(job: Job) -> None:
    work, state, round_count = job.work, compile_module(job).State(job.seed), 0
    timer = LapTimer(lambda: count_updates(work, round_count), lambda: {"parameters": count_parameters(work)})
    for round_count in count(1):
        state.step()
        timer.on_round_end(round_count * work.round_steps)


if __name__ == "__main__":
    main(receive_job())
