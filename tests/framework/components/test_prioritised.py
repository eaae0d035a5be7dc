import numpy as np
import pytest
import tiny_runs
import torch
import toys

import noisyrl
from noisyrl.algos.dqn import DQN
from noisyrl.framework.components.sum_tree import SumTree


@pytest.mark.parametrize("size", [1, 17, 2048, 2049, 40_000, 600_000])
def test_sum_tree_matches_a_cumulative_sum_search(size):
    rng, tree, weights = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(3):
        indices = np.unique(rng.integers(size, size=500))
        weights[indices] = rng.integers(size == 1, 5, len(indices))  # integers, so that both sums are exact
        tree.set_weights(indices, weights[indices])
        quantiles = rng.random(1000)
        assert (
            tree.find_indices(quantiles) == weights.cumsum().searchsorted(quantiles * weights.sum(), side="right")
        ).all()
        assert weights[tree.find_indices(np.array([0.0, 1.0]))].all()


def test_priorities_determine_sampling_probabilities_and_importance_weights():
    overrides = {"priority_alpha": 0.5, "priority_beta": 1, "learning_starts": 0, "updates_per_step": 1}
    run = toys.build_components("per_dqn", env__num_envs=1, batch_size=6000, **overrides)
    run.replay.add(run.collector.collect(2, 0, 0))
    first = run.replay.sample_batches(1, 0)[0]
    assert set(first["weight"]) == {1}
    run.replay.update_priorities(first["replay_index"], np.where(first["obs/part0"][:, 1] == 0, 1.0, 4.0))
    second = run.replay.sample_batches(1, 0)[0]
    is_later = second["obs/part0"][:, 1] == 1
    assert is_later.mean() == pytest.approx(2 / 3, abs=0.02)
    assert (second["weight"] == np.where(is_later, 0.5, 1)).all()
    run.replay.add(run.collector.collect(1, 0, 0))
    assert (run.replay.sample_batches(1, 0)[0]["obs/part0"][:, 1] == 2).mean() == pytest.approx(2 / 5, abs=0.02)


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_learner_applies_importance_weights_and_returns_td_errors(engine):
    run = toys.build_components("per_dqn", batch_size=2, td_loss="squared", train__engine=engine)
    toys.set_output(run.network.head, [1.0, 3.0, 0.0])
    fields = {"action": [0, 1], "reward": [3.0, 2.0], "discount": [0.0, 0.0], "weight": [0.5, 1.0]}
    batch = toys.collect_batch(run)
    outputs = run.learner.update(batch | {name: np.array(data, batch[name].dtype) for name, data in fields.items()}, 0)
    assert outputs["priority"].tolist() == [2, 1]
    assert run.learner.pop_metrics()["loss"] == (0.5 * 4 + 1) / 2


@noisyrl.register("algorithm", "toy_mean_loss")
class MeanLoss(DQN):
    def loss(self, online, target, batch):
        return torch.mean(super().loss(online, target, batch)["loss"])


def test_scalar_loss_is_rejected():
    with pytest.raises(noisyrl.UsageError, match="a loss for each row"):
        toys.run_trainer("toy_mean_loss", components__replay="prioritised")


def test_priority_settings_are_rejected_with_a_uniform_replay():
    with pytest.raises(noisyrl.UsageError, match=r"algo\.priority_alpha would be ignored"):
        toys.build_blueprint("dqn", priority_alpha=0.5)


def test_incomplete_frame_stacks_are_never_sampled():
    replay = toys.run_trainer("per_dqn", env__frame_stack=3, buffer_size=50).updater.replay
    assert replay.storage.find_incomplete_stacks(np.arange(50)).any()
    assert not replay.storage.find_incomplete_stacks(replay.sampler.sample_indices(2000)).any()


def test_rainbow_run_resumes_bit_identically(tmp_path, no_curves):
    overrides = tiny_runs.REPLAY_SETTINGS | {"train.schedule_steps": 240}
    uninterrupted = tiny_runs.train(tmp_path / "uninterrupted", overrides, "rainbow")
    interrupted = tiny_runs.train(tmp_path / "interrupted", overrides | {"train.total_steps": 160}, "rainbow")
    tiny_runs.assert_same_run(uninterrupted, tiny_runs.resume(interrupted, {"train.total_steps": 240}))
