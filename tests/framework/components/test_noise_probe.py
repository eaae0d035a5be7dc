import random

import numpy as np
import pytest
import tiny_runs
import torch
import toys
import user_noise_layers  # noqa: F401 (registers the networks with user-defined layers)

from noisyrl.framework.components.noise_probe import NOISE_PROBE_METRIC, NoiseProbe, create_noise_probe
from noisyrl.framework.components.policies import GreedyPolicy
from noisyrl.framework.networks.noisy_linear import NoisyLinear

pytestmark = pytest.mark.usefixtures("no_curves")


def measure_change_rates(run, measurement_count=1):
    """Returns the probe's measurements on the same observations, each with newly sampled noise."""
    probe, fragment = create_noise_probe(run.blueprint, run.network), run.collector.collect(8, 0, 0)
    values = []
    for step in range(10**6, (measurement_count + 1) * 10**6, 10**6):
        probe.observe(fragment, step)
        values.append(probe.pop_metrics(step)[NOISE_PROBE_METRIC])
    return values


def build_with_noisy_head(algorithm, means, sigmas, **overrides):
    """Returns the components of an agent whose action scores are `means + sigmas * N(0, 1)`."""
    zero_floor = {"noise_floor": 0.0} if algorithm == "noisy_dqn" else {}
    run = toys.build_components(algorithm, noise="independent", train__engine="eager", **zero_floor | overrides)
    with torch.no_grad():
        for layer in run.network.modules():
            if isinstance(layer, NoisyLinear):
                for parameter in layer.parameters():
                    parameter.zero_()
                if layer.out_features == len(means):
                    layer.bias_mu.copy_(torch.tensor(means))
                    layer.bias_sigma.copy_(torch.tensor(sigmas))
    return run


@pytest.mark.parametrize("algorithm", ["noisy_dqn", "noisy_a3c"])
def test_action_gap_of_one_sigma_gives_a_change_rate_of_16_percent(algorithm):
    assert np.mean(
        measure_change_rates(build_with_noisy_head(algorithm, [1.0, 0.0, -9.0], [1.0, 0.0, 0.0]), 100)
    ) == pytest.approx(0.159, abs=0.03)
    assert measure_change_rates(build_with_noisy_head(algorithm, [0.1, 0.0, 0.0], [0.0, 0.0, 0.0]), 3) == [0, 0, 0]


def test_probe_applies_noise_floor():
    assert (
        max(
            measure_change_rates(
                build_with_noisy_head("noisy_dqn", [0.01, 0.0, 0.0], [0.0, 0.0, 0.0], noise_floor=1.0), 3
            )
        )
        > 0
    )


def test_noise_cannot_select_a_masked_action():
    class SingleActionEnv(toys.Counter):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": [False, True, False]}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [False, True, False]}

    assert measure_change_rates(build_with_noisy_head("noisy_dqn", [0.0] * 3, [1.0] * 3, env=SingleActionEnv), 3) == [
        0,
        0,
        0,
    ]


def test_policy_randomness_and_memory_do_not_count_as_changes():
    class StatefulRandomPolicy(GreedyPolicy):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.memory["call_count"] = torch.zeros((), dtype=torch.int64)

        def choose(self, observation):
            action, extras = super().choose(observation)
            random.random()
            return (action + self.memory["call_count"].add_(1) + torch.randint(3, action.shape)) % 3, extras

    run = build_with_noisy_head("noisy_dqn", [1.0, 0.0, 0.0], [0.0] * 3)
    run.blueprint.components["policy"] = StatefulRandomPolicy
    probe, fragment = NoiseProbe(run.blueprint, run.network), run.collector.collect(8, 0, 0)
    before = random.getstate(), torch.get_rng_state().tolist()
    probe.observe(fragment, 10**6)
    assert probe.pop_metrics(10**6) == {NOISE_PROBE_METRIC: 0}
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_probe_receives_the_same_frame_stacks_as_each_collector_policy(monkeypatch):
    run = toys.build_components("noisy_dqn", "CartPole-v1", env__frame_stack=3, env__num_envs=2, train__engine="eager")
    collectors, acted_on = [run.collector, run.blueprint.build("collector", run.factory, run.network, 1)], set()
    probe, choose = NoiseProbe(run.blueprint, run.network), GreedyPolicy.choose

    def record_and_choose(policy, observation):
        (acted_on if policy.exploring else probed).update(row.numpy().tobytes() for row in observation["part0"])
        return choose(policy, observation)

    probed = set()
    monkeypatch.setattr(GreedyPolicy, "choose", record_and_choose)
    fragments = [collector.collect(2, 0, 0) for _ in range(18) for collector in collectors][4:]
    assert any(fragment.final_observations for fragment in fragments)
    for fragment in fragments:
        probe.observe(fragment, 10**6)
    probe.pop_metrics(10**6)
    assert len(probed) == 4 * 30  # the first two steps of each environment have incomplete stacks
    assert probed < acted_on


@pytest.mark.parametrize(
    "overrides",
    [{"env.frame_stack": 2}, {"components.network": "q_FromNumPy", "eval.noise": True}],
)
def test_probe_does_not_affect_training_and_resumes_exactly(tmp_path, monkeypatch, overrides):
    overrides |= {"train.schedule_steps": 240}
    uninterrupted = tiny_runs.train(tmp_path / "uninterrupted", overrides)
    assert uninterrupted.curve(NOISE_PROBE_METRIC)["step"].tolist() == [40, 200]
    assert 0 < uninterrupted.curve(NOISE_PROBE_METRIC)["value"].max() < 1
    interrupted = tiny_runs.train(tmp_path / "interrupted", overrides | {"train.total_steps": 160})
    tiny_runs.assert_same_run(uninterrupted, tiny_runs.resume(interrupted, {"train.total_steps": 240}))
    monkeypatch.setattr("noisyrl.framework.training.updater.create_noise_probe", lambda *_: None)
    without_probe = tiny_runs.train(tmp_path / "without", overrides)
    tiny_runs.assert_same_run(uninterrupted, without_probe, tables=["episodes", "evals"])


@pytest.mark.parametrize(("algorithm", "env"), [("dqn", toys.Counter), ("noisy_a3c", toys.ContinuousBandit)])
def test_no_probe_is_created_without_noise_or_for_continuous_actions(algorithm, env):
    blueprint, _ = toys.build_blueprint(algorithm, env)
    assert create_noise_probe(blueprint, blueprint.build_network()) is None
