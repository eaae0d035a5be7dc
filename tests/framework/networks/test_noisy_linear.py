import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from noisyrl import NoisyLinear
from noisyrl.framework.networks.noisy_linear import signed_sqrt

VARIANTS = [{}, {"separate_bias": True}, {"factorised": False}]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_fixed_layer(noise, **kwargs):
    layer = NoisyLinear(2, 2, **kwargs)
    layer.load_state_dict(
        {
            "weight_mu": torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
            "weight_sigma": torch.tensor([[0.5, 1.0], [2.0, 0.25]]),
            "bias_mu": torch.tensor([10.0, 20.0]),
            "bias_sigma": torch.tensor([1.0, 2.0]),
        }
    )
    layer.noise = torch.tensor(noise, dtype=torch.float32)
    return layer


@pytest.mark.parametrize(
    ("kwargs", "noise", "expected"),
    [
        # e_in = (2, -1) and e_out = (1, 3) make the weights ((2, 1), (15, 3.25)), and the bias (11, 26).
        ({}, [2, -1, 1, 3], [15, 47.5]),
        # The same weights, and the bias (8, 21).
        ({"separate_bias": True}, [2, -1, 1, 3, -2, 0.5], [12, 42.5]),
        # The weights ((2, 1), (5, 5)), and the bias (8, 21).
        ({"factorised": False}, [2, -1, 1, 4, -2, 0.5], [12, 36]),
    ],
)
def test_output_for_known_noise(kwargs, noise, expected):
    layer, x = make_fixed_layer(noise, **kwargs), torch.tensor([1.0, 2.0])
    assert layer.draws == len(noise)
    assert layer(x).tolist() == expected
    assert layer.eval()(x).tolist() == [15, 31]


def test_sigma_gradient_is_the_noise_times_the_input():
    layer = make_fixed_layer([2, -1, 1, 3])
    layer(torch.tensor([1.0, 2.0])).sum().backward()
    assert layer.weight_sigma.grad.tolist() == [[2, -2], [6, -6]]
    assert layer.bias_sigma.grad.tolist() == [1, 3]
    assert layer.weight_mu.grad.tolist() == [[1, 2], [1, 2]]


def test_signed_sqrt():
    assert signed_sqrt(torch.tensor([-4.0, 0.0, 0.25, 9.0])).tolist() == [-2, 0, 0.5, 3]


@pytest.mark.parametrize(("factorised", "mean_square"), [(True, math.sqrt(2 / math.pi)), (False, 1.0)])
def test_only_factorised_noise_applies_signed_sqrt(factorised, mean_square):
    noise = NoisyLinear(20_000, 1, factorised=factorised).noise
    assert noise.mean().item() == pytest.approx(0, abs=0.03)
    assert noise.square().mean().item() == pytest.approx(mean_square, abs=0.03)


@pytest.mark.parametrize(
    ("kwargs", "bound", "weight_sigma", "bias_sigma"),
    [
        ({}, 0.1, 0.05, 0.05),
        ({"factorised": False}, math.sqrt(0.03), 0.017, 0.017),
        ({"std_init": 0.4, "separate_bias": True}, 0.1, 0.04, 0.02),
    ],
)
def test_initial_parameter_values(kwargs, bound, weight_sigma, bias_sigma):
    layer = NoisyLinear(100, 400, **kwargs)
    for mu in (layer.weight_mu, layer.bias_mu):
        assert -bound <= mu.min() < -0.95 * bound
        assert 0.95 * bound < mu.max() <= bound
    assert_close(layer.weight_sigma, torch.full((400, 100), weight_sigma))
    assert_close(layer.bias_sigma, torch.full((400,), bias_sigma))


@pytest.mark.parametrize("kwargs", VARIANTS)
@pytest.mark.parametrize("batch_shape", [(), (6,)])
def test_noise_per_environment_equals_a_matrix_per_row(kwargs, batch_shape):
    layer, x = NoisyLinear(3, 5, 0.5, **kwargs), torch.randn(*batch_shape, 4, 3)
    noise = torch.randn(4, layer.draws)
    rows = []
    for env_index in range(4):
        layer.noise = noise[env_index]
        rows.append(layer(x[..., env_index, :]))
    expected = torch.stack(rows, dim=-2)
    layer.noise = noise
    batched = layer(x)
    assert_close(batched, expected)
    parameters = list(layer.parameters())
    assert_close(*(torch.autograd.grad(y.square().sum(), parameters) for y in (batched, expected)))


@pytest.mark.parametrize("kwargs", VARIANTS)
def test_noise_is_fixed_until_reset(kwargs):
    layer, x = NoisyLinear(3, 5, **kwargs), torch.randn(2, 3)
    first = layer(x)
    assert torch.equal(first, layer(x))
    layer.reset_noise()
    assert not torch.equal(first, layer(x))


def test_reset_does_not_affect_a_pending_backward_pass():
    layer = make_fixed_layer([2, -1, 1, 3])
    output = layer(torch.tensor([1.0, 2.0]))
    layer.reset_noise()
    output.sum().backward()
    assert layer.bias_sigma.grad.tolist() == [1, 3]


@pytest.mark.parametrize("kwargs", VARIANTS)
def test_layer_learns_inside_a_plain_torch_model(kwargs):
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), NoisyLinear(8, 1, std_init=0.4, **kwargs)).double()
    optimiser, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 16, 2, dtype=torch.float64)
    target = x[..., :1] * 0.5
    for _ in range(150):
        model[2].reset_noise()
        optimiser.zero_grad()
        (model(x) - target).square().mean().backward()
        optimiser.step()
    assert (copy.deepcopy(model).eval()(x) - target).square().mean() < 0.02
    assert list(model[2].state_dict()) == ["weight_mu", "weight_sigma", "bias_mu", "bias_sigma"]
