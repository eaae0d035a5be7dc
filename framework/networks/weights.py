"""Stores a network's tensors in a few flat blocks, so that an optimiser step or a copy takes few operators."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from noisyrl.errors import UsageError
from noisyrl.framework.networks.noise import list_noise_tensors


class Weights:
    """`blocks[i]` holds `groups[i]`. Further blocks hold the other parameters and the buffers, by dtype."""

    def __init__(self, network: nn.Module, groups: Sequence[Sequence[Tensor]]) -> None:
        grouped = [id(tensor) for group in groups for tensor in group]
        if len(set(grouped)) < len(grouped):
            raise UsageError("A parameter can belong to only one phase.")
        ungrouped: dict[torch.dtype, list[Tensor]] = {}
        for tensor in _list_learned_tensors(network):
            if id(tensor) not in grouped:
                ungrouped.setdefault(tensor.dtype, []).append(tensor)
        self.blocks = [_flatten_into_block(group) for group in (*groups, *ungrouped.values())]

    def export(self) -> list[NDArray[Any]]:
        return [block.cpu().numpy().copy() for block in self.blocks]

    def load(self, arrays: Sequence[NDArray[Any]]) -> None:
        for block, array in zip(self.blocks, arrays, strict=True):
            block.copy_(torch.tensor(array))  # arrays from Ray are read-only, which from_numpy warns about

    def soft_update(self, other: "Weights", rate: Tensor) -> None:
        for block, source in zip(self.blocks, other.blocks, strict=True):
            if block.dtype == rate.dtype:
                block.lerp_(source, rate)
            else:
                block.copy_(torch.where(rate > 0, source, block))


def export_weights(network: nn.Module) -> dict[str, NDArray[Any]]:
    """Return a copy of the state dict without the noise samples of user layers."""
    learned = {id(tensor) for tensor in _list_learned_tensors(network)}
    state = network.state_dict(keep_vars=True)
    return {name: tensor.numpy(force=True).copy() for name, tensor in state.items() if id(tensor) in learned}


def import_weights(network: nn.Module, stored: Mapping[str, NDArray[Any]]) -> None:
    """Write in place, so that graphs and copies that share the memory are updated."""
    expected = {name: array.shape for name, array in export_weights(network).items()}
    for name in sorted(expected.keys() | stored.keys()):
        shape = stored[name].shape if name in stored else None
        if shape != expected.get(name):
            raise UsageError(
                f"The stored weights do not fit this network: {name} is {shape or 'absent'} in the checkpoint "
                f"and {expected.get(name) or 'absent'} in the network."
            )
    network.load_state_dict({name: torch.tensor(array) for name, array in stored.items()}, strict=False)


def share_weights[ModuleT: nn.Module](network: ModuleT) -> ModuleT:
    """Return a copy that shares the weights' memory, but has separate noise and training mode."""
    return copy.deepcopy(network, {id(tensor): tensor for tensor in _list_learned_tensors(network)})


def _list_learned_tensors(network: nn.Module) -> list[Tensor]:
    noise = set(map(id, list_noise_tensors(network)))
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if id(tensor) not in noise]


def _flatten_into_block(tensors: Sequence[Tensor]) -> Tensor:
    block = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    for tensor, part in zip(tensors, block.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = part.view(tensor.shape)
    return block
