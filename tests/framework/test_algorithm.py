"""Each common mistake in a loss function raises a specific error."""

import pytest
import toys

from noisyrl import UsageError
from noisyrl.algos.dqn import DQN, DQNSettings
from noisyrl.framework import registry


def train_with_members(monkeypatch, **members):
    monkeypatch.setitem(registry._registered["algorithm"], "dqn", type("CustomDQN", (DQN,), members))
    return toys.run_trainer("dqn")


def compute_error(online, batch):
    return online(batch.obs)[:, 0] - batch.reward


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda online, batch: online(batch.obs)[:, :1] - batch.reward, r"shape \[8, 8\], for a batch of \[8\]"),
        (lambda online, batch: compute_error(online, batch).detach(), "has no gradient"),
        (lambda online, batch: {"error": compute_error(online, batch)}, "a tensor under 'loss'"),
        (lambda online, batch: batch.done, "`discount` is 0 after termination"),
    ],
)
def test_invalid_loss_raises_a_specific_error(loss, message, monkeypatch):
    with pytest.raises((UsageError, AttributeError), match=message):
        train_with_members(monkeypatch, loss=lambda self, online, target, batch: loss(online, batch))


def test_python_number_can_be_logged(monkeypatch):
    members = {"loss": lambda self, online, target, batch: {"loss": compute_error(online, batch), "half": 0.5}}
    learner = train_with_members(monkeypatch, **members).learner
    learner.update(toys.collect_batch(toys.build_components("dqn")), 0)
    assert learner.pop_metrics()["half"] == 0.5


def test_settings_without_the_dataclass_decorator_are_rejected(monkeypatch):
    class UndecoratedSettings(DQNSettings):
        alpha: float = 0.5

    with pytest.raises(UsageError, match="needs the decorator @dataclass"):
        train_with_members(monkeypatch, Settings=UndecoratedSettings)
