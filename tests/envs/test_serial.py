"""Restoring in-progress episodes from their seeds and actions."""

from contextlib import closing

import numpy as np
import pytest
import toys

from noisyrl.envs.factory import make_factory
from noisyrl.envs.spaces import Spaces


@pytest.mark.parametrize(
    ("env_id", "wrappers", "module", "env_count"),
    [
        ("MinAtar/Breakout-v1", [], "minatar", 64),
        ("MinAtar/Asterix-v1", [], "minatar", 8),
        ("LunarLander-v3", [], "Box2D", 4),
        ("MiniGrid-DoorKey-5x5-v0", [{"name": "minigrid.wrappers:ImgObsWrapper"}], "minigrid", 2),
    ],
)
def test_in_progress_episode_is_restored(env_id, wrappers, module, env_count):
    pytest.importorskip(module)
    factory, rng = make_factory(env_id, {}, wrappers), np.random.default_rng(0)
    spaces = Spaces.from_sample(factory.sample())
    with closing(factory.batch(spaces, env_count)) as envs, closing(factory.batch(spaces, env_count)) as restored:
        for batch in (envs, restored):
            batch.reset(np.random.SeedSequence(0))
        for _ in range(130):
            envs.step(rng.integers(spaces.actions.count, size=env_count))
        assert not restored.restore(envs.state_dict()).any()
        np.testing.assert_equal(restored.result.observation, envs.result.observation)


class ConnectedEnv(toys.Counter):
    def __init__(self):
        super().__init__()
        self.connection = object()


def test_episode_too_long_to_replay_restarts_if_attributes_are_incomplete(monkeypatch):
    monkeypatch.setattr("noisyrl.envs.serial.MAX_RESTORABLE_LENGTH", 3)
    factory = make_factory(ConnectedEnv, {})
    envs, restored = (factory.batch(Spaces.from_sample(factory.sample()), 2) for _ in range(2))
    for batch in (envs, restored):
        batch.reset(np.random.SeedSequence(0))
    for env_indices in ([0, 1], [0, 1], [0, 1], [1]):
        envs.step(np.zeros(2, np.int64), np.isin([0, 1], env_indices))
    assert restored.restore(envs.state_dict()).tolist() == [False, True]
    assert restored.result.observation["part0"][:, 1].tolist() == [3, 0]
