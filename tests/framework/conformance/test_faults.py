"""Each check fails for the fault that it is designed to detect. The plugins are defined here, as in a user's script."""

import itertools
import os
import random
from dataclasses import replace

import pytest
import torch

import noisyrl
from noisyrl.algos.a3c import A2C
from noisyrl.algos.control import DDPG
from noisyrl.algos.dqn import DQN
from noisyrl.framework import registry
from noisyrl.framework.components.gradient_learner import GradientLearner
from noisyrl.framework.components.policies import GreedyPolicy

SHORT_RUN = {"train.total_steps": 6400}


@pytest.fixture
def register_plugin(monkeypatch):
    """Registers a class as "custom" for one test."""

    def register(kind):
        def add(component):
            monkeypatch.setitem(registry._registered[kind], "custom", component)
            return component

        return add

    return register


def get_failure_message(only, source="custom", overrides=None):
    with pytest.raises(noisyrl.CheckFailed) as raised:
        noisyrl.check(source, overrides, only)
    assert not any(outcome.passed for outcome in raised.value.report.outcomes)
    return str(raised.value)


@pytest.mark.parametrize(
    ("base", "fault"),
    [
        *itertools.product([DQN, A2C, DDPG], [None, "no gradient", "flipped sign", "no bootstrapping"]),
        *itertools.product([DQN, DDPG], ["no termination"]),  # a policy gradient converges before its critic is biased
    ],
)
def test_only_a_correct_loss_passes_the_learning_check(register_plugin, base, fault):
    def corrupt_discount(batch):
        discounts = {"no bootstrapping": 0.0, "no termination": 0.99}
        return (
            replace(batch, discount=torch.full_like(batch.discount, discounts[fault])) if fault in discounts else batch
        )

    @register_plugin("algorithm")
    class Faulty(base):
        def loss(self, online, target, batch):
            factor = {"no gradient": 0, "flipped sign": -1}.get(fault, 1)
            return factor * super().loss(online, target, corrupt_discount(batch))["loss"]

        if base is A2C:

            def prepare(self, online, batch):
                return super().prepare(online, corrupt_discount(batch))

    if fault is None:
        assert len(noisyrl.check("custom", SHORT_RUN, "learns").outcomes) == len(
            base.action_kinds - {"factorised", "mixed"}
        )
    else:
        assert "Check the sign of the loss" in get_failure_message("learns", overrides=SHORT_RUN)


def test_each_action_kind_has_a_separate_outcome(register_plugin):
    @register_plugin("algorithm")
    class OnlyDiscrete(A2C):
        def loss(self, online, target, batch):
            weight = {torch.int64: 1.0}[batch.action.dtype]
            return weight * super().loss(online, target, batch)["loss"]

    with pytest.raises(noisyrl.CheckFailed, match=r"KeyError at test_faults\.py:\d+") as raised:
        noisyrl.check("custom", only="learns")
    assert [(outcome.action_kind, outcome.passed) for outcome in raised.value.report.outcomes] == [
        ("discrete", True),
        ("continuous", False),
    ]
    assert isinstance(raised.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("factor", "reason"),
    [(lambda batch: 2 if batch.reward.sum() > 0 else 1, "value"), (lambda batch: 1 + random.random(), "random")],
    ids=["branch", "python random"],
)
def test_impure_loss_fails_with_the_tracing_error(register_plugin, factor, reason):
    @register_plugin("algorithm")
    class Impure(DQN):
        def loss(self, online, target, batch):
            return factor(batch) * super().loss(online, target, batch)["loss"]

    assert reason in get_failure_message("engines").partition("the update cannot be traced: ")[2]


def test_engine_dependent_gradients_fail(register_plugin):
    @register_plugin("learner")
    class EngineDependentLearner(GradientLearner):
        def update(self, batch, progress):
            factor = 1 if self.engine_name == "eager" else 1.01
            return super().update(batch | {"reward": batch["reward"] * factor}, progress)

    assert "traced differs from eager by" in get_failure_message("engines", "dqn", {"components.learner": "custom"})


@pytest.mark.parametrize(
    ("frozen_engines", "message"), [(["traced"], "in the change of the weights"), (["traced", "eager"], "unchanged")]
)
def test_learner_that_takes_no_step_fails_at_any_learning_rate(register_plugin, frozen_engines, message):
    @register_plugin("learner")
    class FrozenLearner(GradientLearner):
        def update(self, batch, progress):
            before, feedback = self.weights.export(), super().update(batch, progress)
            if self.engine_name in frozen_engines:
                self.weights.load(before)
            return feedback

    overrides = {"components.learner": "custom", "algo.lr": 1e-7, "algo.layer_norm": False}  # no weight starts at zero
    assert message in get_failure_message("engines", "dqn", overrides)


def test_unsaved_policy_state_fails_the_resume_check(register_plugin):
    @register_plugin("policy")
    class UnsavedStateComponent(GreedyPolicy):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.steps = torch.zeros((), dtype=torch.int64)

        def choose(self, observation):
            return (super().choose(observation)[0] + self.steps.add_(1) // 30) % 3, {}

    assert "neither a component's state_dict" in get_failure_message("resume", "dqn", {"components.policy": "custom"})


def test_unsaved_learner_state_fails_the_resume_check(register_plugin):
    @register_plugin("learner")
    class UnsavedStateComponent(GradientLearner):
        calls = 0

        def update(self, batch, progress):
            self.calls += 1
            return super().update(batch, progress if self.calls > 1 else 0.0)

    assert "differs at step 1,216, after a stop at step 704" in get_failure_message(
        "resume", "dqn", {"components.learner": "custom"}
    )


def test_global_state_is_distinguished_from_unsaved_state(register_plugin):
    calls = itertools.count()

    @register_plugin("learner")
    class GlobalStateLearner(GradientLearner):
        def update(self, batch, progress):
            return super().update(batch, 1 / (1 + next(calls)))

    assert "runs with the same seed differ" in get_failure_message("resume", "dqn", {"components.learner": "custom"})


@pytest.mark.parametrize("is_saved", [True, False])
def test_explorer_is_checked_with_the_agent(register_plugin, is_saved):
    @register_plugin("explorer")
    class DecayingExplorer(noisyrl.Explorer):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.register_buffer("updates", torch.ones(()))
            self.unsaved = torch.ones(())

        def bonus(self, step, memory):
            return step.action / self.updates

        def loss(self, steps):
            self.updates.add_(1 if is_saved else self.unsaved.add_(1))

    if is_saved:
        assert len(noisyrl.check("dqn", {"explorer.name": "custom"}, "learns,engines,resume").outcomes) == 3
    else:
        assert "after a stop at step" in get_failure_message("resume", "dqn", {"explorer.name": "custom"})


def test_driver_only_policy_fails_the_worker_check(register_plugin, ray):
    driver_pid = os.getpid()

    @register_plugin("policy")
    class DriverOnlyPolicy(GreedyPolicy):
        def begin_rollout(self, step, version):
            if os.getpid() != driver_pid:
                raise noisyrl.RunError("Its simulator is in the driver.")
            super().begin_rollout(step, version)

    with pytest.raises(noisyrl.CheckFailed, match=r"dqn fails 1 of 2 checks.\nFAILED worker .* is in the driver"):
        noisyrl.check("dqn", {"components.policy": "custom"}, ["learns", "worker"])
