import pytest

from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.config.layers import make_override_layer, make_source_layers
from noisyrl.framework.tuning.objective import Objective
from noisyrl.framework.tuning.optuna_adapter import propose_values
from noisyrl.framework.tuning.plan import TrialPlan
from noisyrl.framework.tuning.ranges import Choices, Interval
from noisyrl.framework.tuning.space import build_space, read_searches
from noisyrl.framework.tuning.study import Trial

AREA = Objective("mean_return", "max", "area")
BUILT_IN = [
    name for name, kind in registry.load_components("algorithm").items() if kind.__module__.startswith("noisyrl.")
]
SWITCHES = {"algo.noise", "algo.dueling", "algo.double_q", "algo.distribution", "algo.critics", "components.replay"}
PLUGIN = """
from dataclasses import dataclass

import noisyrl
from noisyrl.algos.dqn import DQN, DQNSettings


@dataclass
class Settings(DQNSettings):
    bonus: float = noisyrl.setting(0.5, search="0..1")


@noisyrl.register("algorithm", "searched_dqn")
class Searched(DQN):
    Settings = Settings
    search = {"algo.gamma": None, "algo.n_step": "1..8"}
"""


def make_layers(source, overrides=()):
    return [*make_source_layers(source), make_override_layer(overrides)]


def make_space(source="dqn", overrides=(), search=(), file=None, only=False):
    return build_space(make_layers(source, overrides), read_searches(search, file), only)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "baseline"])
def test_default_spaces_resolve_and_preserve_the_algorithm(name):
    space, plan = make_space(name), TrialPlan(make_layers(name), AREA, [0])
    assert len(space.ranges) >= 4
    assert not SWITCHES & space.ranges.keys()
    extreme_values = [{key: values.extremes[end] for key, values in space.ranges.items()} for end in (0, -1)]
    for values in (*extreme_values, propose_values(space, AREA, [], seed=0)):
        assert space.get_values(plan.resolve_config(Trial(1, values))) == values


@pytest.mark.parametrize(
    ("source", "overrides", "present", "absent"),
    [
        ("dqn", [], "algo.epsilon_end", "algo.sigma0"),
        ("dqn", ["algo.noise=factorised"], "algo.sigma0", "algo.epsilon_end"),
        ("dqn", ["algo.lr=0.01"], "algo.gamma", "algo.lr"),
        ("dqn", ["algo.target_tau=1"], "algo.lr", "algo.priority_alpha"),
        ("noisy_a3c", [], "algo.sigma0", "algo.entropy_coef"),
        ("ddpg", [], "algo.action_noise", "algo.target_noise"),
        ("bootstrapped_dqn", [], "algo.prior_scale", "algo.epsilon_end"),
    ],
)
def test_only_active_keys_without_overrides_are_searched(source, overrides, present, absent):
    assert {present, absent} & make_space(source, overrides).ranges.keys() == {present}


def test_only_default_ranges_are_extended_to_the_source_value(tmp_path):
    source = tmp_path / "source.yaml"
    source.write_text("extends: cartpole/dqn\nalgo: {lr: 0.05, n_step: 7, gamma: 0.5}")
    ranges = make_space(source, search=["algo.gamma=0.9..1"]).ranges
    assert ranges["algo.lr"] == Interval(1e-4, 0.05, is_log=True)
    assert ranges["algo.n_step"] == Choices([1, 3, 5, 7])
    assert ranges["algo.gamma"] == Interval(0.9, 1.0)


