"""Preallocated input tensors that pass NumPy data to a routine."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class Inputs:
    """Named tensors at fixed addresses, so that a captured graph reads the values of each `load`."""

    def __init__(self, example: Mapping[str, NDArray[Any]], device: torch.device) -> None:
        self._host = {name: torch.from_numpy(np.array(array)).clone() for name, array in example.items()}
        self._arrays = {name: tensor.numpy() for name, tensor in self._host.items()}
        self.tensors = {name: tensor.to(device) for name, tensor in self._host.items()}
        self._is_on_host = device.type == "cpu"

    def load(self, values: Mapping[str, Any]) -> None:
        for name, array in self._arrays.items():
            array[...] = values[name]
        if not self._is_on_host:
            for name, tensor in self.tensors.items():
                tensor.copy_(self._host[name])
