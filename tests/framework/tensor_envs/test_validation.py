import random
import time

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensor_toys import Counter, Grid, make_factory

from noisyrl import TensorEnv, UsageError
from noisyrl.envs.spaces import Spaces

CPU_GOAL = torch.tensor([3.0])


def make_class(base=Counter, **members):
    return type("Faulty", (base,), members)


def run_before(method, effect):
    """Returns a subclass of Counter whose `method` first calls `effect(self, first argument)`."""

    def call_method(self, *arguments):
        effect(self, arguments[0])
        return getattr(Counter, method)(self, *arguments)

    return make_class(**{method: call_method}, table=torch.zeros(2), generator=torch.Generator())


@pytest.mark.parametrize(
    ("method", "effect", "message"),
    [
        ("step", lambda self, state: state["count"].add_(1), "modifies an argument or attribute in place"),
        ("step", lambda self, state: torch.neg(state["count"], out=state["count"][:]), "in place"),
        ("step", lambda self, state: state.update(count=state["count"] + 1), r"Python state \(state.count\)"),
        ("step", lambda self, state: setattr(self, "goal", self.goal + 1), r"Python state \(self.goal\)"),
        ("reset", lambda self, count: self.table.add_(1), "in place"),
        ("reset", lambda self, count: np.random.rand(), "NumPy's random generator"),  # noqa: NPY002
        ("reset", lambda self, count: torch.rand(1, generator=self.generator), "a generator of its own"),
        ("get_observation", lambda self, state: random.random(), "Python's random generator"),
        ("get_observation", lambda self, state: bool(state["count"].any()), "reads a tensor's value"),
        ("get_info", lambda self, state: state["count"][state["count"] > 0], "depends on a tensor's values"),
    ],
)
def test_an_impure_method_is_named(method, effect, message):
    with pytest.raises(UsageError, match=rf"Faulty.{method}\(\) is not pure: .*{message}"):
        make_factory(run_before(method, effect))


def make_reward_class(compute_reward, **members):
    """`compute_reward(self, count)` replaces the reward of Counter."""

    def step(self, state, action):
        state, count, terminated = Counter.step(self, state, action)
        return state, compute_reward(self, count), terminated

    return make_class(step=step, **members)


@pytest.mark.parametrize(
    ("compute_reward", "message"),
    [
        (lambda self, x: x * self.array[x.long()], r"not pure: .*test_validation.py:\d+\. .*NumPy table to a tensor"),
        (lambda self, x: self.norm(x[:, None])[:, 0], r"test_validation.py:\d+\. Its BatchNorm1d .* call \.eval\(\)"),
        (lambda self, x: x * x.sum().item(), r"test_validation.py:\d+\. .*torch.where\.$"),
        (lambda self, x: x * self.rng.random(), r"\.rng\)\. Draw random numbers"),
        (lambda self, x: setattr(self, "goal", self.goal + 1) or x, r"\(self.goal\)\. .* in a new state\.$"),
        (lambda self, x: torch.poisson(x), r"cannot be traced: .* unsupported sampler poisson, .* exponential_"),
        (lambda self, x: x - x.mean(), "depends on the other rows"),
        (lambda self, x: x.roll(1), "depends on the other rows"),
        (lambda self, x: x + x[0], "depends on the other rows"),
        (lambda self, x: x + torch.randn(1), "not proportional to env_count"),
        (lambda self, x: x + torch.randn_like(x).mean(), "the same random number"),
    ],
)
def test_the_message_fits_the_cause(compute_reward, message):
    members = {"array": np.ones(9), "norm": torch.nn.BatchNorm1d(1), "rng": np.random.default_rng(0)}
    with pytest.raises(UsageError, match=rf"Faulty.step\(\) .*{message}"):
        make_factory(make_reward_class(compute_reward, **members))


@pytest.mark.parametrize(
    ("method", "function"),
    [
        ("reset", lambda count: {"count": torch.rand(1).expand(count)}),
        ("reset", lambda count: {"count": torch.rand(count).softmax(0)}),
        ("get_observation", lambda state: state["count"][:, None] - state["count"].mean()),
        ("get_info", lambda state: {"total": state["count"].cumsum(0)}),
    ],
)
def test_a_method_that_couples_rows_is_named(method, function):
    with pytest.raises(UsageError, match=rf"Faulty.{method}\(\) (shares random numbers|.*Rows must be independent)"):
        make_factory(make_class(**{method: staticmethod(function)}))


@pytest.mark.parametrize(
    "compute_reward",
    [
        lambda self, x: x + torch.arange(len(x)),
        lambda self, x: (torch.randn(len(x), 64) * x[:, None] @ self.weights).sum(1),
        lambda self, x: x + torch.rand(3, len(x)).mul_(2).sum(0),
        lambda self, x: (x / 3 - x.mean()) + x.mean(),  # the other rows change only the rounding
        lambda self, x: torch.arange(2.0)[x.long()],  # raises IndexError in a later step of the check
    ],
)
def test_independent_rows_are_accepted(compute_reward):
    make_factory(make_reward_class(compute_reward, weights=torch.linspace(-9, 9, 64 * 64).view(64, 64)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("action_masks", "get_action_mask"),
        ("get_action_masks", "get_action_mask"),
        ("get_acton_mask", "get_action_mask"),
        ("truncated", "is_truncated"),
        ("get_infos", "get_info"),
        ("rendr", "render"),
    ],
)
def test_a_misnamed_optional_method_is_rejected(name, expected):
    with pytest.raises(UsageError, match=rf"Faulty.{name}\(\) would never be called. Rename it to {expected}\("):
        make_factory(make_class(get_info=TensorEnv.get_info, **{name: lambda self, state: None}))


