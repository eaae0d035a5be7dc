"""Stores transitions as [time, env] tensors, and gathers batches from them inside a graph."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from noisyrl.envs.batch import StepResult
from noisyrl.envs.observations import Arrays
from noisyrl.framework.components.fused.ring import TensorRing
from noisyrl.framework.data import NEXT_OBS, OBS, Fragment

_OUTCOME_FIELDS = ("reward", "terminated", "truncated")


class DeviceStorage(TensorRing):
    """Each transition holds its true next observation, so a row needs no links. An index is row * env_count + env."""

    def __init__(self, row_count: int, env_count: int, gamma: float, device: torch.device) -> None:
        super().__init__(row_count, device)
        self.env_count, self._gamma = env_count, gamma
        self.env_indices = torch.arange(env_count, device=device)

    def gather(self, indices: Tensor, n_step: int) -> dict[str, Tensor]:
        """Returns the n-step transitions from `indices`. One that reaches the newest row is shorter."""
        fields = {name: tensor.flatten(0, 1) for name, tensor in self.tensors.items()}
        discount: Tensor | float
        if n_step == 1:
            last, reward, discount = indices, fields["reward"][indices], self._gamma
        else:
            offsets = torch.arange(n_step, device=self.device)
            window = (indices[:, None] + offsets * self.env_count) % len(fields["reward"])  # [batch, n_step]
            is_newest = window // self.env_count == (self.cursor + self.row_count - 1) % self.row_count
            is_last = is_newest | fields["terminated"][window] | fields["truncated"][window]
            last_offset = torch.where(is_last, offsets, n_step - 1).amin(1, keepdim=True)
            powers = torch.tensor([self._gamma**power for power in range(n_step + 1)], device=self.device)
            reward = torch.where(offsets <= last_offset, powers[:-1] * fields["reward"][window], 0).sum(1)
            last, discount = window.gather(1, last_offset)[:, 0], powers[last_offset[:, 0] + 1]
        batch = {
            name: field[last if name.startswith(NEXT_OBS) else indices]
            for name, field in fields.items()
            if name not in _OUTCOME_FIELDS
        }
        return batch | {"reward": reward, "discount": discount * ~fields["terminated"][last]}

    def gather_rollout(self, length: int) -> dict[str, Tensor]:
        """Returns the newest `length` rows as a [time, env] batch."""
        rows = self.find_rows(torch.arange(length - 1, -1, -1, device=self.device))
        batch = {name: tensor[rows] for name, tensor in self.tensors.items()}
        terminated, truncated = batch.pop("terminated"), batch.pop("truncated")
        return batch | {"discount": self._gamma * ~terminated, "ended": terminated | truncated}

    def truncate_episodes(self) -> None:
        """Ends each episode at the newest row, so that no later step is joined to it."""
        if "truncated" in self.tensors:
            self.tensors["truncated"][int(self.cursor) - 1] = True


def make_row(
    observation: Mapping[str, Tensor], action: Tensor, extras: Mapping[str, Tensor], result: StepResult[Tensor]
) -> dict[str, Tensor]:
    row = {**extras, "action": action} | {name: getattr(result, name) for name in _OUTCOME_FIELDS}
    row |= {OBS + name: part for name, part in observation.items()}
    return row | {NEXT_OBS + name: part for name, part in result.final_observation.items()}


def convert_to_fragment(rows: Arrays, last_observation: Arrays, streams: tuple[int, ...]) -> Fragment:
    """`rows` are consecutive rows of a storage, and `last_observation` follows them."""
    ended = rows["terminated"] | rows["truncated"]
    observations = {name: np.concatenate([rows[OBS + name], part[None]]) for name, part in last_observation.items()}
    times, env_indices = ended.nonzero()
    finals = {name: rows[NEXT_OBS + name][times, env_indices] for name in observations} if len(times) else {}
    extras = {
        name: array
        for name, array in rows.items()
        if name not in ("action", *_OUTCOME_FIELDS) and not name.startswith((OBS, NEXT_OBS))
    }
    flags = rows["terminated"].copy(), rows["truncated"].copy()  # the noise probe keeps these
    return Fragment(observations, rows["action"], rows["reward"], *flags, finals, streams, extras=extras)
