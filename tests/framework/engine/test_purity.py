"""An impure loss runs eagerly under `auto`, and is rejected by the traced and compiled engines."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
import toys

import noisyrl
from noisyrl import UsageError
from noisyrl.algos.dqn import DQN, QNetwork
from noisyrl.framework.engine.choice import configure_torch
from noisyrl.framework.engine.routine import Engine, Routine

CALLS = 0
HISTORY = []


def count_on_self(self, q):
    self.calls += 1
    return q * (self.calls > 1000)


def count_on_class(self, q):
    type(self).class_calls += 1
    return q


def count_in_global(self, q):
    global CALLS
    CALLS += 1
    return q


def anneal_setting(self, q):
    self.settings.gamma *= 0.999
    return q


def rebind_tensor(self, q):
    self.average = 0.9 * self.average + 0.1 * q.detach().mean()
    return q


def write_to_array(self, q):
    self.array[0] += 1
    return q


def count_in_slot(self, q):
    self.slotted.calls += 1
    return q * (self.slotted.calls > 1000)


class Slotted:
    __slots__ = ("calls", "unset")

    def __init__(self):
        self.calls = 0


IMPURE = {
    "branch": (lambda self, q: q * 2 if q.mean() > 0 else q, "reads a tensor's value"),
    "item": (lambda self, q: q / max(1.0, q.abs().max().item()), "reads a tensor's value"),
    "numpy": (lambda self, q: q * np.mean(q.detach().numpy()), "reads a tensor's value"),
    "equal": (lambda self, q: q * torch.equal(q, q.abs()), "depends on a tensor's values"),
    "index": (lambda self, q: q * [1, 2][(q.mean() > 0).long()], "depends on a tensor's values"),
    "selection": (lambda self, q: q[q >= q.mean()], "depends on a tensor's values"),
    "attribute": (count_on_self, "calls"),
    "class": (count_on_class, "class_calls"),
    "global": (count_in_global, "CALLS"),
    "setting": (anneal_setting, "gamma"),
    "rebinding": (rebind_tensor, "average"),
    "array": (write_to_array, "array"),
    "slot": (count_in_slot, "slotted.calls"),
    "list": (lambda self, q: HISTORY.append(1) or q, "HISTORY"),
    "deque": (lambda self, q: self.recent.append(q.detach()) or q, "recent"),
    "iterator": (lambda self, q: q * (next(self.ticks) > 1000), "ticks"),
    "schedule": (lambda self, q: q * next(self.schedule), "schedule"),
    "cycle": (lambda self, q: q * next(self.cycle), "cycle"),
    "generator": (lambda self, q: q * next(self.generated), "generated"),
    "python random": (lambda self, q: q * (random.random() < 2), "Python's random generator"),
    "numpy random": (lambda self, q: q * (np.random.random() < 2), "NumPy's random generator"),  # noqa: NPY002
    "instance generator": (lambda self, q: q * (self.rng.random() < 2), "rng"),
    "fresh generator": (lambda self, q: q * 1e6 * np.random.default_rng().random(), "besides its settings"),
    "sampler": (lambda self, q: q * torch.poisson(torch.ones(8)), "unsupported sampler poisson, at " + __file__),
}
PURE = {
    "where": lambda self, q: torch.where(q > 0, q, 2 * q),
    "constant": lambda self, q: q * torch.tensor([0.5] * 8) + self.settings.gamma * len(q),
    "assignment": lambda self, q: q.clone().index_put_((q > 0,), torch.tensor(0.0)) + q,
    "tensor state": lambda self, q: q - self.average.lerp_(q.detach().mean(), 0.1).clone(),
    "distribution": lambda self, q: torch.distributions.Categorical(logits=q).entropy(),
    "sort": lambda self, q: q.sort().values[:4].cumsum(0),
}


@noisyrl.register("algorithm", "toy_transformed")
class TransformedDQN(DQN):
    class_calls = 0

    def __init__(self, settings):
        super().__init__(settings)
        self.calls, self.average, self.array, self.slotted = 0, torch.zeros(()), np.zeros(2), Slotted()
        self.ticks, self.rng, self.recent = itertools.count(), np.random.default_rng(0), collections.deque(maxlen=1)
        self.cycle = itertools.cycle([1] * 500 + [0])
        self.schedule, self.generated = iter([1] * 500 + [0]), (step < 500 for step in range(1000))

    def loss(self, online, target, batch):
        return self.transform(self, online(batch.obs)[:, 0]).square().mean()


@noisyrl.register("network", "toy_counting")
class CountingNetwork(QNetwork):
    passes = 0

    def reset_noise(self):
        pass

    def forward(self, observation):
        self.passes += 1
        return super().forward(observation)


@pytest.fixture(autouse=True)
def use_training_settings():
    with configure_torch(1):
        yield


@pytest.fixture(scope="module")
def batch():
    return toys.collect_batch(toys.build_components(train__engine="eager"))


def train_learner(update_count, transform, engine, batch, **overrides):
    blueprint, _ = toys.build_blueprint("toy_transformed", train__engine=engine, hidden=[], **overrides)
    blueprint.algorithm.transform = transform
    learner = blueprint.build("learner", blueprint.build_network())
    for _ in range(update_count):
        learner.update(batch, 0)
    return learner


@pytest.mark.parametrize("name", IMPURE)
def test_auto_runs_an_impure_loss_eagerly_and_logs_the_reason(name, batch, caplog):
    transform, reason = IMPURE[name]
    learner = train_learner(5, transform, "auto", batch)
    (line,) = toys.get_log_messages(caplog)
    assert learner.engine_name == "eager"
    assert line.startswith("Using the eager engine, because the update cannot be traced")
    assert reason in line
    assert "\n" not in line


@pytest.mark.parametrize("name", ["branch", "attribute", "python random", "numpy random", "fresh generator"])
def test_explicit_engine_rejects_an_impure_loss(name, batch):
    with pytest.raises(UsageError, match=f"train.engine=traced: .*{IMPURE[name][1]}.* Use train.engine=eager"):
        train_learner(1, IMPURE[name][0], "traced", batch)


@pytest.mark.parametrize("name", ["branch", "global", "sampler"])
def test_fallback_gives_the_same_weights_as_eager(name, batch):
    learners = [train_learner(3, IMPURE[name][0], engine, batch) for engine in ("auto", "eager")]
    assert torch.equal(*(toys.flatten_parameters(learner.network) for learner in learners))


@pytest.mark.parametrize("name", PURE)
def test_pure_loss_is_traced(name, batch):
    learners = [train_learner(5, PURE[name], engine, batch) for engine in ("traced", "eager")]
    torch.testing.assert_close(*(toys.flatten_parameters(learner.network) for learner in learners))


def test_python_state_in_a_network_is_detected(batch):
    with pytest.raises(UsageError, match=r"network\.passes"):
        train_learner(1, PURE["where"], "traced", batch, components__network="toy_counting")


def test_externally_changed_value_is_detected_by_a_later_verification(caplog):
    external_state, x = {"factor": 1.0}, torch.ones(2)
    routine = Routine(lambda: [x * external_state["factor"]], Engine("traced", True), torch.Generator(), "it", {})
    assert routine()[0].tolist() == [1, 1]
    external_state["factor"] = 2.0
    assert [routine()[0].tolist() for _ in range(3)][-1] == [2, 2]
    assert "depends on something besides" in caplog.text


def test_unbound_closure_variable_can_be_traced():
    def function():
        return [x + 1 if x is not None else later]

    x = torch.ones(1)
    assert Routine(function, Engine("traced"), torch.Generator(), "it", {"function": function})()[0].item() == 2
    later = None
