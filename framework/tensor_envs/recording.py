"""Renders one environment of a tensor batch, so that a video shows the episodes of `evaluate`."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.observations import Arrays
from noisyrl.envs.rendering import RecordedBatch, RenderingEnvFactory
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.tensor.adapter import TensorEnvAdapter
from noisyrl.framework.tensor_envs.batch import TensorBatch
from noisyrl.framework.tensor_envs.factory import TensorFactory


def make_rendering_factory(factory: EnvFactory, add_frame: Callable[[Any, float], None]) -> RenderingEnvFactory:
    if isinstance(factory, TensorFactory):
        return _RenderingTensorFactory(factory, add_frame)
    return RenderingEnvFactory(factory, add_frame)


class _RenderingTensorFactory(RenderingEnvFactory):
    def __init__(self, factory: TensorFactory, add_frame: Callable[[Any, float], None]) -> None:
        super().__init__(factory, add_frame)
        self._tensor_factory = factory

    def batch(self, spaces: Spaces, size: int, step_cap: int | None = None) -> Any:
        self.size = size
        return _RecordedTensorBatch(self._tensor_factory.batch(spaces, size, step_cap), self)


class _RecordedTensorBatch(RecordedBatch):
    def __init__(self, batch: TensorBatch, factory: RenderingEnvFactory) -> None:
        super().__init__(batch, factory)
        self._tensor_batch, self._renderer = batch, TensorEnvAdapter(batch.stepper.env, "rgb_array")

    def _render_observation(self, observation: Arrays, actions: NDArray[Any] | None) -> None:
        state = self._tensor_batch.final_state if actions is None else self._tensor_batch.stepper.state
        self._renderer.state = {name: part[[self._env_index]] for name, part in state.items()}
        self._factory.render_frame(self._renderer)
