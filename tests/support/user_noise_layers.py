"""User-defined noisy layers and networks, in many implementation styles."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

import noisyrl
from noisyrl.algos.a3c import ActorCritic


class BaseLayer(nn.Module):
    """Has no reset_noise(), so only the enclosing network can resample its noise."""

    def __init__(self, input_size, output_size):
        super().__init__()
        self.shape = (output_size, input_size)
        self.weight_mu = nn.Parameter(torch.randn(self.shape) / 10)
        self.weight_sigma = nn.Parameter(torch.full(self.shape, 0.5))
        self.register_buffer("gain", torch.tensor(1.0))
        self.allocate_noise()

    def allocate_noise(self):
        self.register_buffer("eps", torch.zeros(self.shape))

    def noise(self):
        return self.eps

    def forward(self, x):
        weight = self.weight_mu + self.weight_sigma * self.noise() if self.training else self.weight_mu
        return self.gain * F.linear(x, weight)


class CopyReset(BaseLayer):
    def reset_noise(self):
        self.eps.copy_(torch.outer(torch.randn(self.shape[0]), torch.randn(self.shape[1])))


class FillReset(BaseLayer):
    def reset_noise(self):
        if self.training:
            self.eps.data.normal_()


class DataReset(BaseLayer):
    def noise(self):
        return self.eps.data

    def reset_noise(self):
        self.eps.data = torch.FloatTensor(*self.shape).normal_()


class RebindReset(BaseLayer):
    def reset_noise(self):
        self.eps = torch.randn(self.shape)


class AttributeNoise(RebindReset):
    def allocate_noise(self):
        self.eps = None


class TupleNoise(BaseLayer):
    def allocate_noise(self):
        self.reset_noise()

    def noise(self):
        return torch.outer(*self.eps)

    def reset_noise(self):
        self.eps = tuple(torch.randn(size) for size in self.shape)


class ViewNoise(BaseLayer):
    def allocate_noise(self):
        self.register_buffer("flat", torch.zeros(self.shape).flatten())
        self.eps = self.flat.view(self.shape)

    def reset_noise(self):
        self.flat.normal_()


class ParameterNoise(BaseLayer):
    def allocate_noise(self):
        self.eps = nn.Parameter(torch.zeros(self.shape), requires_grad=False)

    def reset_noise(self):
        self.eps.data = torch.randn(self.shape)


class NewParameterNoise(ParameterNoise):
    def reset_noise(self):
        self.eps = nn.Parameter(torch.randn(self.shape), requires_grad=False)


class CachesWeight(CopyReset):
    def forward(self, x):
        self.weight = self.weight_mu + self.training * self.weight_sigma * self.eps
        return F.linear(x, self.weight)


class NoiseSource(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("eps", torch.zeros(shape))

    def reset_noise(self):
        self.eps.normal_()


class SubmoduleNoise(BaseLayer):
    def allocate_noise(self):
        self.source = NoiseSource(self.shape)

    def noise(self):
        return self.source.eps


class WeightPerturbation(NoiseSource):
    def forward(self, weight):
        return weight + self.eps if self.training else weight


def make_parametrised(input_size, output_size):
    return parametrize.register_parametrization(
        nn.Linear(input_size, output_size), "weight", WeightPerturbation((output_size, input_size))
    )


class NoisyConv(nn.Conv1d):
    def __init__(self, input_size, output_size):
        super().__init__(input_size, output_size, 1)
        self.register_buffer("eps", torch.zeros_like(self.weight))

    def reset_noise(self):
        self.eps.normal_()

    def forward(self, x):
        return F.conv1d(x, self.weight + self.training * self.eps)


class ConvAdapter(nn.Module):
    def __init__(self, input_size, output_size):
        super().__init__()
        self.convolution = NoisyConv(input_size, output_size)

    def forward(self, x):
        return self.convolution(x.reshape(-1, x.shape[-1], 1)).reshape(*x.shape[:-1], -1)


class NoisyLinearSubclass(noisyrl.NoisyLinear):
    def reset_noise(self):
        self.noise = torch.rand_like(self.noise) - 0.5


class SamplesInForward(BaseLayer):
    def noise(self):
        return torch.randn_like(self.weight_mu)

    def reset_noise(self):
        pass


class FillsInForward(SamplesInForward):
    def noise(self):
        return self.eps.normal_()


class ResetsInForward(CopyReset):
    def noise(self):
        self.reset_noise()
        return self.eps


class FromNumPy(BaseLayer):
    def reset_noise(self):
        self.eps = torch.from_numpy(np.random.randn(*self.shape)).float()  # noqa: NPY002


class CustomRng(BaseLayer):
    def allocate_noise(self):
        self.rng = np.random.default_rng(0)
        self.reset_noise()

    def noise(self):
        return torch.tensor(self.eps, dtype=torch.float32)

    def reset_noise(self):
        self.eps = self.rng.normal(size=self.shape)


class SamplesPerRow(SamplesInForward):
    def forward(self, x):
        mean = F.linear(x, self.weight_mu)
        return mean + self.training * self.weight_sigma.sum(-1) * torch.randn_like(mean)


class ResetByParent(nn.Module):
    def __init__(self, input_size, output_size):
        super().__init__()
        self.inner = RebindReset(input_size, output_size)

    def forward(self, x):
        self.inner.reset_noise()
        return self.inner(x)


WITH_TORCH = [
    BaseLayer,
    CopyReset,
    FillReset,
    DataReset,
    RebindReset,
    AttributeNoise,
    TupleNoise,
    ParameterNoise,
    NewParameterNoise,
    CachesWeight,
    SubmoduleNoise,
]
WITH_TORCH += [
    ViewNoise,
    make_parametrised,
    ConvAdapter,
    NoisyLinearSubclass,
    SamplesInForward,
    FillsInForward,
    ResetsInForward,
    ResetByParent,
]
WITH_NUMPY = [FromNumPy, CustomRng]


class PlainNetwork(nn.Module):
    """A torch module that does not depend on noisyrl."""

    def __init__(self, layer, input_size, output_size):
        super().__init__()
        self.plain, self.dropout, self.noisy = nn.Linear(input_size, 6), nn.Dropout(0.0), layer(6, output_size)

    def forward(self, x):
        return self.noisy(self.dropout(self.plain(x).tanh()))

    def reset_noise(self):
        if type(self.noisy) is BaseLayer:
            self.noisy.eps = torch.randn(self.noisy.shape)
        elif hasattr(self.noisy, "reset_noise"):
            self.noisy.reset_noise()


def register_networks(layer):
    """Register the networks `q_NAME` and `actor_NAME`."""

    @noisyrl.register("network", f"q_{layer.__name__}")
    class Q(noisyrl.Network):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.head = PlainNetwork(layer, self.encoder.size, spaces.actions.count)

        def forward(self, observation):
            return self.head(self.encoder(observation))

    @noisyrl.register("network", f"actor_{layer.__name__}")
    class Actor(ActorCritic):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.logits = PlainNetwork(layer, settings.hidden[-1], spaces.actions.count)

        def reset_noise(self):
            for module in self.modules():
                if isinstance(module, PlainNetwork | noisyrl.NoisyLinear):
                    module.reset_noise()


for _layer in (*WITH_TORCH, *WITH_NUMPY, SamplesPerRow):
    register_networks(_layer)


@noisyrl.register("network", "q_outside_layers")
class NetworkLevelNoise(noisyrl.Network):
    """Stores noise on the network itself, next to the reward scale and the normaliser's statistics."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.layer = nn.Linear(self.encoder.size, spaces.actions.count)
        self.register_buffer("eps", torch.zeros(spaces.actions.count))

    def reset_noise(self):
        self.eps = torch.randn_like(self.eps)

    def forward(self, observation):
        return self.layer(self.encoder(observation)) + self.training * 10 * self.eps


@noisyrl.register("network", "actor_outside_layers")
class ActorNetworkLevelNoise(ActorCritic):
    def reset_noise(self):
        self.eps = torch.randn(())

    def state_value(self, observation):
        return super().state_value(observation) + self.training * self.eps
