"""Makes the steppers and batches of a tensor environment."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium.envs.registration import EnvSpec

from noisyrl.envs.factory import GymFactory
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.spaces import INTERFACE_VERSION, ResetSample, Spaces
from noisyrl.envs.tensor.adapter import TensorEnvAdapter, to_gymnasium
from noisyrl.envs.tensor.device import CPU
from noisyrl.envs.tensor.env import TensorEnv
from noisyrl.envs.tensor.stepper import TensorStepper
from noisyrl.envs.wrappers import Env
from noisyrl.errors import UsageError
from noisyrl.framework.tensor_envs.batch import TRACED_ENGINE, TensorBatch
from noisyrl.framework.tensor_envs.lookup import create_env
from noisyrl.framework.tensor_envs.validation import validate_tensor_env


class TensorFactory(EnvFactory):
    """`serial_factory` makes the same environment in its Gymnasium adapter, and reports errors in its arguments."""

    engine = TRACED_ENGINE  # of its batches; a training run sets its own

    def __init__(self, serial_factory: GymFactory) -> None:
        self._serial_factory, self.interface_version = serial_factory, serial_factory.interface_version

    def sample(self) -> ResetSample:
        return self._serial_factory.sample()

    def batch(self, spaces: Spaces, size: int, step_cap: int | None = None) -> TensorBatch:
        return TensorBatch(
            TensorStepper(self.make_tensor_env(), spaces, size, CPU, step_cap), spaces, size, self.engine
        )

    def make_stepper(self, spaces: Spaces, size: int, device: torch.device) -> TensorStepper:
        env = self.make_tensor_env()
        if device != CPU:  # `make_tensor_factory` has validated it on the CPU
            validate_tensor_env(env, device)
        return TensorStepper(env, spaces, size, device)

    def make_tensor_env(self) -> TensorEnv:
        adapter = self._serial_factory.make().unwrapped
        assert isinstance(adapter, TensorEnvAdapter)
        return adapter.tensor_env


def make_tensor_factory(
    spec: EnvSpec,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[Mapping[str, Any]] = (),
    index_kwarg: str | None = None,
    interface_version: int = INTERFACE_VERSION,
    backend: str = "auto",
) -> EnvFactory:
    """`spec` is from `find_tensor_spec`. Settings that need separate instances give a factory of Gymnasium adapters."""
    wrappers = [*({"name": entry.entry_point, "kwargs": entry.kwargs} for entry in spec.additional_wrappers), *wrappers]
    serial_setting = "env.wrappers" if wrappers else index_kwarg and "env.index_kwarg"
    if backend == "envpool":
        raise UsageError("env.backend=envpool cannot run a tensor environment. Use env.backend=auto.")
    if backend == "native" and serial_setting:
        raise UsageError(
            f"env.backend=native cannot apply {serial_setting} to a tensor environment. Use auto or serial."
        )
    kwargs = spec.kwargs | dict(kwargs)
    time_limit = kwargs.pop("max_episode_steps", None)
    assert callable(spec.entry_point)
    creator = partial(_create_adapter, spec.entry_point, spec.max_episode_steps if time_limit is None else time_limit)
    make_serial_factory = partial(GymFactory, EnvSpec("UserEnvironment", entry_point=creator), kwargs)
    bare_factory, wrapped_factory = make_serial_factory((), index_kwarg), make_serial_factory(wrappers, index_kwarg)
    bare_factory.interface_version = wrapped_factory.interface_version = interface_version
    factory = TensorFactory(bare_factory)
    validate_tensor_env(factory.make_tensor_env(), CPU)
    return wrapped_factory if serial_setting or backend == "serial" else factory


def _create_adapter(
    creator: Callable[..., Any], time_limit: int | None, /, render_mode: str | None = None, **kwargs: Any
) -> Env:
    env = create_env(creator, kwargs)
    if time_limit is not None:
        env.max_episode_steps = None if time_limit == -1 else time_limit
    return to_gymnasium(env, render_mode)
