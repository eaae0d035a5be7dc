"""A ring buffer of tensors that a graph can append to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noisyrl.envs.observations import Arrays


class TensorRing:
    """Holds the newest `row_count` rows of each tensor. The cursor is a tensor, so one graph serves every row."""

    def __init__(self, row_count: int, device: torch.device) -> None:
        self.row_count, self.device = row_count, device
        self.tensors: dict[str, Tensor] = {}
        self._arrays: Arrays = {}  # the same memory
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)  # the next row to write
        self.size = torch.zeros_like(self.cursor)  # the valid rows, which precede the cursor

    def allocate(self, example: Mapping[str, Tensor]) -> None:
        for name, row in example.items():
            if name not in self.tensors:
                # Unlike torch's, NumPy's zeros commit no memory until they are written.
                self._arrays[name] = np.zeros((self.row_count, *row.shape), row.numpy(force=True).dtype)
                self.tensors[name] = torch.from_numpy(self._arrays[name])

    def append(self, row: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            tensor.index_put_((self.cursor,), row[name][None])
        self.cursor.copy_((self.cursor + 1) % self.row_count)
        self.size.copy_((self.size + 1).clamp_max(self.row_count))

    def find_rows(self, ages: Tensor) -> Tensor:
        """Returns the row of each age. The newest row has age 0."""
        return (self.cursor + (self.row_count - 1) - ages) % self.row_count

    def read_newest(self, count: int) -> Arrays:
        """Returns the newest `count` rows, oldest first. They may be views, which later rows overwrite."""
        end = int(self.cursor) or self.row_count
        rows = slice(end - count, end) if count <= end else np.arange(end - count, end)
        return {name: array[rows] for name, array in self._arrays.items()}

    def discard_newest(self, count: int) -> None:
        self.cursor.copy_((self.cursor - count) % self.row_count)
        self.size.sub_(count)

    def state_dict(self) -> dict[str, Any]:
        """Holds views of the valid rows, in two parts, oldest first."""
        end, size = int(self.cursor), int(self.size)
        wrapped_start = self.row_count - max(0, size - end)
        parts = {name: [rows[wrapped_start:], rows[max(0, end - size) : end]] for name, rows in self.tensors.items()}
        return {"cursor": end, "size": size, "parts": parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        end = state["cursor"]
        self.cursor.fill_(end)
        self.size.fill_(state["size"])
        for name, (older, newer) in state["parts"].items():
            self.allocate({name: torch.tensor(np.zeros(newer.shape[1:], newer.dtype))})
            self.tensors[name][self.row_count - len(older) :] = torch.from_numpy(older)
            self.tensors[name][end - len(newer) : end] = torch.from_numpy(newer)
