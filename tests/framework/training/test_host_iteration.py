"""Fragments of several rollouts, with updates interleaved between the rollouts."""

import numpy as np
import pytest
from tiny_runs import assert_same_run, have_same_weights, load_checkpoint_part, resume, train

import noisyrl
from noisyrl.framework import registry
from noisyrl.framework.components.collector import Collector
from noisyrl.framework.components.gradient_learner import GradientLearner
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.training.iterations import host

pytestmark = pytest.mark.usefixtures("no_curves")

PREFETCH = {"algo.draw_ahead": 0.5, "algo.rollout_steps": 1, "train.log_every_steps": 120, "train.engine": "traced"}
VARIANTS = {
    "noise": ("noisy_dqn", {"algo.noise_hold": "update", "algo.updates_per_step": 0.3}),
    "stacks": ("dqn", {"env.frame_stack": 2, "algo.n_step": 3, "algo.updates_per_step": 1, "algo.buffer_size": 70}),
}


@pytest.fixture
def fragment_lengths(monkeypatch):
    recorded, begin = [], Collector.begin_fragment
    monkeypatch.setattr(Collector, "begin_fragment", lambda self, *args: recorded.append(args[0]) or begin(self, *args))
    monkeypatch.setattr(host, "_MAX_FRAGMENT_SECONDS", 1000)
    return recorded


@pytest.mark.parametrize("variant", VARIANTS)
def test_fragment_length_does_not_change_results(tmp_path, monkeypatch, fragment_lengths, variant):
    algorithm, overrides = VARIANTS[variant]
    long = train(tmp_path / "long", PREFETCH | overrides, algorithm)
    assert max(fragment_lengths) > 10
    fragment_lengths.clear()
    monkeypatch.setattr(host, "_MAX_FRAGMENT_SECONDS", 0)
    short = train(tmp_path / "short", PREFETCH | overrides, algorithm)
    assert set(fragment_lengths) == {1}
    assert_same_run(long, short)
    assert long.evals["step"].tolist() == [80, 160, 240]


def test_all_due_updates_run_before_the_next_action(tmp_path, monkeypatch, fragment_lengths):
    calls, act, update = [], Policy.act, GradientLearner.update
    monkeypatch.setattr(Policy, "act", lambda *args: calls.append("a") or act(*args))
    monkeypatch.setattr(GradientLearner, "update", lambda *args: calls.append("u") or update(*args))
    train(tmp_path, PREFETCH | {"algo.updates_per_step": 1, "eval.episodes": 0})
    assert max(fragment_lengths) > 10
    assert "".join(calls) == "a" * 30 + "auu" * 90


def test_prefetched_batches_are_checkpointed(tmp_path):
    overrides = PREFETCH | {"train.schedule_steps": 240, "eval.every_steps": 120}
    first = train(tmp_path / "resumed", overrides | {"train.total_steps": 120})
    assert load_checkpoint_part(first, part="replay")["prefetched_batches"]
    assert_same_run(resume(first, {"train.total_steps": 240}), train(tmp_path / "uninterrupted", overrides))


def test_without_prefetch_each_fragment_is_one_rollout(tmp_path, fragment_lengths):
    without_prefetch = train(tmp_path / "no_prefetch", PREFETCH | {"algo.draw_ahead": 0})
    assert set(fragment_lengths) == {1}
    assert not have_same_weights(
        load_checkpoint_part(without_prefetch), load_checkpoint_part(train(tmp_path / "prefetch", PREFETCH))
    )


def register_subclass(kind, parent_name, name, **members):
    noisyrl.register(kind, name)(
        type(name, (registry.find_component(kind, parent_name),), members | {"__module__": __name__})
    )
    return {f"components.{kind}": name}


@pytest.mark.parametrize(
    ("kind", "parent_name"),
    [
        ("network", "q"),
        ("policy", "greedy"),
        ("collector", "batched"),
        ("replay", "uniform"),
        ("learner", "gradient"),
        ("tester", "episodic"),
    ],
)
def test_empty_subclass_has_the_results_and_fragments_of_its_parent(tmp_path, fragment_lengths, kind, parent_name):
    parent_run = train(tmp_path / "parent", PREFETCH)
    parent_lengths = fragment_lengths.copy()
    fragment_lengths.clear()
    overrides = register_subclass(kind, parent_name, f"empty_{kind}")
    assert_same_run(parent_run, train(tmp_path / "subclass", PREFETCH | overrides))
    assert fragment_lengths == parent_lengths


def test_empty_subclass_of_the_prioritised_replay_takes_its_settings(tmp_path):
    overrides = {"algo.priority_alpha": 0.9}
    subclass = register_subclass("replay", "prioritised", "empty_prioritised")
    assert_same_run(train(tmp_path / "a", overrides, "per_dqn"), train(tmp_path / "b", overrides | subclass, "per_dqn"))


def test_override_of_collect_sees_every_step(tmp_path):
    lengths = []

    def collect(self, length, step, version):
        lengths.append(length)
        return Collector.collect(self, length, step, version)

    overrides = register_subclass("collector", "batched", "counting", collect=collect)
    assert_same_run(train(tmp_path / "subclass", PREFETCH | overrides), train(tmp_path / "parent", PREFETCH))
    assert lengths == [1] * 120


def test_replay_takes_a_custom_sampler(tmp_path, monkeypatch):
    class OldestSampler(noisyrl.UniformSampler):
        def sample_candidates(self, shape):
            return np.zeros(shape, int)

    distinct_counts, update = [], GradientLearner.update

    def record_batch(learner, batch, progress):
        distinct_counts.append(len(np.unique(batch["obs/part0"], axis=0)))
        return update(learner, batch, progress)

    monkeypatch.setattr(GradientLearner, "update", record_batch)
    train(tmp_path, PREFETCH | register_subclass("replay", "uniform", "oldest", sampler_class=OldestSampler))
    assert set(distinct_counts) == {1}


def test_replay_can_disable_prefetching(tmp_path, fragment_lengths):
    overrides = register_subclass("replay", "uniform", "newest_steps", supports_prefetch=False)
    run = train(tmp_path / "subclass", PREFETCH | overrides)
    assert set(fragment_lengths) == {1}
    assert_same_run(run, train(tmp_path / "parent", PREFETCH | {"algo.draw_ahead": 0}))


@pytest.mark.parametrize(
    ("kind", "parent_name", "old_name", "new_name"),
    [("policy", "greedy", "begin_episodes", "reset_memory"), ("replay", "uniform", "due_batches", "sample_batches")],
)
def test_override_of_a_renamed_hook_is_rejected(tmp_path, kind, parent_name, old_name, new_name):
    overrides = register_subclass(kind, parent_name, f"outdated_{kind}", **{old_name: lambda self, *arguments: None})
    with pytest.raises(noisyrl.UsageError, match=f"defines {old_name}.*Define {new_name} instead"):
        train(tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()
