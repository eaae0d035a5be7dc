from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from noisyrl.envs.observations import ObservationCodec, list_leaves
from noisyrl.framework.components.fused.buffers import (
    RING,
    DeviceReplay,
    PrioritisedDeviceReplay,
    iterate_stored_fragments,
)
from noisyrl.framework.components.fused.storage import DeviceStorage
from noisyrl.framework.components.fused.sum_tree import TensorSumTree
from noisyrl.framework.components.storage import HostStorage
from noisyrl.framework.config.algo import ReplaySettings
from noisyrl.framework.runs.tree_file import read_tree, write_tree

CPU = torch.device("cpu")


def make_row(observation, reward, next_observation, terminated=False, truncated=False):
    values = {"obs/part0": observation, "next_obs/part0": next_observation, "reward": reward}
    row = {name: torch.tensor(value, dtype=torch.float32).reshape(-1) for name, value in values.items()}
    flags = {"terminated": terminated, "truncated": truncated}
    row |= {name: torch.tensor(flag).expand(len(row["reward"])) for name, flag in flags.items()}
    return row | {"action": row["obs/part0"].long()}


def fill_storage(storage, rows, add=None):
    storage.allocate(rows[0])
    for row in rows:
        (add or storage.append)(row)
    return storage


def make_random_rows(seed, row_count, env_count):
    """Each observation is unique, and a final one is negative."""
    rng, rows = np.random.default_rng(seed), []
    for time in range(row_count):
        observation = time * env_count + np.arange(env_count) + 1
        terminated, truncated = rng.random((2, env_count)) < 0.15
        next_observation = np.where(terminated | truncated, -observation, observation + env_count)
        rows.append(make_row(observation, rng.normal(size=env_count), next_observation, terminated, truncated))
    return rows


def make_replay(replay_class, rows, row_count, **settings):
    env_count = len(rows[0]["reward"])
    algo = ReplaySettings(buffer_size=row_count * env_count, batch_size=6000, **settings)
    config = SimpleNamespace(algo=algo, env=SimpleNamespace(num_envs=env_count))
    replay = replay_class(SimpleNamespace(config=config, device=CPU, algorithm=SimpleNamespace(settings=algo)))
    fill_storage(replay.storage, rows, replay.add)
    torch.manual_seed(0)
    return replay


@pytest.mark.parametrize(
    ("flags", "discount"), [({"truncated": True}, 0.25), ({"terminated": True, "truncated": True}, 0)]
)
def test_n_step_sum_stops_at_the_end_of_an_episode(flags, discount):
    rows = [make_row(0, 2, 1), make_row(1, 3, 99, **flags), make_row(10, 100, 11)]
    batch = fill_storage(DeviceStorage(8, 1, 0.5, CPU), rows).gather(torch.tensor([0]), 3)
    assert [batch[name].item() for name in ("reward", "discount", "next_obs/part0")] == [3.5, discount, 99]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("n_step", [1, 3, 20])
def test_batches_equal_those_of_a_host_storage_that_imports_the_ring(seed, n_step):
    env_count, row_count = 1 + seed % 3, 11
    storage = DeviceStorage(row_count, env_count, 0.9, CPU)
    fill_storage(storage, make_random_rows(seed, 5 + 4 * seed, env_count))
    host = HostStorage(ObservationCodec(list(list_leaves(spaces.Box(-1e6, 1e6, ())))), 100, 0.9)
    for fragment in iterate_stored_fragments({RING: storage.state_dict()}, max_step_count=1 + 2 * seed):
        host.add(fragment)
    assert len(host) == min(row_count, 5 + 4 * seed) * env_count
    expected, actual = host.gather(np.arange(len(host)), n_step), storage.gather(torch.arange(len(host)), n_step)
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name][actual["action"].argsort()], array[expected["action"].argsort()], atol=1e-5
        )


@pytest.mark.parametrize("added_count", [3, 7, 10])
@pytest.mark.parametrize("replay_class", [DeviceReplay, PrioritisedDeviceReplay])
def test_only_valid_rows_are_sampled_and_equally_often(replay_class, added_count, tmp_path):
    rows = make_random_rows(0, added_count, 2)
    original = make_replay(replay_class, rows, 7)
    original.discard_newest(2)
    write_tree(tmp_path / "replay", original.state_dict())
    replay = make_replay(replay_class, rows[:1], 7)
    replay.load_state_dict(read_tree(tmp_path / "replay"))
    observations, counts = replay.sample_batch(torch.tensor(0.0))["obs/part0"].unique(return_counts=True)
    assert observations.tolist() == torch.cat([row["obs/part0"] for row in rows[-7:-2]]).tolist()
    np.testing.assert_allclose(counts / counts.float().mean(), 1, atol=0.15)


def test_priorities_1_and_4_are_drawn_in_thirds_with_weights_1_and_a_half():
    replay = make_replay(PrioritisedDeviceReplay, [make_row(0, 0, 1), make_row(1, 0, 2)], 50, priority_alpha=0.5)
    replay.update_priorities(torch.tensor([0, 1]), torch.tensor([1.0, 4.0]))
    batch = replay.sample_batch(torch.tensor(1.0))
    assert batch["replay_index"].float().mean() == pytest.approx(2 / 3, abs=0.02)
    assert torch.equal(batch["weight"], 1 - 0.5 * batch["replay_index"])
    replay.add(make_row(2, 0, 3))  # at the maximum weight so far, 2
    assert (replay.sample_batch(torch.tensor(1.0))["replay_index"] == 2).float().mean() == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("size", [1, 32, 33, 40_000])
def test_a_tree_samples_in_proportion_to_its_weights(size):
    torch.manual_seed(size)
    tree, indices = TensorSumTree(size, CPU), torch.randperm(size)[:5]
    weights = torch.rand(len(indices)) + 0.1
    tree.set_weights(indices, weights * 7)
    tree.set_weights(indices, weights)
    frequencies = tree.sample_indices(20_000).bincount(minlength=size) / 20_000
    assert frequencies.count_nonzero() == len(indices)
    np.testing.assert_allclose(frequencies[indices], weights / weights.sum(), atol=0.015)
