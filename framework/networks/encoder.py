"""Maps the arrays of an observation to one feature vector. All preprocessing is part of the network."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from noisyrl.envs.observations import Leaf, ObservationCodec, get_image_layout, is_channels_last
from noisyrl.errors import UsageError
from noisyrl.framework.config.algo import NetworkSettings
from noisyrl.framework.networks.impala import make_impala_layers
from noisyrl.framework.networks.one_hot import mark_one_hot

Observation = dict[str, Tensor]
Convolutions = Sequence[Sequence[int]]  # filters, kernel and stride of each layer

_CLIP = 10.0  # standard deviations; bounds a previously constant feature when it first changes
_MIN_NATURE_IMAGE_SIZE = 36
_NATURE, _MINATAR = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], [(16, 3, 1)]


class ImpalaOptions(NamedTuple):
    stage_channels: Sequence[int]
    has_spectral_norm: bool
    has_final_pool: bool


class Standardise(nn.Module):
    """The driver updates these buffers during training. Elsewhere they are frozen."""

    mean: Tensor
    inverse_std: Tensor

    def __init__(self, part: str, shape: tuple[int, ...]) -> None:
        """`shape` broadcasts against the part's: an axis of size 1, or a missing one, shares its statistics."""
        super().__init__()
        self.part = part
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("inverse_std", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.inverse_std).clamp(-_CLIP, _CLIP)


class VectorFeatures(nn.Module):
    def __init__(self, part: str, leaf: Leaf, frame_count: int, normalise: bool) -> None:
        super().__init__()
        self.size = frame_count * math.prod(leaf.shape)
        self._rank = _get_rank(leaf, frame_count)
        self.standardise = Standardise(part, leaf.shape) if normalise and not leaf.is_binary else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return _as_vector(self.standardise(x.float()), self._rank)


class OneHotFeatures(nn.Module):
    entry: Tensor
    value: Tensor

    def __init__(self, leaf: Leaf, frame_count: int) -> None:
        super().__init__()
        self.size = frame_count * sum(leaf.counts)
        self._rank = _get_rank(leaf, frame_count)
        ranges = [torch.arange(start, start + count) for start, count in zip(leaf.starts, leaf.counts, strict=True)]
        entry_indices = torch.repeat_interleave(torch.tensor(leaf.counts * frame_count))
        self.register_buffer("entry", entry_indices, persistent=False)
        self.register_buffer("value", torch.cat(ranges * frame_count), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = _as_vector(x, self._rank)
        if x.shape[-1] > 1:
            return (x.index_select(-1, self.entry) == self.value).float()
        return mark_one_hot((x == self.value).float(), x[..., 0].long() - self.value[0])


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel of [batch, channels, height, width]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ImageFeatures(nn.Module):
    """By default the Nature DQN convolutions, or for a small grid the single 3x3 convolution of MinAtar's baseline."""

    def __init__(
        self,
        part: str,
        leaf: Leaf,
        frame_count: int,
        normalise: bool,
        layers: Convolutions,
        per_pixel: bool,
        layer_norm: bool,
        impala: ImpalaOptions | None = None,
    ) -> None:
        super().__init__()
        self._leaf, self._rank = leaf, _get_rank(leaf, frame_count)
        channels, height, width = get_image_layout(leaf.shape)
        self._layout = channels, height, width = frame_count * channels, height, width
        is_large = min(height, width) >= _MIN_NATURE_IMAGE_SIZE
        has_known_range = leaf.is_binary or (is_large and leaf.dtype == "uint8")  # flags, or 8-bit pixels
        self.standardise = None
        if per_pixel:
            self.standardise = Standardise(part, leaf.shape)
        elif normalise and not has_known_range:
            per_channel = leaf.shape[-1:] if is_channels_last(leaf.shape) else (*leaf.shape[-3:-2], 1, 1)
            self.standardise = Standardise(part, per_channel)
        if impala is not None:
            self.convolutions, self.size = make_impala_layers(self._layout, *impala)
            return
        self.convolutions = nn.Sequential()
        for filters, kernel, stride in layers or (_NATURE if is_large else _MINATAR):
            if kernel > min(height, width):
                raise UsageError(
                    f"algo.convolutions: [{filters}, {kernel}, {stride}] has a kernel of {kernel}, "
                    f"but the image is only {height} x {width} at that layer."
                )
            self.convolutions.append(nn.Conv2d(channels, filters, kernel, stride))
            if layer_norm:
                self.convolutions.append(ChannelNorm(filters))
            self.convolutions.append(nn.ReLU())
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.size = channels * height * width

    def forward(self, x: Tensor) -> Tensor:
        batch_shape = x.shape[: x.dim() - self._rank]
        if self.standardise is not None:
            x = self.standardise(x.float())
        if is_channels_last(self._leaf.shape):
            x = x.movedim(-1, -3)
        # Convolutions are several times faster in channels-last format, and uint8 is the cheapest to copy.
        x = x.reshape(-1, *self._layout).contiguous(memory_format=torch.channels_last).float()
        if self.standardise is None and self._leaf.max_value != 1:
            x = x / self._leaf.max_value
        return self.convolutions(x).reshape(*batch_shape, self.size)


class Encoder(nn.Module):
    """Maps each part [..., *its shape] to features, and concatenates them as [..., size]."""

    def __init__(
        self,
        observations: ObservationCodec,
        normalise: bool,
        convolutions: Convolutions = (),
        per_pixel: bool = False,
        convolution_norm: bool = False,
        impala: ImpalaOptions | None = None,
    ) -> None:
        super().__init__()
        parts: dict[str, VectorFeatures | OneHotFeatures | ImageFeatures] = {}
        frame_count = observations.frame_stack
        for name, leaf in observations.leaves.items():
            if leaf.kind == "vector":
                parts[name] = VectorFeatures(name, leaf, frame_count, normalise)
            elif leaf.kind == "image":
                parts[name] = ImageFeatures(
                    name, leaf, frame_count, normalise, convolutions, per_pixel, convolution_norm, impala
                )
            else:
                parts[name] = OneHotFeatures(leaf, frame_count)
        self.parts = nn.ModuleDict(parts)
        self.size = sum(part.size for part in parts.values())

    @classmethod
    def from_settings(
        cls, settings: NetworkSettings, observations: ObservationCodec, has_convolution_norm: bool = False
    ) -> "Encoder":
        impala = ImpalaOptions(settings.impala_channels, settings.spectral_norm, settings.final_pool)
        return cls(
            observations,
            settings.normalise_observations,
            settings.convolutions,
            settings.normalise_pixels,
            convolution_norm=has_convolution_norm and settings.layer_norm,
            impala=impala if settings.encoder == "impala" else None,
        )

    def forward(self, observation: Observation) -> Tensor:
        features = [part(observation[name]) for name, part in self.parts.items()]
        return features[0] if len(features) == 1 else torch.cat(features, dim=-1)


def _get_rank(leaf: Leaf, frame_count: int) -> int:
    return len(leaf.shape) + (frame_count > 1)


def _as_vector(x: Tensor, rank: int) -> Tensor:
    return x.flatten(-rank) if rank else x.unsqueeze(-1)
