import pytest
import toys
from torch import nn

from noisyrl import NoisyLinear
from noisyrl.algos.dqn.network import FractionEmbedding


def list_layers(algorithm, env=toys.Counter, **overrides):
    network = toys.build_blueprint(algorithm, env, **overrides)[0].build_network()
    return [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d | NoisyLinear)]


@pytest.mark.parametrize("algorithm", toys.ALGORITHMS)
def test_linear_layers_are_noisy_in_noisy_algorithms_only(algorithm):
    overrides = {"plain_layers": 0} if algorithm == "noisy_a3c" else {}
    layers = [layer for layer in list_layers(algorithm, **overrides) if not isinstance(layer, FractionEmbedding)]
    assert {isinstance(layer, NoisyLinear) for layer in layers} == {algorithm in toys.NOISY}


def test_convolutions_have_no_noise():
    image_space = toys.spaces.Box(0, 255, (40, 40), "uint8")
    layer_types = [type(layer) for layer in list_layers("noisy_dqn", lambda: toys.Sampled(image_space), plain_layers=0)]
    assert layer_types == [nn.Conv2d] * 3 + [NoisyLinear] * 2


def test_settings_control_noisy_layer_placement_and_initialisation():
    first, middle, last = list_layers("noisy_dqn", hidden=[128, 128], plain_layers=1, sigma0=0.4, separate_bias=True)
    assert type(first) is nn.Linear
    assert (middle.draws, last.draws) == (3 * 128, 128 + 2 * 3)
    assert last.bias_sigma.tolist() == pytest.approx([0.4 / 3**0.5] * 3)


def test_empty_hidden_gives_a_linear_model():
    (layer,) = list_layers("dqn", hidden=[])
    assert layer.weight.shape == (3, 2)
