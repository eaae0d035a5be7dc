"""The residual convolutions of IMPALA (Espeholt et al., 2018)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

_BLOCKS_PER_STAGE = 2


class ResidualBlock(nn.Module):
    def __init__(self, channel_count: int, has_spectral_norm: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(channel_count, channel_count, 3, padding=1)
        self.second = nn.Conv2d(channel_count, channel_count, 3, padding=1)
        for convolution in (self.first, self.second) if has_spectral_norm else ():
            spectral_norm(convolution)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def make_impala_layers(
    layout: tuple[int, int, int], stage_channels: Sequence[int], has_spectral_norm: bool, has_final_pool: bool
) -> tuple[nn.Sequential, int]:
    """`layout` is the input's (channels, height, width). Returns the layers, and the size of their output."""
    (channel_count, height, width), layers = layout, nn.Sequential()
    for filters in stage_channels:
        layers.extend([nn.Conv2d(channel_count, filters, 3, padding=1), _make_pool()])
        layers.extend([ResidualBlock(filters, has_spectral_norm) for _ in range(_BLOCKS_PER_STAGE)])
        channel_count = filters
    layers.extend([nn.ReLU(), _make_pool()] if has_final_pool else [nn.ReLU()])
    divisor = 2 ** (len(stage_channels) + has_final_pool)
    return layers, channel_count * -(-height // divisor) * -(-width // divisor)


def _make_pool() -> nn.Module:
    """Halves each side, rounding up."""
    return nn.MaxPool2d(3, stride=2, padding=1)
