from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import toys
from tiny_runs import load_checkpoint_part

import noisyrl
from noisyrl import RunError, UsageError
from noisyrl.framework.components.exploration import BonusCollector, Exploration
from noisyrl.framework.config.resolve import load_config, to_yaml

pytestmark = pytest.mark.usefixtures("no_curves")


@noisyrl.register("explorer", "toy_timestep")
class TimestepExplorer(noisyrl.Explorer):
    """The bonus is the episode's step count."""

    def initial_memory(self):
        return {"time": torch.zeros((), dtype=torch.int64)}

    def bonus(self, step, memory):
        return memory["time"].add_(1)


@noisyrl.register("explorer", "toy_delayed_reward")
class DelayedRewardExplorer(noisyrl.Explorer):
    """The bonus is the reward of two steps earlier. It rebinds `memory` entries instead of updating them in place."""

    def initial_memory(self):
        return {"last": torch.tensor(-1.0), "before": torch.tensor(-2.0)}

    def bonus(self, step, memory):
        bonus, memory["before"], memory["last"] = memory["before"], memory["last"], step.reward
        return bonus


@dataclass
class CountSettings(noisyrl.ExplorerSettings):
    power: float = noisyrl.setting(0.5, above=0)


@noisyrl.register("explorer", "toy_counts")
class CountExplorer(noisyrl.Explorer):
    Settings = CountSettings

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.register_buffer("visits", torch.zeros(3, dtype=torch.int64))

    def bonus(self, step, memory):
        return (1.0 + self.visits[step.next_obs["part0"]]) ** -self.settings.power

    def loss(self, steps):
        states = steps.next_obs["part0"].flatten()
        self.visits.index_add_(0, states, torch.ones_like(states))


