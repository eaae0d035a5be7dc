"""The noise of a whole network."""

import math

import pytest
import torch
from torch import nn

from noisyrl import NoisyLinear
from noisyrl.framework.networks.noise import NetworkNoise, compute_noise_scales, find_weight_sigmas


def test_each_layer_receives_its_noise_distribution():
    independent, factorised = NoisyLinear(2, 3, factorised=False), NoisyLinear(3, 4)
    noise = NetworkNoise(nn.Sequential(independent, factorised))
    noise.set_sample(noise.sample(4000, generator=torch.Generator().manual_seed(0)))
    assert (independent.noise.shape, factorised.noise.shape) == ((4000, 9), (4000, 7))
    assert independent.noise.square().mean().item() == pytest.approx(1, abs=0.03)
    assert factorised.noise.square().mean().item() == pytest.approx(math.sqrt(2 / math.pi), abs=0.03)


def test_noise_scale_is_the_mean_absolute_sigma():
    network = nn.Sequential(nn.Linear(2, 2), NoisyLinear(2, 1))
    network[1].weight_sigma.data = torch.tensor([[-1.0, 3.0]])
    assert compute_noise_scales(find_weight_sigmas(network)) == {"sigma/1": 2.0}