def test_a_plugin_inherits_and_overrides_default_ranges(tmp_path, unload_modules, monkeypatch):
    monkeypatch.setitem(registry._registered, "algorithm", dict(registry._registered["algorithm"]))
    (tmp_path / "searched.py").write_text(PLUGIN)
    ranges = make_space("searched_dqn", {"plugins": [tmp_path / "searched.py"]}).ranges
    assert [str(ranges[key]) for key in ("algo.bonus", "algo.n_step")] == ["0.0..1.0", "1..8"]
    assert ranges.keys() ^ make_space("dqn").ranges.keys() == {"algo.bonus", "algo.gamma"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("algo.lr=log:1e-4..1E-2", "log:0.0001..0.01"),
        ("algo.lr=1e-4,3e-4", "[0.0001,0.0003]"),
        ("algo.gamma=0..1", "0.0..1.0"),
        ("algo.buffer_size=log:1e3..1e5", "log:1000..100000"),
        ("algo.n_step=[1, 3]", "[1,3]"),
        ("algo.hidden=[32],[64,64]", "[[32],[64,64]]"),
        ("algo.hidden=[[32],[64,64]]", "[[32],[64,64]]"),
        ("algo.max_grad_norm=null,1", "[null,1]"),
        ("algo.activation=relu,tanh", "[relu,tanh]"),
        ("env.kwargs.size=-2..5", "-2..5"),
        ("env.kwargs.wind=0..2.0", "0.0..2.0"),
    ],
)
def test_range_syntax_is_parsed(text, expected):
    assert list(map(str, make_space(search=[text], only=True).ranges.values())) == [expected]


def test_precedence_is_override_then_search_then_file(tmp_path):
    file = tmp_path / "space.yaml"
    file.write_text("algo:\n  lr: [1e-4, 1e-3]\n  n_step: 1..4\n  gamma: 0.9..1\n  hidden:\nalgo.batch_size: 8..9\n")
    ranges = make_space("dqn", ["algo.gamma=0.9"], ["algo.batch_size=16,32", "algo.target_tau=null"], file).ranges
    assert [str(ranges[f"algo.{name}"]) for name in ("lr", "n_step", "batch_size")] == [
        "[0.0001,0.001]",
        "1..4",
        "[16,32]",
    ]
    assert not {"algo.gamma", "algo.hidden", "algo.target_tau"} & ranges.keys()


def test_conditional_keys_follow_the_sampled_switch():
    space, plan = make_space(search=["algo.noise=none,factorised"]), TrialPlan(make_layers("dqn"), AREA, [0])
    samples = [propose_values(space, AREA, [], seed) for seed in range(6)]
    assert {(values["algo.noise"], "algo.sigma0" in values, "algo.epsilon_end" in values) for values in samples} == {
        ("none", False, True),
        ("factorised", True, False),
    }
    assert all(plan.resolve_config(Trial(1, values)).algo.noise == values["algo.noise"] for values in samples)


@pytest.mark.parametrize(
    ("search", "overrides", "message"),
    [
        ("algo.lrr=0.1..1", [], "Did you mean 'algo.lr'"),
        ("algo.gamma=0.9..1.5", [], "algo.gamma must be at least 0 and at most 1, not 1.5"),
        ("algo.lr=0.1..0.01", [], "LOW < HIGH"),
        ("algo.lr=log:0..1", [], "must be positive"),
        ("algo.lr=0.1", [], "is not a range"),
        ("algo.lr=0.1,0.1", [], "at least two choices"),
        ("algo.lr=0.1,fast", [], "algo.lr cannot be 'fast'"),
        ("algo.lr={low: 1, high: 2}", [], "not a mapping"),
        ("algo.n_step=1..2.5", [], "must be integers"),
        ("algo.hidden=64,128", [], "its choices must be lists"),
        ("algo.sigma0=0.1..1", [], "would be ignored"),
        ("train.total_steps=10..20", [], "cannot be searched"),
        ("algo.name=dqn,c51", [], "cannot be searched"),
        ("algo.lr", [], "KEY=RANGE"),
        ("algo.lr=0.1..1", ["algo.lr=0.1"], "both fixed by an override and searched"),
        ((), ["algo.lr=0.1..1"], "--search algo.lr=0.1..1"),
        ((), [], "nothing to search"),
    ],
)
def test_an_invalid_range_is_rejected(search, overrides, message):
    with pytest.raises(UsageError) as raised:
        make_space("dqn", overrides, search, only=True)
    assert message in str(raised.value)


def test_a_value_that_is_invalid_only_in_combination_fails_only_its_trial():
    overrides = ["algo.hidden=[64]"]
    assert make_space("noisy_dqn", overrides, ["algo.plain_layers=0..3"]).ranges["algo.plain_layers"] == Interval(0, 3)
    with pytest.raises(UsageError, match="plain_layers"):
        TrialPlan(make_layers("noisy_dqn", overrides), AREA, [0]).resolve_config(Trial(1, {"algo.plain_layers": 3}))
