"""Training on Ray workers, without worker failures."""

import signal
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import reporting
import toys
from simulators import make_simulator_overrides, read_events
from tiny_runs import WALK_SETTINGS, assert_same_run, load_checkpoint_part, resume, train

import noisyrl
from noisyrl.framework.networks.weights import Weights
from noisyrl.framework.runtimes.actors import ActorRuntime
from noisyrl.framework.training.events import Evaluated
from noisyrl.framework.training.updater import Updater

pytestmark = pytest.mark.usefixtures("ray", "no_curves")

SYNC = {"runtime.workers": 2, "runtime.mode": "sync"}
ASYNC = {"runtime.workers": 2, "runtime.mode": "async"}


@pytest.fixture
def results(monkeypatch):
    """Records each result that the learner consumes, with the learner's update count at that time."""
    records, add_fragment = [], Updater.add_fragment

    def spy(updater, fragment, gradients, *arguments):
        records.append((replace(fragment), gradients, updater.learner.update_count))
        add_fragment(updater, fragment, gradients, *arguments)

    monkeypatch.setattr(Updater, "add_fragment", spy)
    return records


@pytest.mark.parametrize("algorithm", ["noisy_dueling_dqn", pytest.param("noisy_a3c", marks=pytest.mark.slow)])
def test_a_sync_run_is_reproducible_across_an_interruption(tmp_path, hooks, algorithm):
    overrides = SYNC | WALK_SETTINGS | {"recorders": ["hooked"], "train.seed": 5}
    uninterrupted = train(tmp_path / "uninterrupted", overrides, algorithm)

    def interrupt(event):
        if isinstance(event, Evaluated):
            signal.raise_signal(signal.SIGINT)

    hooks["event"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "interrupted", overrides, algorithm)
    hooks.clear()
    assert 0 < load_checkpoint_part(tmp_path / "interrupted")["step"] < 240
    assert_same_run(uninterrupted, resume(tmp_path / "interrupted"))


@pytest.mark.parametrize(
    ("algorithm", "mode", "workers"),
    [pytest.param("dqn", "sync", 4, marks=pytest.mark.slow), ("dueling_dqn", "async", 2)],
)
def test_workers_change_neither_the_steps_nor_the_updates(tmp_path, ray, monkeypatch, algorithm, mode, workers):
    """Four workers are more than this Ray has CPUs."""
    target_updates = []
    monkeypatch.setattr(Weights, "soft_update", lambda *_: target_updates.append(None))
    overrides = {"runtime.workers": workers, "runtime.mode": mode, "train.total_steps": 1000, "algo.epsilon_spread": 7}
    run = train(tmp_path, overrides | {"algo.target_sync_updates": 5}, algorithm)
    assert (run.summary["steps"], run.summary["updates"], len(target_updates)) == (
        1000,
        (1000 - 60) // 8,
        (1000 - 60) // 40,
    )
    assert run.evals["step"].is_monotonic_increasing
    assert run.evals["step"].iloc[-1] == 1000
    assert 0 < run.summary["collect_seconds"] < run.summary["worker_seconds"]
    assert run.summary["wait_seconds"] + run.summary["learn_seconds"] == pytest.approx(
        run.summary["train_seconds"], abs=0.01
    )
    assert "Workers were busy" in run.describe()
    assert ray.is_initialized()


def test_one_worker_matches_a_local_run_in_buffers_and_columns_even_on_a_full_cluster(tmp_path, ray):
    overrides = {"plugins": [reporting.__file__, toys.__file__], "env.id": "reporting:Reporter"}
    overrides |= {"components.network": "toy_batch_norm", "env.info_keys": ["even", {"key": "cost", "reduce": "sum"}]}
    local = train(tmp_path / "local", overrides)
    busy_actor = ray.remote(num_cpus=2)(type("BusyActor", (), {"ready": lambda self: True})).remote()
    assert ray.get(busy_actor.ready.remote())
    try:
        remote = train(tmp_path / "remote", overrides | {"runtime.workers": 1, "runtime.mode": "sync"})
    finally:
        ray.kill(busy_actor)
    assert_same_run(local, remote, tables=["episodes", "evals"])
    assert remote.episodes["cost"].equals(remote.episodes["length"] / 2)
    changed = [run.curve("noise_changes_action")["value"].tolist() for run in (local, remote)]
    assert changed[0] == changed[1] != [0, 0]


