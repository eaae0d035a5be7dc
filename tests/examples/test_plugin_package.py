"""The example package, as pip installs it."""

import sys
from pathlib import Path

import pytest
import torch
import toys
from installing import pip_install, run_module

import noisyrl
from noisyrl.framework import registry
from noisyrl.framework.config.resolve import load_config

PACKAGE = Path(__file__).parents[2] / "examples/plugin_package"


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory := pip_install(PACKAGE, tmp_path_factory.mktemp("package")))
        yield directory
    registry._registered["algorithm"].pop("advantage_learning", None)
    registry._registered["policy"].pop("persistent", None)
    for name in [name for name in sys.modules if name.startswith("noisyrl_advantage")]:
        del sys.modules[name]


def test_cli_finds_both_components_through_entry_points(site_packages, tmp_path):
    overrides = ["components.policy=persistent", "algo.gap_weight=0.3", "train.total_steps=1200", "eval.episodes=1"]
    run_module(
        "noisyrl.scripts.cli", "train", "advantage_learning", *overrides, "--out", "a", path=site_packages, cwd=tmp_path
    )
    trained = noisyrl.Run(tmp_path / "a")
    assert (trained.summary["engine"], trained.summary["updates"]) == ("traced", 50)
    assert trained.metrics["action_gap"].iloc[-1] > 0
    assert "plugins" not in trained.stored_config().values


def test_package_passes_the_conformance_checks(site_packages, no_curves):
    report = noisyrl.check("advantage_learning", {"components.policy": "persistent"})
    assert [outcome.passed for outcome in report.outcomes] == [True] * 4


def test_target_subtracts_the_weighted_action_gap(site_packages):
    """Q is (1, 3) everywhere. Action 0 is 2 below the best, so its target is 1 + 0.8 * 3 - 0.25 * 2."""
    settings, one = load_config("advantage_learning", {"algo.gap_weight": 0.25}).algo, torch.ones(2)
    batch = noisyrl.Batch({}, torch.tensor([0, 1]), one, 0.8 * one, {}, {}, one)
    q = torch.tensor([[1.0, 3.0]] * 2)
    terms = registry.find_component("algorithm", "advantage_learning")(settings).loss(lambda _: q, lambda _: q, batch)
    assert terms["loss"].tolist() == pytest.approx([(1 - 2.9) ** 2, (3 - 3.4) ** 2])


def test_policy_repeats_its_random_actions(site_packages):
    """Independent samples from three actions would repeat the last one a third of the time."""
    overrides = {"components__policy": "persistent", "epsilon_end": 1.0, "train__engine": "eager"}
    actions = toys.build_components("dqn", lambda: toys.Counter(50), **overrides).collector.collect(200, 0, 0).actions
    assert (actions[1:] == actions[:-1]).mean() > 0.7
    assert set(actions.ravel()) == {0, 1, 2}
