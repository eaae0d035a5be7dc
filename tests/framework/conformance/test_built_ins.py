"""Every built-in algorithm passes the check that a plugin's author runs."""

from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import patch

import pytest

import noisyrl
from noisyrl.framework import registry
from noisyrl.framework.conformance import suite
from noisyrl.framework.engine.build import has_compiler

# Other tests register algorithms too.
BUILT_IN_NAMES = distribution("noisyrl").entry_points.select(group=registry.ENTRY_POINTS).names
ALGORITHMS = [name for name in registry.list_names("algorithm") if name in BUILT_IN_NAMES and name != "baseline"]
COMPOSITE_ALGORITHMS = [name for name in ALGORITHMS if name not in ("q_learning", "sarsa", "ddpg", "td3")]
ONE_PER_FAMILY = ("bootstrapped_dqn", "noisy_a3c", "pqn", "sac", "sarsa")
WORKER_ALGORITHMS = ("bootstrapped_dqn", "noisy_a3c")  # a worker takes seconds to import torch


def make_case(name, check):
    is_slow = check != "learns" and name not in (WORKER_ALGORITHMS if check == "worker" else ONE_PER_FAMILY)
    return pytest.param(name, check, marks=[pytest.mark.slow] * is_slow)


def assert_passes(name, only, overrides=None, kinds=None):
    """By default it checks one kind of action of a control agent, and no composite one, to save time."""
    supported = registry.find_component("algorithm", name).action_kinds
    kinds = supported & (kinds or ({"continuous"} if name in ("sac", "crossq") else {"discrete", "continuous"}))
    with patch.object(suite, "_get_action_kinds", lambda agent: kinds):
        report = noisyrl.check(name, overrides, only)
    assert {(outcome.check, outcome.action_kind) for outcome in report.outcomes if outcome.passed} == {
        (check, kind) for check in only for kind in kinds
    }
    return report


def test_image_preset_can_be_checked_on_each_kind_of_action():
    outcomes = noisyrl.check("atari/pong", only=["resume"]).outcomes
    assert [outcome.action_kind for outcome in outcomes if outcome.passed] == ["discrete", "factorised"]


def test_every_built_in_algorithm_is_covered():
    assert len(ALGORITHMS) >= 21
    assert set(ONE_PER_FAMILY) <= set(ALGORITHMS)


@pytest.mark.parametrize(
    ("name", "check"), [make_case(name, check) for name in ALGORITHMS for check in ("learns", "engines", "resume")]
)
def test_local_check_passes(name, check):
    assert_passes(name, [check])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("ppo", "dqn"))) for name in COMPOSITE_ALGORITHMS],
)
def test_composite_actions_are_learned(name):
    assert_passes(name, ["learns"], kinds={"factorised", "mixed"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["noisy_a3c", "ppo", "pqn", "rainbow", "bootstrapped_dqn", "hyper_dqn"])
def test_checks_pass_with_memory(name):
    assert_passes(name, ["learns", "engines", "resume"], {"algo.recurrent": "lstm"})


def test_checks_pass_with_an_explorer():
    rnd = Path(__file__).parents[3] / "examples/rnd.py"
    assert_passes("dqn", ["learns", "engines", "resume"], {"plugins": [str(rnd)], "explorer.name": "rnd"})


@pytest.mark.slow
@pytest.mark.skipif(not has_compiler(), reason="no C++ compiler")
def test_compiled_engine_is_checked_on_request():
    (outcome,) = assert_passes("noisy_dqn", ["engines"], {"train.engine": "compiled"}).outcomes
    assert "traced is within" in outcome.detail
    assert "compiled is within" in outcome.detail


@pytest.mark.parametrize(("name", "check"), [make_case(name, "worker") for name in ALGORITHMS])
def test_worker_check_passes(name, check, ray):
    assert_passes(name, [check])
