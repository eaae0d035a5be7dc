import numpy as np
import pytest
import torch
import toys

import noisyrl
from noisyrl.envs.frames import push_frames
from noisyrl.framework.components.policies import GreedyPolicy


@noisyrl.register("policy", "stack_recording")
class StackRecordingPolicy(GreedyPolicy):
    def choose(self, observation):
        return super().choose(observation)[0], {"policy_input": observation["part0"]}


@pytest.mark.parametrize("library", [np, torch])
def test_episode_start_refills_only_that_envs_stack(library):
    stacks, frames = library.asarray([[1, 1, 2], [10, 10, 20]]), library.asarray([3, 30])
    assert push_frames(stacks, frames, None, library).tolist() == [[1, 2, 3], [10, 20, 30]]
    assert push_frames(stacks, frames, library.asarray([False, True]), library).tolist() == [[1, 2, 3], [30, 30, 30]]
    assert stacks.tolist() == [[1, 1, 2], [10, 10, 20]]


def test_replay_rebuilds_the_stacks_passed_to_the_policy():
    run = toys.build_components("dqn", toys.Masked, env__frame_stack=3, components__policy="stack_recording")
    for length in (1, 4, 3, 4):
        run.replay.add(run.collector.collect(length, 0, 0))
    batch = run.replay.storage.gather(np.arange(48), 1)
    assert batch["policy_input"].shape == (48, 3, 2)
    np.testing.assert_equal(batch["obs/part0"], batch["policy_input"])
