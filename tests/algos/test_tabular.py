import itertools

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces

import noisyrl
from noisyrl import UsageError

INITIAL_Q = [[0.0, 0.0, 0.0], [2.0, 8.0, 2.0], [4.0, 0.0, 6.0]]


def make_known_run(algorithm, **overrides):
    run = toys.build_components(
        algorithm, toys.DiscreteBandit, epsilon_start=0.5, epsilon_end=0.5, train__engine="eager", **overrides
    )
    run.network.q.copy_(torch.tensor(INITIAL_Q))
    return run


def make_step(state, action, reward, next_state, end=None, stream=0, mask=(1, 1, 1)):
    return {
        "obs/part0": state,
        "action": action,
        "reward": np.float32(reward),
        "discount": np.float32(0 if end == "terminated" else 0.5),
        "next_obs/part0": next_state,
        "next_obs/action_mask": np.array(mask, bool),
        "ended": end is not None,
        "stream": stream,
    }


def update_and_get_changes(run, *trajectories, progress=0):
    """Trains on a fragment with one trajectory per environment. Returns the entries that differ from INITIAL_Q."""
    rows = list(zip(*trajectories, strict=True))
    run.learner.update({key: np.array([[step[key] for step in row] for row in rows]) for key in rows[0][0]}, progress)
    indices = itertools.product(range(3), repeat=2)
    return {
        (row, action): q
        for row, action in indices
        if (q := run.network.q[row, action].item()) != INITIAL_Q[row][action]
    }


@pytest.mark.parametrize(
    ("end", "mask", "next_value"),
    [(None, (1, 1, 1), 8), ("truncated", (1, 1, 1), 8), ("terminated", (1, 1, 1), 0), (None, (1, 0, 1), 2)],
)
def test_q_learning_updates_towards_the_maximum_unmasked_next_value(end, mask, next_value):
    changes = update_and_get_changes(make_known_run("q_learning"), [make_step(2, 0, 1, 1, end, mask=mask)])
    assert changes == {(2, 0): 4 + 0.5 * (1 + 0.5 * next_value - 4)}


def test_updates_apply_sequentially():
    """The first TD target is 0 + 0.5 * 8. The second bootstraps from the updated value, 2."""
    assert update_and_get_changes(make_known_run("q_learning"), [make_step(0, 1, 0, 1), make_step(1, 0, 3, 0)]) == {
        (0, 1): 2,
        (1, 0): 3,
    }


def test_learning_rate_decays_with_progress():
    run = make_known_run("q_learning", final_lr_factor=0.5)
    assert update_and_get_changes(run, [make_step(0, 0, 8, 0, "terminated")], progress=0.5) == {(0, 0): 0.375 * 8}


def test_sarsa_bootstraps_from_the_next_action():
    changes = update_and_get_changes(
        make_known_run("sarsa"), [make_step(0, 0, 1, 1), make_step(1, 2, 5, 2, "terminated")]
    )
    assert changes == {(0, 0): 0.5 * (1 + 0.5 * 2), (1, 2): 2 + 0.5 * (5 - 2)}


def test_sarsa_defers_the_last_step_to_the_next_fragment_of_its_stream():
    run = make_known_run("sarsa")
    assert update_and_get_changes(run, [make_step(0, 0, 1, 1, stream=7)], [make_step(0, 1, 1, 2, stream=8)]) == {}
    assert update_and_get_changes(run, [make_step(1, 1, 0, 0, stream=9)]) == {}
    changes = update_and_get_changes(run, [make_step(2, 0, 0, 0, stream=8)], [make_step(1, 0, 0, 0, stream=7)])
    assert changes == {(0, 0): 0.5 * (1 + 0.5 * 2), (0, 1): 0.5 * (1 + 0.5 * 4)}


@pytest.mark.parametrize(("mask", "expectation"), [((1, 1, 1), (8 + 4) / 2), ((0, 1, 1), (8 + 5) / 2), ((1, 0, 1), 2)])
def test_sarsa_bootstraps_from_the_policy_expectation_after_truncation(mask, expectation):
    changes = update_and_get_changes(
        make_known_run("sarsa"), [make_step(0, 0, 1, 1, "truncated", mask=mask), make_step(2, 2, 0, 1)]
    )
    assert changes == {(0, 0): 0.5 * (1 + 0.5 * expectation)}


def make_table(space, frame_count=1):
    return toys.build_components("q_learning", lambda: toys.Sampled(space), env__frame_stack=frame_count).network


def test_row_index_is_the_mixed_radix_encoding_of_the_observation():
    table = make_table(spaces.Tuple([spaces.Discrete(4, start=10), spaces.MultiDiscrete([2, 3], start=[-1, 5])]))
    observations = {"part0": torch.tensor([10, 12, 13]), "part1": torch.tensor([[-1, 5], [0, 6], [0, 7]])}
    assert (table.q.shape, table.compute_row_index(observations).tolist()) == ((24, 3), [0, 2 * 6 + 3 + 1, 23])


@pytest.mark.parametrize(
    ("space", "frame_count", "value_ranges"),
    [
        (spaces.Discrete(3, start=-1), 2, [range(-1, 2)] * 2),
        (spaces.MultiDiscrete([2, 3], start=[4, 0]), 2, [range(4, 6), range(3)] * 2),
        (spaces.MultiBinary((2, 2)), 1, [range(2)] * 4),
        (spaces.Box(0, 4, (2,), np.uint8), 1, [range(5)] * 2),
    ],
)
def test_each_observation_has_a_distinct_row(space, frame_count, value_ranges):
    table, combinations = make_table(space, frame_count), torch.tensor(list(itertools.product(*value_ranges)))
    observations = combinations.view(len(combinations), *[frame_count] * (frame_count > 1), *space.shape)
    assert table.compute_row_index({"part0": observations}).tolist() == list(range(len(table.q)))


@pytest.mark.parametrize("start", [10, -7])
def test_discrete_space_may_have_a_nonzero_start(start):
    trainer = toys.run_trainer(
        "q_learning", lambda: toys.Sampled(spaces.Discrete(3, start=start)), train__engine="eager"
    )
    assert (trainer.learner.network.q.amax(-1) > 1).all()


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.Box(0, 1, (2,)), "needs discrete observations"), (spaces.MultiBinary(40), "over 100,000,000 entries")],
)
def test_unsupported_observation_space_is_rejected(space, message):
    with pytest.raises(UsageError, match=message):
        make_table(space)


def test_ties_are_broken_at_random_among_unmasked_actions():
    class MaskedCue(toys.Masked):
        observation_space, get_observation = toys.DiscreteBandit.observation_space, toys.DiscreteBandit.get_observation

    run = toys.build_components("q_learning", MaskedCue, epsilon_start=0, epsilon_end=0, train__engine="eager")
    assert np.bincount(toys.sample_actions(run, mask=[1, 0, 1])) / 4000 == pytest.approx([0.5, 0, 0.5], abs=0.03)


@pytest.mark.parametrize("algorithm", toys.TABULAR)
def test_learns_resumes_exactly_and_loads(tmp_path, no_curves, algorithm):
    agent = noisyrl.load(
        toys.assert_resumes_exactly(tmp_path, algorithm, toys.DiscreteBandit, gamma=0.1, epsilon_end=1).path
    )
    assert [agent.act(cue) for cue in range(3)] == [0, 1, 2]
    assert agent.q_values(1) == pytest.approx([0, 1, 0], abs=0.15)