@noisyrl.register("explorer", "toy_predictor")
class PredictorExplorer(TimestepExplorer):
    """Has memory, parameters and random sampling."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.encoder = noisyrl.Encoder(spaces.observations, normalise=True)
        self.predictor = torch.nn.Linear(self.encoder.size, 1)

    def compute_error(self, steps):
        return (
            self.predictor(self.encoder(steps.next_obs))[..., 0] - steps.reward - torch.randn_like(steps.reward)
        ).abs()

    def bonus(self, step, memory):
        return self.compute_error(step) / super().bonus(step, memory)

    def loss(self, steps):
        return self.compute_error(steps)


@noisyrl.register("explorer", "toy_stub")
class StubExplorer(CountExplorer):
    """Tests monkeypatch its methods."""


@noisyrl.register("explorer", "toy_non_explorer")
class NonExplorer(torch.nn.Module):
    pass


def build_bonus_collector(explorer, env=toys.Counter, **overrides):
    run = toys.build_components("dqn", env, explorer__name=explorer, **overrides)
    return BonusCollector(run.blueprint, run.collector, Exploration(run.blueprint).explorer, 0)


def collect_bonuses(collector, fragment_count=3):
    """Returns an array of shape [time, env]."""
    collected = [collector.collect(4, 0, 0) for _ in range(fragment_count)]
    return np.concatenate([fragment.rewards - fragment.raw_rewards for fragment in collected])


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_memory_persists_across_fragments_and_resets_per_environment(engine):
    env_arguments = iter(
        [(), (3, True, False), (5, False, True)]
    )  # the first instance is only used to inspect the spaces
    overrides = {"env__num_envs": 2, "explorer__weight": 2, "train__engine": engine}
    bonus = collect_bonuses(
        build_bonus_collector("toy_timestep", lambda: toys.Counter(*next(env_arguments)), **overrides)
    )
    assert bonus.T.tolist() == [[2, 4, 6] * 4, [2, 4, 6, 8, 10] * 2 + [2, 4]]


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_memory_entry_can_be_assigned_to_another_entry(engine):
    assert collect_bonuses(build_bonus_collector("toy_delayed_reward", train__engine=engine))[:7, 0].tolist() == [
        -2,
        -1,
        1,
        2,
        3,
        -2,
        -1,
    ]


def test_unrestorable_episode_restarts_with_initial_memory():
    class NondeterministicEnv(toys.Counter):
        def get_observation(self):
            return np.random.default_rng().random(2)

    first, second = (
        build_bonus_collector("toy_timestep", NondeterministicEnv, train__engine="eager") for _ in range(2)
    )
    first.collect(2, 0, 0)
    second.load_state_dict(copy_state_as_arrays(first.state_dict()))
    assert collect_bonuses(second, 1)[:, 0].tolist() == [1, 2, 3, 4]


def copy_state_as_arrays(state):
    if isinstance(state, dict):
        return {name: copy_state_as_arrays(part) for name, part in state.items()}
    return state.numpy().copy() if isinstance(state, torch.Tensor) else state


def test_bonus_and_loss_receive_stacks_that_end_in_the_final_observation(monkeypatch):
    times = []
    monkeypatch.setattr(
        StubExplorer, "bonus", lambda _, step, memory: step.next_obs["part0"][..., 1] @ torch.tensor([10.0, 1])
    )
    monkeypatch.setattr(StubExplorer, "loss", lambda _, steps: times.extend(steps.obs["part0"][:, 0, :, 1].tolist()))
    overrides = {"env__frame_stack": 2, "train__engine": "eager"}
    assert collect_bonuses(build_bonus_collector("toy_stub", **overrides))[:7, 0].tolist() == [1, 12, 23, 34, 45, 1, 12]
    toys.run_trainer("dqn", explorer__name="toy_stub", train__total_steps=32, **overrides)
    assert times == [[0, 0], [0, 1], [1, 2], [2, 3], [3, 4], [0, 0], [0, 1], [1, 2]]


@pytest.mark.parametrize("algorithm", ["q_learning", "dqn", "pqn"])
def test_the_agent_learns_from_the_bonus_and_reports_raw_returns(tmp_path, algorithm):
    """Each episode is one step with reward 1 and bonus 2."""
    env = partial(toys.Sampled, toys.spaces.Discrete(1), toys.spaces.Discrete(1), length=1)
    update_overrides = {"q_learning": {}, "dqn": {"updates_per_step": 0.5}, "pqn": {"epochs": 3}}[algorithm]
    lr_overrides = {"lr": 0.1, "final_lr_factor": 0.05, "train__engine": "eager"}
    run = toys.train(
        tmp_path, algorithm, env, explorer__name="toy_timestep", explorer__weight=2, **lr_overrides, **update_overrides
    )
    assert noisyrl.load(run.path).q_values(0) == pytest.approx([3], abs=0.2)
    assert set(run.episodes["return"]) == set(run.evals["mean_return"]) == {1}
    assert run.metrics["explorer/bonus"].tolist() == [2]


def test_zero_bonus_weight_does_not_change_training():
    baseline, with_explorer = (
        toys.run_trainer("noisy_dqn", train__engine="eager", **overrides).learner.network
        for overrides in ({}, {"explorer__name": "toy_predictor", "explorer__weight": 0})
    )
    assert torch.equal(toys.flatten_parameters(baseline), toys.flatten_parameters(with_explorer))


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_explorer_without_parameters_counts_each_step_once(tmp_path, engine):
    """In a rollout of three steps, each of four environments enters each state once."""
    overrides = {"rollout_steps": 3, "train__total_steps": 48, "train__log_every_steps": 12, "train__engine": engine}
    explorer_overrides = {"explorer__name": "toy_counts", "explorer__power": 1, "explorer__update_steps": 2}
    run = toys.train(tmp_path, "q_learning", partial(toys.DiscreteBandit, length=3), **overrides, **explorer_overrides)
    assert run.metrics["explorer/bonus"].tolist() == pytest.approx([1, 1 / 5, 1 / 9, 1 / 13], abs=1e-5)
    assert (
        load_checkpoint_part(run.path, part="training")["trainer"]["exploration"]["network"]["visits"].tolist()
        == [16] * 3
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "overrides"),
    [
        ("dqn", toys.Counter, {"env__frame_stack": 2, "n_step": 3}),
        ("ppo", toys.Masked, {"noise": "factorised"}),
        ("sac", toys.ContinuousBandit, {}),
        ("sarsa", toys.DiscreteBandit, {"train__engine": "traced"}),
    ],
)
def test_a_run_with_an_explorer_resumes_exactly(tmp_path, algorithm, env, overrides):
    overrides = {"explorer__name": "toy_predictor", "train__engine": "eager"} | overrides
    run = toys.assert_resumes_exactly(tmp_path, algorithm, partial(env, length=7), **overrides)
    assert (run.metrics["explorer/grad_norm"] > 0).all()


@pytest.mark.parametrize(
    ("method", "implementation", "error", "message"),
    [
        ("bonus", lambda _, step, memory: step.reward[:, None], UsageError, "one value per environment"),
        ("bonus", lambda _, step, memory: 1.0, UsageError, "one value per environment"),
        ("bonus", lambda _, step, memory: step.reward / 0, RunError, "bonus is NaN or infinite"),
        ("bonus", lambda _, step, memory: memory.setdefault("new", step.reward), UsageError, "'new'.* initial_memory"),
        ("bonus", lambda self, step, memory: self.visits.add_(1)[0] * step.reward, UsageError, "changed visits"),
        ("loss", lambda _, steps: steps.reward.sum(), UsageError, "depends on none of its parameters"),
        ("loss", lambda self, steps: next(self.parameters()).sum() / 0, RunError, "lower explorer.lr"),
    ],
)
def test_invalid_explorer_raises_a_descriptive_error(monkeypatch, method, implementation, error, message):
    monkeypatch.setattr(StubExplorer, method, implementation)
    with pytest.raises(error, match=message):
        toys.run_trainer("q_learning", toys.DiscreteBandit, explorer__name="toy_stub", train__engine="eager")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("explorer.name=toy_timestap", "Unknown explorer 'toy_timestap'. Did you mean 'toy_timestep'"),
        ("explorer=toy_timestep", "explorer is a section"),
        ("explorer.weight=2", "would be ignored: it applies only when explorer.name is set"),
        ("explorer.name=toy_timestep explorer.power=1", "Unknown key 'explorer.power'"),
        ("explorer.name=toy_counts explorer.powr=1", "Did you mean 'explorer.power'"),
        ("explorer.name=toy_counts explorer.power=high", "it must be a number"),
        ("explorer.name=toy_counts explorer.power=0", "explorer.power must be above 0"),
        ("explorer.name=toy_counts explorer.update_steps=0", "explorer.update_steps must be at least 1"),
    ],
)
def test_invalid_settings_are_rejected(overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config("dqn", overrides.split())


def test_class_that_is_not_an_explorer_is_rejected():
    with pytest.raises(UsageError, match=r"must be a subclass of noisyrl\.Explorer"):
        toys.build_blueprint("dqn", explorer__name="toy_non_explorer")


@pytest.fixture
def config_file(tmp_path):
    file = tmp_path / "counting.yaml"
    file.write_text("extends: cartpole/dqn\nexplorer: {name: toy_counts, weight: 3, power: 2}\n")
    return file


def test_override_keeps_other_settings_and_round_trips_through_yaml(config_file):
    config = load_config(config_file, ["explorer.name=toy_counts", "explorer.power=1"])
    assert config.explorer == CountSettings("toy_counts", weight=3, power=1)
    config_file.write_text(to_yaml(config))
    assert load_config(config_file) == config


@pytest.mark.parametrize("name", [None, "toy_timestep"])
def test_disabling_or_replacing_an_explorer_discards_its_settings(config_file, name):
    assert load_config(config_file, {"explorer.name": name}).explorer == noisyrl.ExplorerSettings(name)


def test_null_section_disables_the_explorer(config_file):
    disabled_file = config_file.with_name("off.yaml")
    disabled_file.write_text("extends: counting.yaml\nexplorer: null\ntrain:\n  # seed: 3\n")
    assert load_config(disabled_file) == load_config(config_file, ["explorer=null"]) == load_config("cartpole/dqn")
    with pytest.raises(UsageError, match=r"explorer\.weight cannot be set"):
        load_config(config_file, ["explorer=null", "explorer.weight=2"])


def test_settings_after_a_disabled_explorer_apply_to_the_next_explorer(config_file):
    directory = config_file.parent
    (directory / "off.yaml").write_text("extends: counting.yaml\nexplorer: {name: null}\n")
    (directory / "tuned.yaml").write_text("extends: off.yaml\nexplorer: {lr: 0.5}\n")
    config = load_config(directory / "tuned.yaml", ["explorer.name=toy_timestep"])
    assert config.explorer == noisyrl.ExplorerSettings("toy_timestep", lr=0.5)


def test_the_explorer_cannot_change_on_resuming(tmp_path):
    run = toys.train(tmp_path, "q_learning", toys.DiscreteBandit, explorer__name="toy_timestep", train__engine="eager")
    with pytest.raises(UsageError, match=r"explorer\.name cannot change"):
        noisyrl.resume(run.path, ["explorer.name=null", "train.total_steps=400"], progress=False)
