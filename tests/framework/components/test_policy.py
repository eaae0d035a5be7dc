import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import toys

import noisyrl
from noisyrl.framework.components.policies import GreedyPolicy


@noisyrl.register("policy", "q_recording")
class QRecordingPolicy(GreedyPolicy):
    def choose(self, observation):
        return super().choose(observation)[0], {"q": self.network(observation)}


def build_noisy_components(**overrides):
    return toys.build_components("noisy_dqn", toys.Constant, components__policy="q_recording", **overrides)


def get_q_values(policy, env_count, is_first=None):
    return policy.act({"part0": np.tile(np.float32([1, -1]), (env_count, 1))}, is_first)[1]["q"]


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize(
    ("hold", "resample_steps"),
    [("step", list(range(1, 12))), ("episode", [5, 10]), ("rollout", [4, 8]), ("update", [8])],
)
def test_q_values_change_exactly_when_noise_is_resampled(hold, resample_steps, engine):
    run = build_noisy_components(noise_hold=hold, train__engine=engine)
    fragments = [run.collector.collect(4, 0, version) for version in (0, 0, 1)]
    q = np.concatenate([fragment.extras["q"] for fragment in fragments])
    for env_index in range(4):
        assert [time for time in range(1, 12) if (q[time, env_index] != q[time - 1, env_index]).any()] == resample_steps
    without_noise = run.network.eval()({"part0": torch.tensor([1.0, -1.0])}).numpy(force=True)
    assert (np.abs(q - without_noise).max(-1) > 1e-3).all()
    assert (np.concatenate([fragment.actions for fragment in fragments]) == q.argmax(-1)).all()


