import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from noisyrl.framework.networks.noisy_linear import NoisyLinear
from noisyrl.framework.networks.one_hot import Linear, mark_one_hot

SIZE = 200
INDEX = torch.tensor([[0, 199, 7], [7, 7, 3]])


def make_noisy_layer(*env_shape):
    layer = NoisyLinear(SIZE, 5)
    layer.noise = torch.randn(*env_shape, layer.draws)
    return layer


@pytest.mark.parametrize("make_layer", [lambda: Linear(SIZE, 5), make_noisy_layer, lambda: make_noisy_layer(3)])
def test_lookup_equals_the_product_in_value_and_gradient(make_layer):
    layer, results, flop_counts = make_layer(), [], []
    for x in F.one_hot(INDEX, SIZE).float(), mark_one_hot(F.one_hot(INDEX, SIZE).float(), INDEX):
        with FlopCounterMode(display=False) as counter:
            output = layer(x)
        results.append([output, *torch.autograd.grad(output.square().sum(), layer.parameters())])
        flop_counts.append(counter.get_total_flops())
    torch.testing.assert_close(*results)
    assert flop_counts[0] > flop_counts[1] == 0


def test_a_vector_that_is_written_in_place_is_multiplied():
    layer, x = Linear(SIZE, 5), mark_one_hot(F.one_hot(INDEX, SIZE).float(), INDEX)
    x *= 2
    assert torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))
