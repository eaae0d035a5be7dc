import pytest
import torch
import toys
from torch import nn

from noisyrl.framework.engine.precision import Bfloat16Convolutions


def test_convolutions_are_rounded_and_linear_layers_are_not():
    convolution, linear = nn.Conv2d(1, 1, 1, bias=False), nn.Linear(1, 1, bias=False)
    x = torch.full((1, 1, 1, 1), 1 + 2**-10)
    with Bfloat16Convolutions():
        for layer, expected in ((convolution, 1), (linear, 1 + 2**-10)):
            nn.init.ones_(layer.weight)
            output = layer(x)
            output.sum().backward()
            assert (output.item(), layer.weight.grad.item(), output.dtype) == (expected, expected, torch.float32)


def test_precision_setting_changes_the_gradient_slightly():
    gradients = []
    for precision in ("float32", "bfloat16"):
        run = toys.build_components("dqn", "MinAtar/Breakout-v1", train__precision=precision, train__engine="traced")
        gradients.append(torch.tensor(run.learner.compute_gradients(toys.collect_batch(run), 0).flat))
    assert ((gradients[0] - gradients[1]).norm() / gradients[0].norm()).item() == pytest.approx(0.05, abs=0.0499)
