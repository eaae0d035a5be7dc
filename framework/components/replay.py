"""Replays turn fragments into batches. Each composes a storage and a sampler."""

from typing import Any, ClassVar, Protocol

from numpy.typing import NDArray

from noisyrl.envs.observations import Arrays
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.samplers import PrioritisedSampler, UniformSampler
from noisyrl.framework.components.sequences import SequenceReader
from noisyrl.framework.components.storage import HostStorage, Indices
from noisyrl.framework.config.algo import BufferSettings, RecurrentSettings
from noisyrl.framework.data import Fragment
from noisyrl.framework.machine import get_memory_bytes
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import SeedName

_BYTES_PER_GATHER = 2**20  # several batches are gathered at once, up to a size that stays in the CPU's cache


class Replay(Protocol):
    """The interface of replays and on-policy buffers.

    One that returns no step where `Fragment.is_valid` is false also sets `skips_reset_steps = True`.
    """

    is_on_policy: ClassVar[bool]  # then each fragment has the full length, and is used as a whole
    supports_prefetch: ClassVar[bool]  # batches may be sampled before they are due, and so lack the newest steps
    max_batch_count: int  # the largest `batch_count` that `sample_batches` is called with

    @property
    def nbytes(self) -> int: ...

    @property
    def transition_count(self) -> int: ...

    def add(self, fragment: Fragment) -> None: ...

    def sample_batches(self, batch_count: int, progress: float) -> list[Arrays]:
        """Returns one batch per update. An on-policy buffer returns none while its batch is incomplete."""

    def update_priorities(self, indices: Indices, priorities: NDArray[Any]) -> None:
        """Called after an update on a batch that has `weight` and `replay_index`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], continues: bool = True) -> None:
        """`continues` is false when the state comes from another run."""


@register("replay", "uniform")
class UniformReplay:
    reads = BufferSettings
    is_on_policy = False
    supports_prefetch = True
    skips_reset_steps = True
    sampler_class: ClassVar[type[UniformSampler]] = UniformSampler

    def __init__(self, blueprint: Blueprint) -> None:
        config, codec = blueprint.config, blueprint.spaces.observations
        self.settings: BufferSettings = blueprint.algorithm.settings
        self._row_bytes = HostStorage.count_row_bytes(codec) + blueprint.spaces.actions.allocate().nbytes
        recurrent = self.settings if isinstance(self.settings, RecurrentSettings) and self.settings.recurrent else None
        if recurrent is not None:
            self._row_bytes += recurrent.recurrent_size * (8 if recurrent.recurrent == "lstm" else 4)
        capacity = self.settings.buffer_size
        if capacity * self._row_bytes > (memory := get_memory_bytes()):
            raise UsageError(
                f"algo.buffer_size={capacity}: this replay needs {capacity * self._row_bytes / 1e9:,.1f} GB, "
                f"and this machine has {memory / 1e9:,.1f} GB."
            )
        unusable_count = codec.frame_stack - 1 + blueprint.spaces.has_reset_steps  # consecutive, per environment
        minimum = max(config.round_steps, 2 * unusable_count * config.training_env_count)
        if capacity < minimum:
            raise UsageError(f"algo.buffer_size must be at least {minimum}, to hold one rollout, not {capacity}.")
        self.storage = HostStorage(codec, capacity, self.settings.gamma)
        self.sampler = self.sampler_class(self.storage, self.settings, blueprint.seed(SeedName.REPLAY))
        self._sequences = None
        if recurrent is not None:
            length = recurrent.count_sequence_steps()
            self._sequences = SequenceReader(self.storage, length, self.settings.burn_in_steps, self.settings.n_step)
        batch_bytes = 2 * codec.frame_stack * self._row_bytes * self.settings.batch_size
        self.max_batch_count = max(1, _BYTES_PER_GATHER // batch_bytes) if self.supports_prefetch else 1

    @property
    def nbytes(self) -> int:
        return len(self.storage) * self._row_bytes

    @property
    def transition_count(self) -> int:
        return len(self.storage)

    def add(self, fragment: Fragment) -> None:
        self.sampler.add(fragment.step_count)
        self.storage.add(fragment if self._sequences is None else self._sequences.link_fragment(fragment))

    def sample_batches(self, batch_count: int, progress: float) -> list[Arrays]:
        size = self.settings.batch_size
        if self._sequences is not None:
            indices = self.sampler.sample_indices(batch_count, size // self._sequences.length)
            arrays = self._sequences.gather(indices, self.sampler.compute_extras(indices, progress))
        else:
            indices = self.sampler.sample_indices(*((size,) if batch_count == 1 else (batch_count, size)))
            arrays = self.storage.gather(indices, self.settings.n_step) | self.sampler.compute_extras(indices, progress)
            if batch_count == 1:  # it has no batch axis to split
                return [arrays]
        return [dict(zip(arrays, parts, strict=True)) for parts in zip(*arrays.values(), strict=True)]

    def update_priorities(self, indices: Indices, priorities: NDArray[Any]) -> None:
        self.sampler.update_priorities(indices, priorities)

    def state_dict(self) -> dict[str, Any]:
        state = {"storage": self.storage.state_dict(), "sampler": self.sampler.state_dict()}
        return state if self._sequences is None else state | {"streams": list(self._sequences.newest_steps.items())}

    def load_state_dict(self, state: dict[str, Any], continues: bool = True) -> None:
        self.storage.load_state_dict(state["storage"], continues)
        self.sampler.load_state_dict(state["sampler"] if continues else None)
        if self._sequences is not None and continues:
            self._sequences.newest_steps = dict(state["streams"])


@register("replay", "prioritised")
class PrioritisedReplay(UniformReplay):
    supports_prefetch = False  # each batch depends on the priorities from the previous update
    sampler_class = PrioritisedSampler
