"""Limits on the number of workers and environments."""

from noisyrl.errors import UsageError
from noisyrl.framework.config.schema import Config
from noisyrl.framework.machine import count_cores, get_memory_bytes

WORKER_BYTES = 400e6  # the private memory of a process that has imported Ray and the CUDA build of torch


def choose_worker_count(config: Config, is_driver_busy: bool) -> int:
    """For `runtime.workers=auto`: one per free core, limited by half the memory and `env.max_instances`."""
    if config.runtime.address is not None:
        raise UsageError("runtime.workers=auto uses the local core count. With runtime.address, specify a number.")
    limits = [count_cores() - config.train.threads * is_driver_busy, int(get_memory_bytes() / 2 / WORKER_BYTES)]
    if config.env.max_instances is not None:
        limits.append((config.env.max_instances - (config.eval.episodes > 0)) // config.env.num_envs)
    return max(0, min(limits))


def check_instances(config: Config) -> None:
    limit, is_evaluating = config.env.max_instances, config.eval.episodes > 0
    if limit is not None and config.training_env_count + is_evaluating > limit:
        detail = ", and evaluation at least one more (eval.episodes=0 disables it)" if is_evaluating else ""
        raise UsageError(
            f"env.max_instances={limit} is too low: env.num_envs={config.env.num_envs} and "
            f"runtime.workers={config.runtime.workers} need {config.training_env_count} environments{detail}."
        )
    if config.env.index_kwarg in config.env.kwargs:
        raise UsageError(f"env.kwargs sets {config.env.index_kwarg}, which env.index_kwarg sets per instance.")
