from functools import partial

import numpy as np
import pytest
import toys


@pytest.mark.parametrize(("terminates", "truncates", "discount"), [(0, 1, 0.5), (1, 0, 0), (1, 1, 0)])
def test_last_transition_keeps_the_final_observation(terminates, truncates, discount):
    batch = toys.collect_batch(toys.build_components("a3c", partial(toys.Counter, 2, terminates, truncates), gamma=0.5))
    assert batch["discount"][:, 0].tolist() == [0.5, discount] * 2
    assert batch["ended"][:, 0].tolist() == [False, True] * 2
    assert batch["reward"][:, 0].tolist() == [1, 2] * 2
    assert (batch["next_obs/part0"] - batch["obs/part0"] == [0, 1]).all()


def test_frame_stacks_continue_across_rollouts_and_reset_with_each_episode():
    run = toys.build_components("a3c", partial(toys.Counter, 5), env__frame_stack=3, rollout_steps=3)
    batches = [toys.collect_batch(run) for _ in range(4)]
    before, after = (np.concatenate([batch[key] for batch in batches]) for key in ("obs/part0", "next_obs/part0"))
    stacks = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5]]
    assert before[:, 1, :, 1].tolist() == (stacks[:-1] * 3)[:12]
    assert after[:, 1, :, 1].tolist() == (stacks[1:] * 3)[:12]
    assert (after[..., 0] == before[..., :1, 0]).all()
    assert run.replay.sample_batches(1, 0) == []


def collect_from_two_workers(algorithm, **overrides):
    run = toys.build_components(algorithm, runtime__workers=2, train__engine="eager", **overrides)
    second_collector = run.blueprint.build("collector", run.factory, run.network, 1)
    return run, [collector.collect(4, 0, 0) for collector in (run.collector, second_collector)]


def test_worker_rollouts_form_one_batch_that_keeps_per_environment_noise():
    run, fragments = collect_from_two_workers("ppo", noise="factorised", epochs=1, minibatches=1, clip_range=1e-5)
    run.replay.add(fragments[0])
    assert run.replay.sample_batches(1, 0) == []
    run.replay.add(fragments[1])
    (batch,) = run.replay.sample_batches(1, 0)
    assert batch["stream"].tolist() == [list(range(8))] * 4
    assert np.array_equal(batch["action"], np.hstack([fragment.actions for fragment in fragments]))
    run.learner.update(batch, 0)
    assert run.learner.pop_metrics()["clipped"] == 0


def test_pending_rollout_is_checkpointed():
    run, fragments = collect_from_two_workers("a2c")
    run.replay.add(fragments[0])
    restored = run.blueprint.build("replay")
    restored.load_state_dict(run.replay.state_dict())
    restored.add(fragments[1])
    assert [batch["stream"][0].tolist() for batch in restored.sample_batches(1, 0)] == [list(range(8))]


def test_a3c_learns_from_each_worker_rollout_separately():
    run, fragments = collect_from_two_workers("a3c")
    run.replay.add(fragments[1])
    assert [batch["stream"][0].tolist() for batch in run.replay.sample_batches(1, 0)] == [[4, 5, 6, 7]]
