"""Helpers shared by the SBX and Rejax benchmarks."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jobs import JitClock


class GridQNetwork(nn.Module):
    """MinAtar's baseline network, with the fields that SBX passes and the method that Rejax calls."""

    n_actions: int
    n_units: int
    activation_fn: Callable[[jax.Array], jax.Array] = nn.relu

    @nn.compact
    def __call__(self, grids: jax.Array) -> jax.Array:
        features = self.activation_fn(nn.Conv(16, (3, 3), padding="VALID")(grids.astype("float32")))
        features = self.activation_fn(nn.Dense(self.n_units)(features.reshape(len(grids), -1)))
        return nn.Dense(self.n_actions)(features)

    def take(self, grids: jax.Array, actions: jax.Array) -> jax.Array:
        return jax.numpy.take_along_axis(self(grids), actions[:, None], axis=1)[:, 0]


def count_parameters(train_states: list[Any]) -> int:
    return sum(leaf.size for state in train_states for leaf in jax.tree.leaves(state.params))


def record_compile_times(clock: JitClock) -> None:
    def record_span(event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            clock.add(start_time, end_time)

    jax.monitoring.register_event_time_span_listener(record_span)
