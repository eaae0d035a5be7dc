"""Batch renormalisation (Ioffe, 2017)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_EPSILON = 1e-3
_MAX_STD_RATIO, _MAX_MEAN_SHIFT = 3.0, 5.0


class BatchRenorm(nn.Module):
    """Normalises [batch, size] by running statistics, with the gradient of batch normalisation.

    For the first `warmup_count` batches it is plain batch normalisation. In `eval()` mode it changes no statistics.
    """

    running_mean: Tensor
    running_variance: Tensor
    batch_count: Tensor

    def __init__(self, size: int, momentum: float, warmup_count: int) -> None:
        super().__init__()
        self._momentum, self._warmup_count = momentum, warmup_count
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_variance", torch.ones(size))
        self.register_buffer("batch_count", torch.zeros(()))  # float32 stops at 2**24, long after any warm-up

    def forward(self, x: Tensor) -> Tensor:
        running_std = (self.running_variance + _EPSILON).sqrt()
        if not self.training:
            return torch.addcmul(self.bias, x - self.running_mean, self.weight / running_std)
        mean = x.mean(0)
        centred = x - mean
        variance = centred.square().mean(0)
        std = (variance + _EPSILON).sqrt()
        with torch.no_grad():
            is_warm = self.batch_count >= self._warmup_count
            ratio = torch.where(is_warm, (std / running_std).clamp(1 / _MAX_STD_RATIO, _MAX_STD_RATIO), 1)
            shift = ((mean - self.running_mean) / running_std).clamp(-_MAX_MEAN_SHIFT, _MAX_MEAN_SHIFT) * is_warm
            self.running_mean.add_(mean - self.running_mean, alpha=self._momentum)
            self.running_variance.add_(variance - self.running_variance, alpha=self._momentum)
            self.batch_count.add_(1)
        return torch.addcmul(self.bias + self.weight * shift, centred, self.weight * ratio / std)


@contextmanager
def use_running_statistics(network: nn.Module) -> Iterator[None]:
    """Puts only the `BatchRenorm` layers in `eval()` mode, so that parameter noise stays on."""
    layers = [module for module in network.modules() if isinstance(module, BatchRenorm) and module.training]
    try:
        for layer in layers:
            layer.eval()
        yield
    finally:
        for layer in layers:
            layer.train()
