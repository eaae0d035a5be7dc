import numpy as np
import pytest
import torch
import toys

import noisyrl

ONLINE, TARGET = [1.0, 3.0, 0.0, 2.0, 0.0, 5.0], [4.0, 2.0, 0.0, 0.0, 8.0, 6.0]  # two heads of three actions


def make_two_head_run(**overrides):
    defaults = {"heads": 2, "head_share": 0.5, "prior_scale": 0, "td_loss": "squared"}
    return toys.build_with_q_outputs("bootstrapped_dqn", ONLINE, TARGET, **defaults | overrides)


def make_step_batch(learners):
    return toys.create_batch([0], [1.0], [0.5], learners=[learners])


@pytest.mark.parametrize(("double_q", "errors"), [(False, (1 + 2 - 1, 1 + 4 - 2)), (True, (1 + 1 - 1, 1 + 3 - 2))])
def test_each_head_has_a_separate_target(double_q, errors):
    run = make_two_head_run(double_q=double_q, head_share=1)
    terms = toys.compute_loss(run, make_step_batch([True, True]))
    assert terms["loss"].tolist() == [(errors[0] ** 2 + errors[1] ** 2) / 2]
    assert terms["priority"].tolist() == [sum(errors) / 2]


@pytest.mark.parametrize(
    ("learners", "loss", "gradient"),
    [([True, False], 4, [-4, 0, 0, 0, 0, 0]), ([False, True], 9, [0, 0, 0, -6, 0, 0]), ([False, False], 0, [0] * 6)],
)
def test_head_trains_only_on_unmasked_steps(learners, loss, gradient):
    """The errors are 2 and 3. head_share=0.5 doubles each weight, and the mean over two heads halves it."""
    run = make_two_head_run()
    terms = toys.compute_loss(run, make_step_batch(learners))
    terms["loss"].backward()
    assert (terms["loss"].item(), run.network.head.bias.grad.tolist()) == (loss, gradient)


def test_scaled_prior_is_added_to_each_head_and_scores_are_the_mean():
    network, observation = make_two_head_run(prior_scale=2).network, {"part0": torch.zeros(2)}
    toys.set_output(network.prior.head, [1.0, 0.0, 0.0, 0.0, -1.0, 0.5])
    assert network(observation).tolist() == [[3, 3, 0], [2, -2, 6]]
    assert network.scores(observation).tolist() == [2.5, 0.5, 3]


def test_prior_is_frozen_and_equal_in_the_target():
    learner = toys.run_trainer("bootstrapped_dqn", lr=0.1, train__engine="eager").learner
    initial = toys.build_components("bootstrapped_dqn").network
    assert torch.equal(toys.flatten_parameters(learner.network.prior), toys.flatten_parameters(initial.prior))
    assert torch.equal(toys.flatten_parameters(learner.target.prior), toys.flatten_parameters(initial.prior))
    assert not torch.equal(toys.flatten_parameters(learner.network.head), toys.flatten_parameters(initial.head))


def test_head_is_sampled_once_per_environment_and_episode():
    run = toys.build_components(
        "bootstrapped_dqn", heads=3, prior_scale=0, head_share=0.25, env__num_envs=50, train__engine="eager"
    )
    toys.set_output(run.network.head, np.eye(3).ravel())  # head k takes action k
    fragments = [run.collector.collect(4, 0, 0) for _ in range(5)]
    heads = np.concatenate([fragment.actions for fragment in fragments]).reshape(4, 5, 50)  # [episode, time, env]
    assert (heads == heads[:, :1]).all()
    assert np.bincount(heads[:, 0].ravel()) / 200 == pytest.approx([1 / 3] * 3, abs=0.1)
    assert (heads[1:, 0] != heads[:-1, 0]).mean() == pytest.approx(2 / 3, abs=0.1)
    learners = np.concatenate([fragment.extras["learners"] for fragment in fragments])
    assert learners.mean((0, 1)) == pytest.approx([0.25] * 3, abs=0.05)


def test_replay_stores_the_bootstrap_mask():
    run = toys.build_components("bootstrapped_dqn", n_step=3, learning_starts=0, batch_size=64, train__engine="eager")
    fragment = run.collector.collect(4, 0, 0)
    run.replay.add(fragment)
    observations = map(tuple, fragment.observations["part0"][:-1].reshape(-1, 2))
    masks = dict(zip(observations, fragment.extras["learners"].reshape(16, -1).tolist(), strict=True))
    (batch,) = run.replay.sample_batches(1, 0)
    assert batch["learners"].tolist() == [masks[tuple(observation)] for observation in batch["obs/part0"]]


def test_masked_action_has_infinite_q_value(tmp_path, no_curves):
    """Over eleven heads, the mean of the masked scores rounds upwards."""
    run = toys.train(tmp_path, "bootstrapped_dqn", toys.Masked, heads=11, train__total_steps=16, train__engine="eager")
    assert np.isinf(noisyrl.load(run.path).q_values([0, 0], [1, 0, 1])).tolist() == [False, True, False]


def test_resume_restores_the_head_of_each_environment(tmp_path, no_curves):
    toys.assert_resumes_exactly(tmp_path, "bootstrapped_dqn", "CartPole-v1", train__engine="eager")
