from dataclasses import replace

import pytest
import torch
import toys

import noisyrl
from noisyrl.errors import UsageError
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.networks.batch_renorm import BatchRenorm, use_running_statistics


def test_batch_renorm_of_two_batches():
    layer, x = BatchRenorm(1, momentum=0.5, warmup_count=1), torch.tensor([[1.0], [5.0]])  # mean 3, variance 4
    assert layer(x).flatten().tolist() == pytest.approx([-1, 1], abs=1e-3)
    assert (layer.running_mean.item(), layer.running_variance.item()) == (1.5, 2.5)
    expected = [-0.5 / 2.501**0.5, 3.5 / 2.501**0.5]
    with use_running_statistics(layer):
        assert layer(x).flatten().tolist() == pytest.approx(expected)
    assert layer(x).flatten().tolist() == pytest.approx(expected)
    assert layer.batch_count == 2


def test_batch_renorm_limits_its_correction_and_has_no_gradient_along_the_mean():
    layer, x = BatchRenorm(1, momentum=0.5, warmup_count=0), torch.tensor([[90.0], [110.0]], requires_grad=True)
    output = layer(x)
    assert output.flatten().tolist() == pytest.approx([5 - 3, 5 + 3], abs=1e-3)
    assert torch.autograd.grad(output.sum(), x)[0].abs().max() < 1e-6


def test_each_pass_uses_the_statistics_that_the_paper_gives_it():
    run, calls = toys.build_components("crossq", toys.ContinuousBandit, train__engine="eager", actor_period=1), []
    for name, layer in ("actor", run.network.actor.renorm0), ("critic", run.network.critics[0].renorm0):
        layer.register_forward_pre_hook(lambda layer, x, name=name: calls.append((name, layer.training, len(x[0]))))
    run.learner.update(toys.collect_batch(run), 0)
    assert calls == [("actor", False, 8), ("critic", True, 16), ("actor", True, 8), ("critic", False, 8)]
    assert run.learner.target is None


def test_target_is_the_lower_online_critic_and_has_no_gradient():
    run = toys.build_components("crossq", toys.ContinuousBandit, temperature=1e-9)
    for critic, value in zip(run.network.critics, [4.0, 2.0], strict=True):
        toys.set_output(critic.output, [value])
    batch = noisyrl.Batch.from_tensors(toys.to_tensors(toys.collect_batch(run)), torch.zeros(()), torch.zeros(()))
    terms = toys.compute_loss(run, replace(batch, discount=torch.full((8,), 0.5)))
    assert terms["loss"].tolist() == pytest.approx([(3**2 + 1**2) / 2] * 8)
    terms["loss"].mean().backward()
    assert [critic.output.bias.grad.item() for critic in run.network.critics] == pytest.approx([3, 1])


@pytest.mark.parametrize(("override", "message"), [("target_tau=0.1", "Unknown key"), ("batch_size=1", "at least 2")])
def test_unsupported_settings_are_rejected(override, message):
    with pytest.raises(UsageError, match=message):
        load_config("crossq", ["env.id=Pendulum-v1", f"algo.{override}"])
