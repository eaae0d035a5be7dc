import copy
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import toys

from noisyrl import UsageError


def gather_first_transition(env, lengths):
    run = toys.build_components("dqn", env, env__num_envs=1, gamma=0.5, n_step=3)
    for length in lengths:
        run.replay.add(run.collector.collect(length, 0, 0))
    return {name: array[0] for name, array in run.replay.storage.gather(np.array([0]), 3).items()}


@pytest.mark.parametrize("lengths", [[2], [6], [1, 1], [1, 5]])
@pytest.mark.parametrize(("terminates", "truncates", "discount"), [(0, 1, 0.25), (1, 0, 0), (1, 1, 0)])
def test_n_step_return_stops_at_the_episode_end(terminates, truncates, discount, lengths):
    transition = gather_first_transition(partial(toys.Counter, 2, terminates, truncates, rewards=[2, 3]), lengths)
    assert (transition["reward"], transition["discount"]) == (3.5, discount)
    assert transition["next_obs/part0"].tolist() == [transition["obs/part0"][0], 2]


def test_sampling_is_uniform_over_complete_frame_stacks():
    overrides = {"buffer_size": 10, "batch_size": 500, "learning_starts": 17, "updates_per_step": 4}
    run = toys.build_components(
        "dqn", partial(toys.Counter, 99), env__num_envs=1, env__frame_stack=3, n_step=2, **overrides
    )
    for _ in range(5):
        run.replay.add(run.collector.collect(4, 0, 0))
    batches = run.replay.sample_batches(12, 0)
    times = np.concatenate([batch["obs/part0"][:, :, 1] for batch in batches]).astype(int)
    assert (np.diff(times) == 1).all()
    assert np.bincount(times[:, -1]) / 6000 == pytest.approx([0] * 12 + [1 / 8] * 8, abs=0.02)
    assert set(batches[0]["discount"].round(2)) == {np.float32(0.81), np.float32(0.9)}


def test_restored_replay_samples_the_same_batches():
    run = toys.build_components(buffer_size=40, n_step=3)
    for _ in range(3):
        toys.collect_batch(run)
    restored = run.blueprint.build("replay")
    restored.load_state_dict(copy.deepcopy(run.replay.state_dict()))
    fragment = run.collector.collect(4, 0, 0)
    for replay in (run.replay, restored):
        replay.add(fragment)
    expected = run.replay.sample_batches(2, 0)
    assert expected
    np.testing.assert_equal(restored.sample_batches(2, 0), expected)


def test_a_million_atari_steps_take_about_7_gb():
    pytest.importorskip("ale_py")
    blueprint, _ = toys.build_blueprint("dqn", "ALE/Pong-v5", buffer_size=10_000, n_step=3)
    assert blueprint.spaces.observations.frame_stack == 4
    tracemalloc.start()
    replay = blueprint.build("replay")
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert replay.storage.capacity == 10_000
    assert 7.0e9 < 100 * allocated < 7.3e9


def test_replay_larger_than_memory_is_rejected_with_its_size(tmp_path):
    with pytest.raises(UsageError, match=r"algo.buffer_size=10000000000000.* needs 400,000.0 GB"):
        toys.train(tmp_path, buffer_size=10**13)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("limit", "expected_gb"), [("2000000000\n", "2.0"), ("max\n", "3.0"), (None, "3.0")])
def test_container_memory_limit_is_applied(limit, expected_gb, tmp_path, monkeypatch):
    if limit:
        (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr("noisyrl.framework.machine._CONTAINER_LIMITS", [tmp_path / "memory.max"])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=3 * 10**9))
    with pytest.raises(UsageError, match=f"needs 4.0 GB, and this machine has {expected_gb} GB"):
        toys.build_components(buffer_size=10**8)


def test_replay_smaller_than_a_rollout_is_rejected():
    with pytest.raises(UsageError, match="buffer_size must be at least 16"):
        toys.build_components(buffer_size=15)
