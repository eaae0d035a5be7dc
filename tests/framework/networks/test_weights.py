import pytest
import torch
from torch import nn
from torch.testing import assert_close

from noisyrl import NoisyLinear, UsageError
from noisyrl.framework.networks.weights import Weights, export_weights, import_weights, share_weights


def make_network():
    network = nn.Sequential(NoisyLinear(2, 3), nn.BatchNorm1d(3))
    network(torch.randn(8, 2))
    return network


def test_flat_blocks_transfer_parameters_and_buffers():
    source, target = make_network(), make_network()
    source(torch.randn(8, 2))
    Weights(target, [list(target.parameters())]).load(Weights(source, [list(source.parameters())]).export())
    assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert target[1].num_batches_tracked == 2
    assert not torch.equal(target[0].noise, source[0].noise)


def test_shared_copy_tracks_weights_with_separate_noise_and_mode():
    network = make_network()
    shared, noise = share_weights(network).eval(), network[0].noise.clone()
    other = make_network()
    import_weights(network, export_weights(other))
    shared[0].noise.zero_()
    assert_close(shared.state_dict(), other.state_dict())
    assert network.training
    assert torch.equal(network[0].noise, noise)


def test_shape_mismatch_error_names_the_tensor():
    with pytest.raises(UsageError, match=r"weight is \(3, 2\) in the checkpoint and \(3, 4\) in the network"):
        import_weights(nn.Linear(4, 3), export_weights(nn.Linear(2, 3)))


def test_parameter_in_two_groups_is_rejected():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="only one phase"):
        Weights(layer, [[layer.weight], [layer.weight, layer.bias]])
