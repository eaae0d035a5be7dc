from functools import partial

import pytest
import torch
import toys
from gymnasium import spaces

import noisyrl

IMAGE_ENV = partial(toys.Sampled, spaces.Box(0, 1, (6, 6, 3)))


@pytest.mark.parametrize(
    ("q_lambda", "mask", "errors"),
    [
        (0.0, [1, 1, 1], [1 - 3, 4 - 6, 2 - 3]),
        (0.5, [1, 1, 1], [1 - 3.5, 4 - 6, 2 - 3]),
        (1.0, [1, 1, 1], [1 - 4, 4 - 6, 2 - 3]),
        (0.5, [1, 0, 1], [1 - 2.75, 4 - 5, 2 - 3]),
    ],
)
def test_loss_is_the_squared_error_to_the_q_lambda_return(q_lambda, mask, errors):
    """Q is (1, 4, 2) everywhere. The rewards are 1, 4 and 3, the second step is truncated and the third terminates."""
    run = toys.build_components("pqn", q_lambda=q_lambda)
    toys.set_output(run.network.head, [1.0, 4.0, 2.0])
    ended = [[False], [True], [True]]
    batch = toys.create_batch([[0], [1], [2]], [[1.0], [4.0], [3.0]], [[0.5], [0.5], [0.0]], mask, ended=ended)
    loss = toys.compute_loss(run, batch)["loss"]
    assert loss.flatten().tolist() == [error**2 for error in errors]
    loss.sum().backward()
    assert run.network.head.bias.grad.tolist() == [2 * error for error in errors]
    assert run.learner.target is None


@pytest.mark.parametrize(
    ("algorithm", "layer_norm", "expected"), [("pqn", True, [0, 1]), ("pqn", False, [2, 8]), ("dqn", True, [2, 8])]
)
def test_layer_norm_standardises_the_channels_of_each_pixel_before_the_relu(algorithm, layer_norm, expected):
    """Both convolutions give the channels (2, 8), which standardise to (-1, 1)."""
    network = toys.build_components(algorithm, IMAGE_ENV, layer_norm=layer_norm, convolutions=[[2, 3, 1]] * 2).network
    layers = network.encoder.parts["part0"].convolutions
    convolutions = [layer for layer in layers if isinstance(layer, torch.nn.Conv2d)]
    for convolution in convolutions:
        toys.set_output(convolution, [2.0, 8.0])
    inputs = []
    convolutions[1].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    features = network.encoder({"part0": torch.zeros(1, 6, 6, 3)})
    assert inputs[0][0, :, 0, 0].tolist() == pytest.approx(expected, abs=1e-5)
    assert features.view(2, 4).T.tolist() == [pytest.approx(expected, abs=1e-5)] * 4


def test_run_stored_with_the_q_network_resumes_with_it(tmp_path):
    """The first release wrote `components.network: q` to the config of every pqn run."""
    run = toys.train(tmp_path, "pqn", IMAGE_ENV, components__network="q", train__total_steps=32)
    noisyrl.resume(run, {"train.total_steps": 64}, env=IMAGE_ENV, progress=False)
    layers = noisyrl.load(run, "last").network.encoder.parts["part0"].convolutions
    assert [type(layer) for layer in layers] == [torch.nn.Conv2d, torch.nn.ReLU]
