"""Samples and sets the noise of a whole network as one tensor."""

import math

import torch
from torch import Tensor, nn

from noisyrl.framework.networks.noisy_linear import NoiseLayer, signed_sqrt
from noisyrl.framework.networks.user_noise.adapter import get_user_noise
from noisyrl.framework.networks.user_noise.detection import get_device, is_built_in


def find_noisy_modules(network: nn.Module) -> list[nn.Module]:
    """Return the built-in noisy layers, and the user modules whose training mode enables noise."""
    return NetworkNoise(network).modules


def list_noise_tensors(network: nn.Module) -> list[Tensor]:
    """Return the tensors that hold a noise sample. They are neither learned nor shared between network copies."""
    user_noise = get_user_noise(network)
    user_tensors = [tensor for slot in user_noise.slots for tensor in slot.list_tensors()] if user_noise else []
    return [*(layer.noise for layer in _list_built_in_layers(network)), *user_tensors]


class NetworkNoise:
    """A network's noise as one vector, or one row per environment. User layers come last."""

    def __init__(self, network: nn.Module) -> None:
        built_in = _list_built_in_layers(network)
        self.user_noise = get_user_noise(network)
        self.modules: list[nn.Module] = [*built_in, *(self.user_noise.modules if self.user_noise else ())]
        self._layers = sorted(built_in, key=lambda layer: not layer.factorised)
        self._factorised_size = sum(layer.draws for layer in built_in if layer.factorised)
        self._built_in_size = sum(layer.draws for layer in built_in)
        self.size = self._built_in_size + (self.user_noise.size if self.user_noise else 0)
        self._device = get_device(network)

    def set_enabled(self, enabled: bool) -> None:
        """Noise follows each layer's own mode, so the rest of the network can stay in `eval()`."""
        for layer in self._layers:
            layer.train(enabled)
        if self.user_noise:
            self.user_noise.set_enabled(enabled)

    def set_floor(self, fraction: float) -> None:
        """Applies only to built-in layers."""
        for layer in self._layers:
            layer.floor = fraction

    def sample(self, *batch_shape: int, generator: torch.Generator | None = None) -> Tensor:
        gaussian = torch.randn(*batch_shape, self._built_in_size, device=self._device, generator=generator)
        built_in = self.transform_gaussian(gaussian)
        if not self.user_noise:
            return built_in
        user_part = self.user_noise.sample(math.prod(batch_shape), generator)
        return torch.cat([built_in, user_part.view(*batch_shape, self.user_noise.size)], dim=-1)

    def set_sample(self, noise: Tensor) -> None:
        """Call again after modifying `noise` in place; a graph captured with `noise` then reads the new values."""
        if self.user_noise:
            noise, user_part = noise.split([self._built_in_size, self.user_noise.size], dim=-1)
            self.user_noise.set_sample(user_part)
        if self._layers:
            parts = noise.split([layer.draws for layer in self._layers], dim=-1)
            for layer, part in zip(self._layers, parts, strict=True):
                layer.noise = part

    def resample(self) -> None:
        """One new sample, shared by all rows of the next batch."""
        self.set_enabled(enabled=True)
        if self.modules:
            self.set_sample(self.sample())

    def sample_extras(self, env_count: int) -> dict[str, Tensor]:
        return {name: extra for layer in self._layers for name, extra in layer.sample_extras(env_count).items()}

    def transform_gaussian(self, values: Tensor) -> Tensor:
        """Converts standard normal `values` to a sample for the built-in layers."""
        split = self._factorised_size
        if split in (0, self._built_in_size):
            return signed_sqrt(values) if split else values
        return torch.cat([signed_sqrt(values[..., :split]), values[..., split:]], dim=-1)


def _list_built_in_layers(network: nn.Module) -> list[NoiseLayer]:
    return [module for module in network.modules() if is_built_in(module)]


def find_weight_sigmas(network: nn.Module) -> dict[str, Tensor]:
    """Returns each noisy layer's sigma_w, by its column of metrics.csv."""
    return {
        f"sigma/{name.removesuffix('.weight_sigma')}": parameter
        for name, parameter in network.named_parameters()
        if name.endswith(".weight_sigma")
    }


def compute_noise_scales(sigmas: dict[str, Tensor]) -> dict[str, float]:
    """The paper's diagnostic: the mean of |sigma_w| in each noisy layer."""
    return {name: float(sigma.detach().abs().mean()) for name, sigma in sigmas.items()}