def test_workers_have_distinct_noise_and_seeds_and_weights_are_broadcast_once(tmp_path, ray, monkeypatch):
    states, close = [], ActorRuntime.close
    monkeypatch.setattr(ActorRuntime, "close", lambda self: (states.extend(self.get_collector_states()), close(self)))
    stored_weights, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda weights: stored_weights.append(weights) or put(weights))
    train(
        tmp_path / "run",
        SYNC | make_simulator_overrides(tmp_path) | {"eval.episodes": 0, "algo.normalise_observations": False},
    )
    noise = np.concatenate([start.state["collector"]["policy"]["noise"] for start in states])
    assert len(np.unique(noise, axis=0)) == 4
    assert read_events(tmp_path).query("event == 'reset'")["value"].is_unique
    assert 11 <= len(stored_weights) <= 15  # 15 rounds, of which 11 follow an update
    assert len(set(stored_weights)) == len(stored_weights)


def test_a3c_workers_send_gradients_that_are_applied_as_they_arrive(tmp_path, results):
    run = train(tmp_path, ASYNC | {"train.engine": "traced", "train.total_steps": 800}, "a3c")
    assert all(np.abs(gradients.flat).max() > 0 for _, gradients, _ in results)
    assert [updates for _, _, updates in results] == list(range(100))
    assert max(updates - fragment.version for fragment, _, updates in results) >= 1
    assert run.summary["engine"] == "traced"


@pytest.mark.parametrize("max_lag", [8, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_straggler_blocks_other_workers_only_to_enforce_max_lag(tmp_path, results, max_lag):
    overrides = (
        ASYNC | make_simulator_overrides(tmp_path, faulty_delay=0.1) | {"eval.episodes": 0, "algo.learning_starts": 0}
    )
    run = train(tmp_path / "run", overrides | {"runtime.max_lag": max_lag, "train.total_steps": 320})
    lags = [updates - fragment.version for fragment, _, updates in results]
    assert run.metrics["max_policy_lag"].max() == max(lags)
    assert max(lags) <= 8 if max_lag == 8 else max(lags) > 8


def test_the_best_checkpoint_of_an_async_run_has_the_evaluated_weights(tmp_path, hooks):
    evaluations = []
    hooks["event"] = lambda event: isinstance(event, Evaluated) and evaluations.append(event)
    run = train(
        tmp_path,
        ASYNC | WALK_SETTINGS | {"recorders": ["hooked"], "train.stop_at_return": -1e9, "train.total_steps": 10**6},
    )
    (event,) = evaluations
    assert event.step == load_checkpoint_part(run, "best")["step"] < run.summary["steps"] < 10**6
    np.testing.assert_equal(load_checkpoint_part(run, "best")["network"], event.weights["network"])


def test_instances_have_unique_indices_below_max_instances_and_are_all_closed(tmp_path):
    train(tmp_path / "run", ASYNC | make_simulator_overrides(tmp_path) | {"env.max_instances": 5, "eval.episodes": 4})
    events = read_events(tmp_path)
    assert set(events["index"]) == set(range(5))
    open_counts = events["event"].map({"open": 1, "close": -1, "reset": 0}).cumsum()
    assert (open_counts.max(), open_counts.iloc[-1]) == (5, 0)


def test_a_run_resumes_with_a_different_worker_count(tmp_path, caplog):
    train(tmp_path / "run", make_simulator_overrides(tmp_path) | {"eval.episodes": 0})
    run = resume(tmp_path / "run", ASYNC | {"train.total_steps": 480})
    assert (run.summary["steps"], run.summary["updates"]) == (480, (480 - 60) // 8)
    assert "the number of workers has changed" in caplog.text
    assert read_events(tmp_path).query("event == 'reset' and value != 0")["value"].is_unique


def test_an_environment_from_the_users_script_reaches_the_workers(tmp_path):
    limit = 5
    run = noisyrl.train(
        "a3c",
        SYNC | {"train.total_steps": 256, "train.engine": "eager", "eval.episodes": 0},
        tmp_path,
        env=lambda: gym.make("CartPole-v1", max_episode_steps=limit),
        progress=False,
    )
    assert set(run.episodes["length"]) == {limit}


def test_no_collector_state_is_saved_after_an_error_within_a_round(tmp_path, monkeypatch):
    add_fragment = Updater.add_fragment

    def fail_after_the_first_worker(updater, *arguments):
        add_fragment(updater, *arguments)
        if updater.step_count == 16 + 8:
            raise noisyrl.RunError("the loss is NaN")

    monkeypatch.setattr(Updater, "add_fragment", fail_after_the_first_worker)
    with pytest.raises(noisyrl.RunError):
        train(tmp_path, SYNC)
    assert load_checkpoint_part(tmp_path, part="training")["collectors"] == [[0, None], [1, None]]
