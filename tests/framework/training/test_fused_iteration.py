import json
import logging

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from gymnasium import spaces
from tiny_runs import assert_same_run, load_checkpoint_part

import noisyrl
from noisyrl.algos.dqn import DQN
from noisyrl.envs.validation import InvalidEnvOutput
from noisyrl.framework.components.fused.collector import FusedCollector
from noisyrl.framework.components.fused.launcher import UpdateLauncher
from noisyrl.framework.components.policies import SamplingPolicy
from noisyrl.framework.engine.purity import forbid_value_reads
from noisyrl.framework.training.iterations import fused

CARTPOLE = "noisyrl/CartPole-v1"
QUICK_ALGORITHMS = ("dqn", "rainbow", "bootstrapped_dqn", "noisy_a3c", "ppo", "td3")  # one of each kind of state


class Clock(noisyrl.TensorEnv):
    """Deterministic. Environment i terminates after i + 3 steps, unless the time limit comes first."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 5

    def reset(self, env_count):
        return {"time": torch.zeros(env_count), "index": torch.arange(env_count).float()}

    def step(self, state, action):
        time = state["time"] + 1
        return state | {"time": time}, time + action.reshape(len(time)), time >= state["index"] + 3

    def get_observation(self, state):
        return torch.stack([state["time"], state["index"]], 1)

    def get_info(self, state):
        return {"time": state["time"]}


class ContinuousClock(Clock):
    action_space = spaces.Box(-2, 2, (1,))


class Constant(Clock):
    def step(self, state, action):
        return state, torch.ones_like(state["time"]), torch.zeros_like(action, dtype=torch.bool)


class Faulty(Clock):
    """Environment 2 returns NaN in its 30th step."""

    max_episode_steps = None

    def __init__(self, field):
        self.field = field

    def step(self, state, action):
        time = state["time"] + 1
        fault = torch.where((time == 30) & (state["index"] == 2), torch.nan, 0)
        next_state = state | {"time": time + (fault if self.field == "observation" else 0)}
        return next_state, fault if self.field == "reward" else action.float(), time < 0


@noisyrl.register("policy", "fused_test_mode")
class ModePolicy(SamplingPolicy):
    def choose(self, observation):
        distribution = self.network.distribution(observation)
        return distribution.mode(), {"log_prob": distribution.log_prob(distribution.mode())}


@noisyrl.register("policy", "fused_test_numpy")
class NumpyPolicy(ModePolicy):
    def act(self, observations, is_first=None):
        return super().act(observations, is_first)


@noisyrl.register("replay", "fused_test_empty")
class EmptySubclass(noisyrl.UniformReplay):
    """It changes nothing."""


@noisyrl.register("replay", "fused_test_numpy")
class NumpyReplay(noisyrl.UniformReplay):
    def add(self, fragment):
        super().add(fragment)


@noisyrl.register("algorithm", "fused_test_diverging_dqn")
class DivergingDQN(DQN):
    def loss(self, online, target, batch):
        return super().loss(online, target, batch)["loss"] * torch.where(batch.progress >= 0.5, torch.inf, 1)


def is_fused(run):
    return json.loads((run.path / "summary.json").read_text())["is_fused"]


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(name, marks=() if name in QUICK_ALGORITHMS else pytest.mark.slow)
        for name in (*toys.ALGORITHMS, *toys.CONTINUOUS)
    ],
)
def test_every_algorithm_resumes_exactly(algorithm, tmp_path):
    env = ContinuousClock if algorithm in toys.CONTINUOUS else CARTPOLE
    settings = {} if algorithm in toys.ON_POLICY else {"buffer_size": 60, "n_step": 2}
    assert is_fused(toys.assert_resumes_exactly(tmp_path, algorithm, env, reward_scale=None, **settings))


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("a2c", {}), ("ppo", {"minibatches": 3}), ("ppo", {"minibatches": 1})]
)
def test_a_deterministic_run_equals_that_of_the_host_iteration(algorithm, settings, tmp_path):
    settings |= {"components__policy": "fused_test_mode", "final_lr_factor": 0.1, "env__info_keys": ["time"]}
    runs = [
        toys.train(tmp_path / iteration, algorithm, Clock, train__iteration=iteration, **settings)
        for iteration in ("fused", "host")
    ]
    assert list(map(is_fused, runs)) == [True, False]
    assert_same_run(*runs, checkpoints=["last"], tables=["episodes", "metrics"])


@pytest.mark.parametrize("algorithm", ["rainbow", pytest.param("ppo", marks=pytest.mark.slow)])
def test_segment_boundaries_change_no_result(algorithm, tmp_path, monkeypatch):
    settings = {"train__total_steps": 1000, "env__num_envs": 1, "rollout_steps": 2, "reward_scale": None}
    settings |= {"epochs": 1} if algorithm == "ppo" else {}
    first = toys.train(tmp_path / "first", algorithm, CARTPOLE, **settings)
    monkeypatch.setattr(fused, "_MAX_SEGMENT_SECONDS", 0)
    second = toys.train(tmp_path / "second", algorithm, CARTPOLE, eval__every_steps=330, **settings)
    assert_same_run(first, second, checkpoints=["last"], tables=["episodes", "metrics"])


@pytest.mark.parametrize("algorithm", ["rainbow", "noisy_a3c"])
def test_launches_read_no_tensor_on_the_host(algorithm, tmp_path, monkeypatch):
    call_counts = {}

    def guard_method(owner, name):
        method = getattr(owner, name)

        def guarded(*arguments):
            call_counts[name] = call_counts.get(name, 0) + 1
            if call_counts[name] in (1, 4, 16):  # these verify the graph
                return method(*arguments)
            with forbid_value_reads():
                return method(*arguments)

        monkeypatch.setattr(owner, name, guarded)

    guard_method(FusedCollector, "launch_rollout")
    guard_method(UpdateLauncher, "launch")
    toys.train(tmp_path, algorithm, CARTPOLE)
    assert call_counts == {"launch_rollout": 12, "launch": 20 if algorithm == "rainbow" else 12}


def test_a_time_limit_is_bootstrapped(tmp_path):
    settings = {
        "train__total_steps": 1500,
        "updates_per_step": 0.5,
        "lr": 0.02,
        "target_tau": 0.5,
        "td_loss": "squared",
    }
    run = toys.train(tmp_path, "dqn", Constant, train__log_every_steps=100, normalise_observations=False, **settings)
    assert run.metrics["mean_q"].iloc[-1] == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "changed_steps"),
    [
        ({"noise_hold": "step"}, [[0, 1, 2, 3, 4, 5, 6]] * 2),
        ({"noise_hold": "episode", "noise_hold_steps": None}, [[0, 3, 6], [0, 4]]),
        ({"noise_hold": "episode", "noise_hold_steps": 6}, [[0, 3, 5, 6], [0, 4, 5]]),
    ],
)
def test_each_environment_holds_its_noise_as_set(settings, changed_steps, tmp_path, monkeypatch):
    samples, launch = [], FusedCollector.launch_rollout

    def record_noise(collector, *arguments):
        launch(collector, *arguments)
        samples.append(collector.policy.noise.samples.clone())

    monkeypatch.setattr(FusedCollector, "launch_rollout", record_noise)
    toys.train(tmp_path, "noisy_dqn", Clock, env__num_envs=2, rollout_steps=1, train__total_steps=14, **settings)
    history = torch.stack([torch.zeros_like(samples[0]), *samples])
    assert [env.nonzero()[:, 0].tolist() for env in history.diff(dim=0).any(-1).T] == changed_steps
    distinct = history[1:].flatten(0, 1).unique(dim=0)
    assert len(distinct) == sum(map(len, changed_steps))
    assert distinct.pow(4).mean() == pytest.approx(1, abs=0.3)  # the square of a sample is |Gaussian|


@pytest.mark.parametrize("field", ["reward", "observation"])
@pytest.mark.parametrize("algorithm", ["a2c", "per_dqn"])
def test_an_invalid_output_is_reported_and_not_stored(algorithm, field, tmp_path):
    with pytest.raises(InvalidEnvOutput, match=rf"{field}.* nan.*environment 2, after 116 steps"):
        toys.train(tmp_path, algorithm, Faulty, env__kwargs={"field": field})
    assert load_checkpoint_part(tmp_path / "run")["step"] == 112
    if algorithm == "per_dqn":
        ring = load_checkpoint_part(tmp_path / "run", part="replay")["ring"]
        assert ring["size"] == 28
        assert all(np.isfinite(part).all() for parts in ring["parts"].values() for part in parts)


class LateEmptyMask(Constant):
    def step(self, state, action):
        return super().step(state | {"time": state["time"] + 1}, action)

    def get_action_mask(self, state):
        return (state["time"] < 3)[:, None].expand(-1, 2)


class LateIndexError(Clock):
    max_episode_steps = None

    def step(self, state, action):
        time = state["time"] + 1
        return state | {"time": time}, torch.ones(30)[time.long()], time < 0


def test_an_empty_mask_is_not_attributed_to_the_observation(tmp_path):
    with pytest.raises(InvalidEnvOutput, match=r"^The action mask is all false"):
        toys.train(tmp_path, "a2c", LateEmptyMask)


def test_an_error_in_a_graph_is_reported_and_the_run_is_saved(tmp_path):
    with pytest.raises(noisyrl.RunError, match="the policy and environment raised IndexError: index 30"):
        toys.train(tmp_path, "a2c", LateIndexError, train__engine="traced")
    assert load_checkpoint_part(tmp_path / "run")["step"] > 0


@pytest.mark.parametrize("network", ["q", "toy_batch_norm"])
def test_a_diverged_update_is_named_and_not_applied(network, tmp_path):
    settings = {"components__network": network, "components__replay": "prioritised"}
    with pytest.raises(noisyrl.RunError, match="loss of update 9 is inf"):
        toys.train(tmp_path / "failed", "fused_test_diverging_dqn", Clock, **settings)
    before = toys.train(
        tmp_path, "fused_test_diverging_dqn", Clock, train__total_steps=96, train__schedule_steps=192, **settings
    )
    weights = [load_checkpoint_part(run)["network"] for run in (tmp_path / "failed" / "run", before)]
    for name in (name for name in weights[0] if "standardise" not in name):
        np.testing.assert_equal(weights[0][name], weights[1][name])


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("dqn", {"components__replay": "fused_test_numpy"}, "components.replay=fused_test_numpy"),
        ("a2c", {"components__policy": "fused_test_numpy"}, "components.policy=fused_test_numpy"),
        ("dqn", {"env__frame_stack": 2}, "env.frame_stack"),
    ],
)
def test_a_component_that_cannot_be_fused_is_named(algorithm, settings, cause, tmp_path, caplog):
    with pytest.raises(noisyrl.UsageError, match=cause):
        toys.train(tmp_path, algorithm, Clock, train__iteration="fused", **settings)
    with caplog.at_level(logging.INFO):
        assert not is_fused(toys.train(tmp_path, algorithm, Clock, **settings))
    assert cause in caplog.text


def test_a_gymnasium_environment_cannot_be_fused(tmp_path):
    with pytest.raises(noisyrl.UsageError, match="CartPole-v1 is not a TensorEnv"):
        toys.train(tmp_path, "dqn", "CartPole-v1", train__iteration="fused")


def test_a_subclass_that_changes_nothing_gives_the_same_run(tmp_path):
    runs = [
        toys.train(tmp_path / name, "dqn", Clock, components__replay=name) for name in ("uniform", "fused_test_empty")
    ]
    assert_same_run(*runs, checkpoints=["last"], tables=["episodes", "metrics"])


def test_another_run_can_start_from_a_fused_replay(tmp_path):
    first = toys.train(tmp_path / "first", "dqn", Clock)
    settings = {"train__init_from": str(first.path), "train__init_replay": True, "train__total_steps": 16}
    second = toys.train(tmp_path / "second", "dqn", Clock, **settings)
    assert load_checkpoint_part(second, part="replay")["storage"]["steps"] == 192 + 16


def test_a_worker_continues_the_episodes_and_replay_of_a_fused_run(tmp_path):
    run = toys.train(tmp_path, "dqn", CARTPOLE, train__total_steps=96)
    noisyrl.resume(run.path, {"train.total_steps": 192, "runtime.workers": 1}, progress=False)
    assert load_checkpoint_part(run, part="replay")["storage"]["steps"] == 192
    episodes = pd.read_csv(run.path / "episodes.csv")
    assert (episodes.groupby("env")["length"].cumsum() * 4 == episodes["step"]).all()
