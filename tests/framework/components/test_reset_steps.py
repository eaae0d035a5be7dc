"""Nothing learns from the reset steps of next-step autoreset, and no statistic includes them."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import toys
from vector_toys import MODES, Clocks, compute_length, make_six_clocks

import noisyrl
from noisyrl import UsageError
from noisyrl.framework.components.normaliser import Normaliser
from noisyrl.framework.components.reward_scaler import RewardScaler
from noisyrl.framework.components.rollout import convert_to_batch, replace_reset_steps
from noisyrl.framework.data import Fragment
from noisyrl.framework.launch.validation import validate_components


def assert_real_transitions(batch, n_step=1):
    before, after = (batch[key].reshape(batch["reward"].size, -1, 2) for key in ("obs/part0", "next_obs/part0"))
    assert (before[..., 0] == after[..., :1, 0]).all()  # every frame is from one episode
    (episode_ids, times), next_times = before[:, -1].T, after[:, -1, 1]
    lengths = compute_length(episode_ids)
    assert ((times < next_times) & (next_times <= np.minimum(times + n_step, lengths))).all()
    expected = sum(0.9**offset * (times + offset + 1) * (times + offset < next_times) for offset in range(n_step))
    np.testing.assert_allclose(batch["reward"].ravel(), expected, rtol=1e-6)
    is_terminal = (next_times == lengths) & (episode_ids % 2 == 0)
    np.testing.assert_allclose(batch["discount"].ravel(), ~is_terminal * 0.9 ** (next_times - times), rtol=1e-6)


@pytest.mark.parametrize(("algorithm", "frame_stack", "n_step"), [("dqn", 1, 1), ("dqn", 3, 3), ("per_dqn", 1, 2)])
def test_replay_returns_only_real_transitions_also_after_loading(algorithm, frame_stack, n_step):
    settings = {"env__frame_stack": frame_stack, "n_step": n_step, "buffer_size": 90, "batch_size": 64}
    run = toys.build_components(algorithm, Clocks, train__engine="eager", **settings)
    for length in [1, 4, 2, 7] * 4:
        run.replay.add(run.collector.collect(length, 0, 0))
        assert_real_transitions(run.replay.sample_batches(1, 0)[0], n_step)
    loaded = run.blueprint.build("replay")
    loaded.load_state_dict(run.replay.state_dict(), continues=False)
    assert_real_transitions(loaded.sample_batches(1, 0)[0], n_step)


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_rollout_replaces_reset_steps_within_their_environment(frame_stack):
    run = toys.build_components("ppo", Clocks, train__engine="eager", env__frame_stack=frame_stack)
    replaced_count = 0
    for version in range(8):
        run.replay.add(fragment := run.collector.collect(4, 0, version))
        (batch,), original = run.replay.sample_batches(1, 0), convert_to_batch(fragment, 0.9)
        assert_real_transitions(batch)
        for name, array in original.items():
            np.testing.assert_array_equal(batch[name][fragment.is_valid], array[fragment.is_valid])
        for time, index in np.argwhere(~fragment.is_valid):
            replaced_count += 1
            assert batch["ended"][time, index]
            names = "obs/part0", "action", "log_prob"
            assert any(
                all(np.array_equal(batch[name][time, index], original[name][source, index]) for name in names)
                for source in np.flatnonzero(fragment.is_valid[:, index])
            )
    assert replaced_count > 10


def make_fragment(rewards, terminated, truncated, is_valid=None):
    return Fragment({}, rewards, rewards, terminated, truncated, {}, tuple(range(rewards.shape[1])), is_valid=is_valid)


def test_replacements_are_uniform_and_come_from_another_environment_only_if_necessary():
    is_valid = np.array([[1, 0], [0, 0], [1, 0], [1, 0]], bool)
    fragment = make_fragment(np.arange(8.0).reshape(4, 2), ~is_valid, ~is_valid, is_valid)
    batch = {"reward": fragment.rewards}
    rewards = np.array([replace_reset_steps(batch, replace(fragment, version=n), 0)["reward"] for n in range(300)])
    values, counts = np.unique(rewards[:, 1, 0], return_counts=True)
    assert values.tolist() == np.unique(rewards[:, :, 1]).tolist() == [0, 4, 6]
    assert counts.min() > 70


@pytest.mark.parametrize("is_truncated", [False, True])
def test_reward_scale_is_that_of_the_valid_steps(is_truncated):
    def compute_scale(has_reset_steps):
        phase = np.arange(3000)[:, None] % (2 + has_reset_steps)
        rewards, has_ended = np.float32([0.01, 0.02, 0])[phase], phase == 1
        flags = has_ended & (not is_truncated), (has_ended & is_truncated) | (phase == 2)
        scaler = RewardScaler(0.9, 10)
        scaler.add_fragment(make_fragment(rewards, *flags, phase < 2 if has_reset_steps else None))
        return scaler.get_scale()

    assert compute_scale(True) == pytest.approx(compute_scale(False), rel=0.01)
    assert compute_scale(True) > 1  # a third of zeros would count as sparse, which limits the scale to 1


def test_observation_statistics_exclude_final_observations():
    run = toys.build_components("a2c", Clocks, train__engine="eager")
    fragment = run.collector.collect(40, 0, 0)
    Normaliser(run.network, run.blueprint.algorithm.settings).update_statistics(fragment)
    episode_ids, times = fragment.observations["part0"][:-1].reshape(-1, 2).T
    (mean,) = [buffer for name, buffer in run.network.named_buffers() if name.endswith(".mean")]
    assert mean[1].item() == pytest.approx(times[times < compute_length(episode_ids)].mean())


@noisyrl.register("explorer", "toy_step_checker")
class StepChecker(noisyrl.Explorer):
    def bonus(self, step, memory):
        return step.reward * 0 + 1

    def loss(self, batch):
        assert (batch.next_obs["part0"][..., 1] == batch.obs["part0"][..., 1] + 1).all()


def test_explorer_neither_learns_from_reset_steps_nor_rewards_them():
    settings = {"explorer__name": "toy_step_checker", "train__engine": "eager", "env__num_envs": 2, "rollout_steps": 1}
    updater = toys.run_trainer("dqn", Clocks, train__log_every_steps=10**6, **settings).updater
    run = toys.build_components("dqn", Clocks, **settings)
    fragment = run.collector.collect(20, 0, 0)
    fragment.raw_rewards, fragment.rewards = fragment.rewards, fragment.rewards + fragment.is_valid
    updater.exploration.learn(fragment, 0)
    assert updater.exploration.pop_metrics()["explorer/bonus"] == 1


def test_combinations_that_would_learn_from_reset_steps_are_rejected():
    with pytest.raises(UsageError, match=r"algo\.rollout_steps must be at least 2"):
        toys.build_components("a2c", Clocks, rollout_steps=1)
    with pytest.raises(UsageError, match=r"algo\.buffer_size must be at least 8"):
        toys.build_components("dqn", Clocks, rollout_steps=1, buffer_size=4, batch_size=2, learning_starts=2)
    blueprint, _ = toys.build_blueprint("dqn", Clocks)
    blueprint.components["replay"] = type("OwnReplay", (), {"is_on_policy": False})
    with pytest.raises(UsageError, match="would learn from its reset steps"):
        validate_components(blueprint)


def evaluate_policy(creator, episodes, **settings):
    blueprint, factory = toys.build_blueprint("dqn", creator, train__engine="eager", **settings)
    with closing(blueprint.build("tester", factory, blueprint.build_network(), episodes)) as tester:
        scores = [tester.evaluate(np.random.SeedSequence(seed)) for seed in (0, 1, 0)]
    assert scores[0] == scores[2]
    assert len(scores[0].returns) == episodes
    assert scores[0].returns == [length * (length + 1) / 2 for length in scores[0].lengths]
    return scores[0]


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_caps_endless_episodes_even_without_partial_resets(mode):
    score = evaluate_policy(Clocks, 60, env__kwargs={"mode": mode, "is_endless": True}, eval__max_episode_steps=8)
    assert set(score.lengths) == {1, 2, 3, 4, 5, 8}
    assert 10 < score.capped < 30


@pytest.mark.parametrize("episodes", [2, 20])
def test_evaluation_adapts_to_a_fixed_size(episodes):
    evaluate_policy(make_six_clocks, episodes)
