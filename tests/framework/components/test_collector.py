import copy
import dataclasses
import itertools
import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys

import noisyrl
from noisyrl import RunError
from noisyrl.framework.components.policies import GreedyPolicy


class BufferReusingEnv(toys.Masked):
    """Returns the same array, mask and info objects at every step."""

    def __init__(self):
        super().__init__()
        self.buffer, self.info_buffer = np.zeros(2), {"action_mask": np.zeros(3, np.int8)}

    def get_observation(self):
        self.buffer[:] = super().get_observation()
        return self.buffer

    def get_info(self):
        self.info_buffer["action_mask"][:] = super().get_info()["action_mask"]
        return self.info_buffer


@noisyrl.register("policy", "observation_recording")
class ObservationRecordingPolicy(GreedyPolicy):
    def choose(self, observation):
        return super().choose(observation)[0], {"observed": observation["part0"]}


def copy_state_as_arrays(state):
    """Mimics a checkpoint round trip: returns a deep copy with tensors converted to arrays."""
    if isinstance(state, dict):
        return {key: copy_state_as_arrays(value) for key, value in state.items()}
    return state.numpy().copy() if isinstance(state, torch.Tensor) else copy.deepcopy(state)


@pytest.mark.parametrize("env", [toys.Masked, BufferReusingEnv, lambda: gym.wrappers.Autoreset(toys.Masked())])
def test_no_transition_spans_two_episodes(env):
    run = toys.build_components("dqn", env)
    for length in (3, 2, 7):
        run.replay.add(run.collector.collect(length, 0, 0))
    batch = run.replay.storage.gather(np.arange(48), 1)
    assert batch["obs/part0"].dtype == np.float32
    assert (batch["next_obs/part0"] - batch["obs/part0"] == [0, 1]).all()
    times = batch["next_obs/part0"][:, 1]
    assert times[::4].tolist() == [1, 2, 3, 4, 5] * 2 + [1, 2]
    assert (batch["reward"] == times).all()
    assert (batch["next_obs/action_mask"].argmin(-1) == times % 3).all()


def test_episode_seeds_differ_across_environments_and_collectors():
    run = toys.build_components("dqn", partial(toys.Counter, 1), env__num_envs=16)
    second = run.blueprint.build("collector", run.factory, run.network, 1)
    fragments = [collector.collect(3, 0, 0) for collector in (run.collector, second)]
    assert len(np.unique([fragment.observations["part0"][..., 0] for fragment in fragments])) == 2 * 4 * 16
    assert len({*fragments[0].streams, *fragments[1].streams}) == 32


def test_finished_episodes_are_reported_with_their_step():
    fragment = toys.build_components("dqn", partial(toys.Counter, 3), env__num_envs=2).collector.collect(4, 0, 0)
    assert fragment.episodes == [(6, 6.0, 3, 0, None), (6, 6.0, 3, 1, None)]


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_policy_extras_are_stored_with_their_step(engine):
    fragment = toys.build_components(
        components__policy="observation_recording", train__engine=engine
    ).collector.collect(7, 0, 0)
    np.testing.assert_equal(fragment.extras["observed"], fragment.observations["part0"][:-1])


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("time", [2, 5])
def test_non_finite_observation_raises_run_error(time, value):
    class NonFiniteEnv(toys.Masked):
        def get_observation(self):
            return super().get_observation() + (value if self.time == time else 0)

    collector = toys.build_components("noisy_dqn", NonFiniteEnv).collector
    with pytest.raises(RunError, match=rf"observation\[0\] is {value}.*step {time} of its episode"):
        collector.collect(5, 0, 0)
    assert collector.state_dict() is None


def test_nan_reward_is_not_propagated_to_the_checkpoint(tmp_path):
    with pytest.raises(RunError, match=r"reward is nan.*The run had taken 116 steps"):
        toys.train(tmp_path, env=partial(toys.Counter, 30, rewards=[1] * 29 + [math.nan]))
    assert np.isfinite(noisyrl.load(tmp_path / "run", "last").q_values(np.zeros(2))).all()


@pytest.mark.parametrize("algorithm", ["dqn", "noisy_dqn", "noisy_a3c"])
@pytest.mark.parametrize("wrappers", [[], [{"name": "toys:EpisodicLife"}]])
def test_restored_collector_continues_exactly(algorithm, wrappers, caplog):
    run = toys.build_components(algorithm, partial(toys.Masked, 7), env__wrappers=wrappers, env__frame_stack=2)
    run.collector.collect(12, 0, 0)
    restored = run.blueprint.build("collector", run.factory, run.network, 0)
    restored.load_state_dict(copy_state_as_arrays(run.collector.state_dict()))
    np.testing.assert_equal(
        *(dataclasses.asdict(collector.collect(9, 48, 1)) for collector in (restored, run.collector))
    )
    assert not caplog.messages


def test_nondeterministic_environment_restarts_on_a_new_stream(caplog):
    counter = itertools.count()

    class NondeterministicEnv(toys.Counter):
        def get_observation(self):
            return np.array([next(counter), self.time])

    run = toys.build_components("dqn", NondeterministicEnv)
    before = run.collector.collect(2, 0, 0)
    restored = run.blueprint.build("collector", run.factory, run.network, 0)
    restored.load_state_dict(copy_state_as_arrays(run.collector.state_dict()))
    after = restored.collect(5, 8, 0)
    assert caplog.messages == ["4 of 4 environments cannot be restored, so their episodes restart."]
    assert not set(before.streams) & set(after.streams)
    assert [episode[1:4] for episode in after.episodes] == [(15.0, 5, stream) for stream in range(4)]
