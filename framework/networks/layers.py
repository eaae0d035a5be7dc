"""Builds fully connected layers from `NetworkSettings`. Only this module selects noisy or plain layers."""

from collections import OrderedDict

from torch import nn

from noisyrl.framework.config.algo import BatchNormSettings, NetworkSettings
from noisyrl.framework.networks.batch_renorm import BatchRenorm
from noisyrl.framework.networks.noisy_linear import NoisyLinear
from noisyrl.framework.networks.one_hot import MIN_LOOKUP_SIZE, Linear

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "gelu": nn.GELU}


def make_linear(settings: NetworkSettings, input_size: int, output_size: int, depth: int) -> nn.Module:
    """The layer at `depth`, counted from 0 at the input."""
    if settings.noise in ("none", "indexed") or depth < settings.plain_layers:
        return (Linear if depth == 0 and input_size >= MIN_LOOKUP_SIZE else nn.Linear)(input_size, output_size)
    factorised, separate_bias = settings.noise == "factorised", settings.separate_bias
    return NoisyLinear(input_size, output_size, settings.sigma0, factorised=factorised, separate_bias=separate_bias)


def make_hidden_layers(settings: NetworkSettings, input_size: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for depth, width in enumerate(settings.hidden):
        layers |= _make_batch_norm(settings, input_size, depth)
        layers[f"linear{depth}"] = make_linear(settings, input_size, width, depth)
        if settings.layer_norm:
            layers[f"norm{depth}"] = nn.LayerNorm(width)
        layers[f"activation{depth}"] = _ACTIVATIONS[settings.activation]()
        input_size = width
    return nn.Sequential(layers | _make_batch_norm(settings, input_size, len(settings.hidden)))


def make_mlp(settings: NetworkSettings, input_size: int, output_size: int) -> nn.Sequential:
    """The hidden layers and an output layer."""
    layers = make_hidden_layers(settings, input_size)
    layers.add_module("output", make_output_layer(settings, input_size, output_size))
    return layers


def make_output_layer(settings: NetworkSettings, input_size: int, output_size: int) -> nn.Module:
    """The layer that follows `make_hidden_layers(settings, input_size)`."""
    return make_linear(settings, [input_size, *settings.hidden][-1], output_size, depth=len(settings.hidden))


def _make_batch_norm(settings: NetworkSettings, size: int, depth: int) -> dict[str, nn.Module]:
    if not isinstance(settings, BatchNormSettings):
        return {}
    return {f"renorm{depth}": BatchRenorm(size, settings.batch_norm_momentum, settings.batch_norm_warmup)}