def test_episode_start_resamples_noise_only_for_that_environment():
    policy = build_noisy_components(noise_hold="episode").collector.policy
    first, second = get_q_values(policy, 4, np.ones(4, bool)), get_q_values(policy, 4, np.arange(4) == 2)
    assert (first != second).any(-1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("hold", ["step", "episode"])
def test_noise_differs_across_environments_and_collectors(hold):
    run = build_noisy_components(env__num_envs=16, noise_hold=hold)
    collectors = [run.collector, run.blueprint.build("collector", run.factory, run.network, 1)]
    q = np.concatenate([collector.collect(1, 0, 0).extras["q"][0] for collector in collectors])
    assert len(np.unique(q, axis=0)) == 32


@pytest.mark.parametrize("noise", [False, True])
def test_evaluation_uses_mean_weights_unless_eval_noise_is_set(noise):
    run = build_noisy_components(eval__noise=noise, noise_hold="update")
    policy = run.blueprint.build("policy", run.network, 2, run.blueprint.seed("test"), exploring=False)
    without_noise = run.network.eval()({"part0": torch.tensor([1.0, -1.0])}).numpy(force=True)
    assert np.allclose(get_q_values(policy, 2, np.ones(2, bool)), without_noise, atol=1e-5) != noise


def test_policy_uses_the_latest_learner_weights():
    run = toys.build_components("dqn", epsilon_start=0, epsilon_end=0)
    for greedy in range(3):
        toys.set_output(run.network.head, np.eye(3)[greedy])
        assert (run.collector.collect(2, 0, 0).actions == greedy).all()


def measure_action_frequencies(policy, step=0, mask=None):
    observations = {"part0": np.zeros((2000, 2), np.float32), "action_mask": np.tile(mask or [1, 1, 1], (2000, 1))}
    policy.begin_rollout(step, 0)
    actions = np.concatenate([policy.act(observations)[0] for _ in range(4)])
    return np.bincount(actions, minlength=3) / len(actions)


def build_wide_policy(run, exploring=True):
    return run.blueprint.build("policy", run.network, 2000, run.blueprint.seed("test"), exploring=exploring)


def test_epsilon_decays_and_random_actions_respect_the_mask():
    schedule = {"epsilon_start": 0.9, "epsilon_end": 0.3, "epsilon_fraction": 0.5, "train__total_steps": 1000}
    run = toys.build_components("dqn", toys.Masked, **schedule)
    toys.set_output(run.network.head, [0.0, 2.0, 1.0])
    policy = build_wide_policy(run)
    for step, random_probability in [(0, 0.3), (250, 0.2), (500, 0.1), (2000, 0.1)]:
        assert measure_action_frequencies(policy, step) == pytest.approx(
            [random_probability, 1 - 2 * random_probability, random_probability], abs=0.02
        )
    assert measure_action_frequencies(policy, 0, [1, 0, 1]) == pytest.approx([0.45, 0, 0.55], abs=0.02)
    assert measure_action_frequencies(build_wide_policy(run, exploring=False), 0, [1, 0, 1]).tolist() == [0, 0, 1]


def test_the_categorical_policy_samples_the_softmax_and_evaluates_its_mode():
    run = toys.build_components("a3c", toys.Masked)
    toys.set_output(run.network.logits, [0.0, math.log(6), math.log(3)])
    assert measure_action_frequencies(build_wide_policy(run)) == pytest.approx([0.1, 0.6, 0.3], abs=0.02)
    assert measure_action_frequencies(build_wide_policy(run), mask=[1, 0, 1]) == pytest.approx(
        [0.25, 0, 0.75], abs=0.02
    )
    assert measure_action_frequencies(build_wide_policy(run, exploring=False)).tolist() == [0, 1, 0]


def test_noise_is_resampled_after_noise_hold_steps():
    policy = build_noisy_components(noise_hold="episode", noise_hold_steps=3).collector.policy
    q = [get_q_values(policy, 4, np.full(4, time == 0)) for time in range(7)]
    assert [time for time in range(1, 7) if (q[time] != q[time - 1]).all()] == [2, 5]


def test_epsilon_spread_assigns_a_distinct_epsilon_to_each_environment():
    spread = {"epsilon_start": 0.5, "epsilon_end": 0.5, "epsilon_spread": 3, "env__num_envs": 2, "runtime__workers": 2}
    run = toys.build_components("dqn", toys.Constant, **spread)
    greedy = run.network({"part0": torch.tensor([1.0, -1.0])})
    non_greedy_rates = []
    for worker_index in (0, 1):
        collector = replace(run.blueprint, worker_index=worker_index).build(
            "collector", run.factory, run.network, worker_index
        )
        non_greedy_rates += list((collector.collect(3000, 0, 0).actions != int(greedy.argmax())).mean(0))
    np.testing.assert_allclose(
        non_greedy_rates, np.array([0.5, 0.25, 0.125, 0.0625]) * (1 - 1 / len(greedy)), atol=0.025
    )


@pytest.mark.parametrize("floor", [0.0, 1.0])
def test_noise_floor_applies_to_collection_but_not_to_learning(floor):
    run = build_noisy_components(noise_hold="step", noise_floor=floor)
    initial_q = get_q_values(build_noisy_components(noise_hold="step", noise_floor=0).collector.policy, 4)
    for name, parameter in run.network.named_parameters():
        if name.endswith("sigma"):
            parameter.data.zero_()
    run.network.resample_noise()
    learner_q = run.network({"part0": torch.tensor([[1.0, -1.0]] * 4)}).numpy(force=True)
    assert np.abs(initial_q - learner_q).max() > 0.01
    np.testing.assert_allclose(get_q_values(run.collector.policy, 4), initial_q if floor else learner_q, atol=1e-5)


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_a_later_step_does_not_overwrite_returned_actions(engine):
    @noisyrl.register("policy", "identity")
    class IdentityPolicy(GreedyPolicy):
        def choose(self, observation):
            return observation["part0"][:, 0].long(), {}

    run = toys.build_components(
        "dqn", toys.Constant, components__policy="identity", train__engine=engine, env__num_envs=2
    )
    policy = run.collector.policy
    first, _ = policy.act({"part0": np.float32([[1, 0], [0, 0]])}, np.ones(2, bool))
    second, _ = policy.act({"part0": np.float32([[0, 0], [1, 0]])})
    assert (first.tolist(), second.tolist()) == ([1, 0], [0, 1])


@pytest.mark.parametrize(
    ("actions", "description"),
    [(torch.zeros(1).long(), r"\[1\] and torch.int64"), (torch.zeros(2), r"\[2\] and torch.float32")],
)
def test_actions_with_wrong_shape_or_dtype_are_rejected(actions, description):
    policy = toys.build_components("dqn", toys.Constant, env__num_envs=2).collector.policy
    policy.choose = lambda observation: (actions, {})
    with pytest.raises(noisyrl.UsageError, match=rf"choose returned actions of shape {description}; expected \[2\]"):
        policy.act({"part0": np.zeros((2, 2), np.float32)}, np.ones(2, bool))
