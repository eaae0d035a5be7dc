import math
from functools import partial

import numpy as np
import pytest
import torch
import toys
from torch.testing import assert_close

from noisyrl.framework.components.optimisers import FlatAdam, FlatRMSProp
from noisyrl.framework.data import Gradients


def apply_step(optimiser, gradient, step_count, lr=0.1, max_norm=1e30, commit=True):
    optimiser.step(gradient.clone(), gradient.norm(), *torch.tensor([max_norm, lr, step_count]), torch.tensor(commit))


@pytest.mark.parametrize("max_norm", [1e30, 2.0])
@pytest.mark.parametrize("scale", [1.0, 1e-8])  # epsilon is significant at 1e-8
def test_flat_adam_matches_torch_adam_with_clipping(scale, max_norm):
    generator = torch.Generator().manual_seed(0)
    reference = torch.nn.Parameter(torch.randn(5, generator=generator))
    flat_adam, optimiser = FlatAdam(reference.detach().clone()), torch.optim.Adam([reference])
    for step_count in range(1, 60):
        gradient = torch.randn(5, generator=generator) * scale
        optimiser.param_groups[0]["lr"] = lr = 0.1 / step_count
        apply_step(flat_adam, gradient, step_count, lr, max_norm)
        reference.grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_([reference], max_norm)
        optimiser.step()
        assert_close(flat_adam.parameters, reference.detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("centred", "variances"), [(False, (4, 4)), (True, (3, 3.9375))])
def test_rmsprop_matches_two_precomputed_steps(centred, variances):
    # The second gradient is clipped to -2. The mean square is 4 and then 4, and the mean is 1 and then 0.25.
    rmsprop = FlatRMSProp(torch.zeros(1), decay=0.75, epsilon=5.0, centred=centred)
    apply_step(rmsprop, torch.tensor([4.0]), 1)
    apply_step(rmsprop, torch.tensor([-8.0]), 2, max_norm=2.0)
    first, second = (math.sqrt(variance + 5) for variance in variances)
    assert rmsprop.parameters.item() == pytest.approx(-0.1 * 4 / first + 0.1 * 2 / second)


@pytest.mark.parametrize(("optimiser", "scale"), [("adam", 1), ("rmsprop", 2), ("centred_rmsprop", 4 / math.sqrt(3))])
def test_optimiser_setting_determines_the_first_step_size(optimiser, scale):
    rmsprop = {} if optimiser == "adam" else {"rmsprop_decay": 0.75, "rmsprop_epsilon": 1e-20}
    run = toys.build_components("a2c", optimiser=optimiser, **rmsprop)
    before = run.network.value.bias.item()
    run.learner.apply_gradients(
        Gradients(np.ones(len(run.learner.weights.blocks[0]), np.float32), {"loss": 0.0}, {}), 0.0
    )
    assert before - run.network.value.bias.item() == pytest.approx(1e-3 * scale, rel=1e-3)


@pytest.mark.parametrize("create_optimiser", [FlatAdam, partial(FlatRMSProp, decay=0.9, epsilon=0.01, centred=True)])
@pytest.mark.parametrize("value", [1.0, math.nan, math.inf, 1e38])
def test_uncommitted_step_changes_no_state(create_optimiser, value):
    optimiser = create_optimiser(torch.ones(2))
    apply_step(optimiser, torch.tensor([1.0, -2.0]), 1)
    before = torch.stack([optimiser.parameters, optimiser.mean, optimiser.square])
    apply_step(optimiser, torch.tensor([value, 1.0]), 2, commit=False)
    assert torch.equal(torch.stack([optimiser.parameters, optimiser.mean, optimiser.square]), before)