def test_a_helper_may_have_a_name_like_an_optional_method():
    helpers = dict.fromkeys(["action_mask", "_truncated", "is_terminated", "get_infos"], lambda self, x: x)
    get_observation = torch.no_grad()(lambda self, state: self.action_mask(state["count"])[:, None])
    make_factory(make_class(get_observation=get_observation, **helpers))


def test_a_clock_is_detected_by_its_results():
    env = make_class(reset=lambda self, count: {"count": torch.full((count,), time.time_ns() % 2**23 / 1)})
    with pytest.raises(UsageError, match=r"reset\(\) is not pure: it returns different results"):
        make_factory(env)


def test_writes_to_new_tensors_are_pure():
    def write_new_tensors(self, state):
        state["count"].clone()[0] = 1
        torch.tensor([1.0, 2.0])[:1].mul_(2)
        torch.empty_like(state["count"]).uniform_()

    make_factory(run_before("step", write_new_tensors))


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("reset", lambda count: torch.zeros(count), "type Tensor; expected a dict"),
        ("reset", lambda count: {"count": torch.zeros(1)}, r"state\['count'\] with shape \[1\] .* expected \[7\]"),
        ("reset", lambda count: {"count": np.zeros(count)}, "type ndarray; expected a tensor"),
        ("reset", lambda count: {"count": torch.zeros(count, device="meta")}, "on the device meta; expected cpu"),
        ("step", lambda state, action: (state, action), r"2 values; expected \(state, reward, terminated\)"),
        ("step", lambda state, action: ({}, action, action > 0), r"reset\(\) has the keys \['count'\]"),
        ("step", lambda state, action: ({"count": action}, action, action > 0), "torch.int64; expected torch.float32"),
        ("step", lambda state, action: (state, action[:, None], action > 0), r"reward with shape \[7, 1\]"),
        ("step", lambda state, action: (state, action.squeeze(), action > 0), r"shape \[\] when env_count=1"),
        ("step", lambda state, action: (state, 1.0, action > 0), "reward as an object of type float"),
        ("step", lambda state, action: (state, action, action), "terminated with dtype torch.int64"),
        ("get_observation", lambda state: state["count"], r"shape \[7\] .* expected \[7, 1\], for its observation_sp"),
        ("is_truncated", lambda state: state["count"], "truncated with dtype torch.float32"),
        ("get_action_mask", lambda state: state["count"] > 0, r"the mask with shape \[7\] .* expected \[7, 2\]"),
        ("get_action_mask", lambda state: (state["count"],) * 2, "2 masks; expected 1"),
        ("get_info", lambda state: {"speed": torch.zeros(3)}, r"info\['speed'\] with shape \[3\]"),
    ],
)
def test_an_invalid_result_is_named_with_its_method(method, function, message):
    with pytest.raises(UsageError, match=rf"Faulty.{method}\(\) returned .*{message}"):
        make_factory(make_class(**{method: staticmethod(function)}))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_class(TensorEnv), "Faulty.observation_space must be a Gymnasium space"),
        (make_class(step=TensorEnv.step), r"Faulty.step\(\) is not defined"),
        (make_class(max_episode_steps=0), "max_episode_steps of Faulty must be a positive integer"),
        (make_class(action_space=spaces.Tuple([spaces.Discrete(2)])), "action_space of a TensorEnv must be"),
        (make_class(observation_space=spaces.MultiDiscrete([5])), "dtype torch.float32; expected torch.int64"),
        (make_class(Grid, get_observation=lambda self, state: state), r"expected the keys \['position', 'sensors'\]"),
        (make_class(Grid, action_space=spaces.Box(0, 0, (2,), np.int64)), "continuous actions cannot be masked"),
    ],
)
def test_an_invalid_definition_is_rejected(env, message):
    with pytest.raises(UsageError, match=message):
        make_factory(env)


def test_an_exception_keeps_its_traceback_and_gains_the_call():
    with pytest.raises(KeyError, match=r"Faulty.step\(\) had 7 environments on cpu"):
        make_factory(run_before("step", lambda self, state: state["absent"]))


def test_a_tensor_that_stays_on_the_cpu_is_rejected_on_another_device():
    factory = make_factory(make_class(reset=lambda self, count: {"count": CPU_GOAL.expand(count)}))
    with pytest.raises(UsageError, match=r"reset\(\) returned state\['count'\] on the device cpu; expected meta"):
        factory.make_stepper(Spaces.from_sample(factory.sample()), 2, torch.device("meta"))
