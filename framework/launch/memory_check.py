"""Rejects a network that is too large to train in host memory, before its weights are initialised."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.config.schema import Config
from noisyrl.framework.engine.routine import is_out_of_memory
from noisyrl.framework.machine import get_memory_bytes
from noisyrl.framework.networks.network import Model

_HOST_COPIES_CPU_TRAINING = 6  # weights, gradients, two optimiser moments, best and last checkpoints
_HOST_COPIES_GPU_TRAINING = 4  # checkpoints only
_NETWORK_SETTINGS = ("hidden", "convolutions")


def build_checked_network(blueprint: Blueprint) -> Model:
    """Checks each parameter on registration, before initialisation commits its memory pages."""
    sizes: dict[int, int] = {}
    copy_count = _HOST_COPIES_CPU_TRAINING if blueprint.device.type == "cpu" else _HOST_COPIES_GPU_TRAINING
    available_bytes = get_memory_bytes()

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
            sizes[id(parameter)] = parameter.nbytes
        if (required_bytes := copy_count * sum(sizes.values())) > available_bytes:
            raise UsageError(
                f"Training the network needs at least {required_bytes / 1e9:,.1f} GB, and this machine has "
                f"{available_bytes / 1e9:,.1f} GB. Reduce {_describe_sizes(blueprint.config, _NETWORK_SETTINGS)}."
            )

    hook = nn.modules.module.register_module_parameter_registration_hook(count_parameter)
    with hook, report_allocation_failures(blueprint.config, UsageError):
        return blueprint.build_network()


@contextmanager
def report_allocation_failures(config: Config, error_class: type[Exception] = RunError) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        sizes = _describe_sizes(config, (*_NETWORK_SETTINGS, "batch_size"))
        raise error_class(f"Torch is out of memory. Reduce {sizes}.") from error


def _describe_sizes(config: Config, names: tuple[str, ...]) -> str:
    settings = [f"algo.{name}={value}" for name in names if (value := getattr(config.algo, name, None))]
    return " or ".join(settings) or f"the size of components.network={config.components.network}"
