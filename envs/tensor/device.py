"""Places a tensor environment on a device, so that its code never names one."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from noisyrl.envs.tensor.env import TensorEnv

CPU = torch.device("cpu")


def move_env(env: TensorEnv, device: torch.device) -> TensorEnv:
    """Returns a shallow copy with each tensor and module attribute on `device`, also within lists and dicts."""

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, nn.Module):
            return copy.deepcopy(leaf).requires_grad_(False).to(device)
        return leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf

    moved = copy.copy(env)
    attributes = {name: value for owner in (*type(env).__mro__[::-1], env) for name, value in vars(owner).items()}
    for name, value in attributes.items():
        if any(isinstance(leaf, Tensor | nn.Module) for leaf in tree_leaves(value)):
            vars(moved)[name] = tree_map(move_leaf, value)
    return moved


def use_default_device(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `torch.rand`, `torch.zeros` and the like allocate on `device`."""
    return nullcontext() if device.type == "cpu" else device  # the context slows every operator
