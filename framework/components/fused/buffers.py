"""The counterparts of the rollout buffer and the replays, on a `DeviceStorage`."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.fused.storage import DeviceStorage, convert_to_fragment
from noisyrl.framework.components.fused.sum_tree import TensorSumTree
from noisyrl.framework.components.samplers import compute_importance_weights, compute_sampling_weights
from noisyrl.framework.config.algo import BufferSettings
from noisyrl.framework.config.schema import Config
from noisyrl.framework.data import NEXT_OBS, OBS, REPLAY_INDEX, WEIGHT, Fragment

RING = "ring"  # the key of a stored replay that has this format

_MAX_SEGMENT_STEPS, _MAX_SEGMENT_ROUNDS = 65_536, 256
_FLOAT32_RESOLUTION = 2**-24


def count_segment_rounds(config: Config) -> int:
    """Returns the most rounds that may run between two reads of their results by the host."""
    return min(max(1, _MAX_SEGMENT_STEPS // config.round_steps), _MAX_SEGMENT_ROUNDS)


class DeviceBuffer:
    """On its own it is the on-policy buffer, whose rows are kept only until the host has read them."""

    is_on_policy: ClassVar[bool] = True

    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config
        self.storage = DeviceStorage(self.count_rows(config), config.env.num_envs, config.algo.gamma, blueprint.device)

    @staticmethod
    def count_rows(config: Config) -> int:
        return count_segment_rounds(config) * config.algo.rollout_steps

    @property
    def nbytes(self) -> int:
        return 0

    def add(self, row: dict[str, Tensor]) -> None:
        self.storage.append(row)

    def discard_newest(self, row_count: int) -> None:
        self.storage.discard_newest(row_count)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any], continues: bool = True) -> None:
        pass


class DeviceReplay(DeviceBuffer):
    is_on_policy = False

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.settings: BufferSettings = blueprint.algorithm.settings

    @staticmethod
    def count_rows(config: Config) -> int:
        assert isinstance(config.algo, BufferSettings)
        return config.algo.buffer_size // config.env.num_envs

    @property
    def nbytes(self) -> int:
        return int(self.storage.size) * sum(tensor[0].nbytes for tensor in self.storage.tensors.values())

    def sample_batch(self, progress: Tensor) -> dict[str, Tensor]:
        storage = self.storage
        # A float32 has too few values to be uniform over a large replay.
        coarse, fine = torch.rand(2, self.settings.batch_size, device=storage.device).double()
        offsets = ((coarse + fine * _FLOAT32_RESOLUTION) * (storage.size * storage.env_count)).long()
        capacity = storage.row_count * storage.env_count
        indices = (storage.cursor * storage.env_count + (capacity - 1) - offsets) % capacity
        return storage.gather(indices, self.settings.n_step)

    def update_priorities(self, indices: Tensor, priorities: Tensor) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {RING: self.storage.state_dict()}

    def load_state_dict(self, state: dict[str, Any], continues: bool = True) -> None:
        self.storage.load_state_dict(state[RING])


class PrioritisedDeviceReplay(DeviceReplay):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._tree = TensorSumTree(self.storage.row_count * self.storage.env_count, blueprint.device)
        self._max_weight = torch.ones((), device=blueprint.device)

    def add(self, row: dict[str, Tensor]) -> None:
        self._set_row_weights(self.storage.cursor, self._max_weight)
        super().add(row)

    def discard_newest(self, row_count: int) -> None:
        rows = self.storage.find_rows(torch.arange(row_count, device=self.storage.device))
        self._set_row_weights(rows, torch.zeros_like(self._max_weight))
        super().discard_newest(row_count)

    def sample_batch(self, progress: Tensor) -> dict[str, Tensor]:
        indices = self._tree.sample_indices(self.settings.batch_size)
        weights = self._tree.weights[indices]
        extras = {WEIGHT: compute_importance_weights(weights, weights.amin(), self.settings, progress)}
        return self.storage.gather(indices, self.settings.n_step) | extras | {REPLAY_INDEX: indices}

    def update_priorities(self, indices: Tensor, priorities: Tensor) -> None:
        # A failed update is reported later, and must not corrupt the tree until then.
        weights = compute_sampling_weights(priorities.nan_to_num(1, 1), self.settings)
        self._tree.set_weights(indices, weights)
        self._max_weight.copy_(torch.maximum(self._max_weight, weights.amax()))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"levels": self._tree.levels, "max_weight": self._max_weight}

    def load_state_dict(self, state: dict[str, Any], continues: bool = True) -> None:
        super().load_state_dict(state)
        for tensor, stored in zip(self._tree.levels, state["levels"], strict=True):
            tensor.copy_(torch.tensor(stored))
        self._max_weight.fill_(state["max_weight"].item())

    def _set_row_weights(self, rows: Tensor, weight: Tensor) -> None:
        indices = (rows[:, None] * self.storage.env_count + self.storage.env_indices).flatten()
        self._tree.set_weights(indices, weight.expand(len(indices)))


def iterate_stored_fragments(state: dict[str, Any], max_step_count: int) -> Iterator[Fragment]:
    """Yields the transitions of a stored `DeviceReplay`, oldest first, in streams that no collector uses."""
    rows = {name: np.concatenate(parts) for name, parts in state[RING]["parts"].items()}
    row_count, env_count = rows["reward"].shape if rows else (0, 1)
    names = [name.removeprefix(OBS) for name in rows if name.startswith(OBS)]
    width = min(env_count, max_step_count)
    length = max_step_count // width
    for start in range(0, row_count, length):
        end = start + length
        prefix, last_row = (OBS, end) if end < row_count else (NEXT_OBS, -1)
        for first_env in range(0, env_count, width):
            envs = slice(first_env, first_env + width)
            yield convert_to_fragment(
                {name: array[start:end, envs] for name, array in rows.items()},
                {name: rows[prefix + name][last_row, envs] for name in names},
                tuple(range(-env_count, 0)[envs]),
            )
