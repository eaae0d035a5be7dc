import numpy as np
import pytest
import torch
import toys
from torch.nn import functional as F

import noisyrl
from noisyrl.errors import UsageError
from noisyrl.framework.networks.impala import ResidualBlock, make_impala_layers


@pytest.mark.parametrize(
    ("height", "width", "has_final_pool", "expected"), [(84, 84, False, 11 * 11), (84, 84, True, 36), (5, 17, False, 3)]
)
def test_output_size(height, width, has_final_pool, expected):
    layers, size = make_impala_layers((3, height, width), [2, 2, 4], False, has_final_pool)
    assert layers(torch.zeros(1, 3, height, width)).numel() == size == 4 * expected


def test_final_pool_of_an_atari_frame_is_adaptive_pooling_to_six():
    x = torch.randn(1, 2, 11, 11)
    assert torch.equal(make_impala_layers((1, 84, 84), [1], False, True)[0][-1](x), F.adaptive_max_pool2d(x, 6))


def test_block_adds_its_input():
    block = ResidualBlock(1, has_spectral_norm=False)
    for layer, weight in (block.first, 2.0), (block.second, 3.0):
        torch.nn.init.constant_(layer.weight, weight)
        torch.nn.init.constant_(layer.bias, -1)
    assert block(torch.tensor([2.0, -2.0]).view(2, 1, 1, 1)).flatten().tolist() == [2 + 3 * 3 - 1, -2 - 1]


def make_image_env():
    return toys.Sampled(toys.spaces.Box(0, 255, (12, 12, 3), np.uint8))


def test_spectral_norm_holds_through_training_and_resume(tmp_path):
    run = toys.assert_resumes_exactly(tmp_path, "btr", make_image_env, encoder="impala", impala_channels=[4], lr=0.01)
    blocks = [module for module in noisyrl.load(run, "last").network.modules() if isinstance(module, ResidualBlock)]
    norms = [torch.linalg.matrix_norm(block.first.weight.flatten(1), 2).item() for block in blocks]
    assert norms == pytest.approx([1, 1], abs=0.1)


def test_it_needs_an_image(tmp_path):
    with pytest.raises(UsageError, match=r"algo\.encoder would be ignored"):
        toys.train(tmp_path, "dqn", encoder="impala")
