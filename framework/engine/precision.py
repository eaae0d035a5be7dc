"""Lowers the precision of convolutions only. Values, losses, weights and the optimiser stay float32."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Bfloat16Convolutions(TorchFunctionMode):
    """Autocast would also round the output layer, with an error larger than the gaps between action values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d or kwargs:
            return func(*args, **(kwargs or {}))
        rounded: list[Any] = [argument.bfloat16() if isinstance(argument, Tensor) else argument for argument in args]
        return func(*rounded).to(args[0].dtype)
