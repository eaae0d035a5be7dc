import pytest
import torch
import toys

from noisyrl.algos.dqn.network import compute_dueling_q


def compute_loss_terms(online, target, batch, **overrides):
    run = toys.build_with_q_outputs("dqn", online, target, **overrides)
    return toys.compute_loss(run, batch), run


def test_dueling_centres_the_advantages_per_row():
    q = compute_dueling_q(torch.tensor([[1.0], [50.0]]), torch.tensor([[1.0, 2.0, 6.0], [100.0, 0.0, -10.0]]))
    assert q.tolist() == [[-1, 0, 4], [120, 20, 10]]


@pytest.mark.parametrize(("algorithm", "expected"), [("dueling_dqn", [-1, 0, 4]), ("dqn", [1, 2, 6])])
def test_only_a_dueling_network_has_a_state_value(algorithm, expected):
    network = toys.build_components(algorithm).network
    toys.set_output(network.head, [1.0, 2.0, 6.0])
    if network.value is not None:
        toys.set_output(network.value, [1.0])
    assert network({"part0": torch.randn(2, 2)}).tolist() == [expected] * 2


@pytest.mark.parametrize(("td_loss", "expected"), [("squared", (6.25 + 0.25) / 2), ("huber", (2 + 0.125) / 2)])
def test_loss_of_two_transitions(td_loss, expected):
    # The TD targets are 1 + 0.5 * 5 and 2.5, against Q-values of 1 and 3.
    batch = toys.create_batch([0, 1], [1.0, 2.5], [0.5, 0.0])
    terms, _ = compute_loss_terms([1.0, 3.0, 0.0], [5.0, 2.0, 0.0], batch, td_loss=td_loss)
    assert (terms["loss"].mean().item(), terms["mean_q"].mean().item()) == (expected, 2)
    assert terms["priority"].abs().tolist() == [2.5, 0.5]


@pytest.mark.parametrize(
    ("double_q", "mask", "bootstrap"),
    [(False, None, 5), (True, None, 2), (False, [0, 1, 1], 4), (True, [1, 0, 1], 5), (True, [0, 0, 1], 4)],
)
def test_bootstrap_value_of_the_td_target(double_q, mask, bootstrap):
    batch = toys.create_batch([2], [0.0], [1.0], mask)
    terms, _ = compute_loss_terms([1.0, 3.0, 0.0], [5.0, 2.0, 4.0], batch, double_q=double_q, td_loss="squared")
    assert terms["loss"].item() == bootstrap**2


def test_only_the_selected_action_has_a_gradient():
    batch = toys.create_batch([0], [0.0], [1.0])
    terms, run = compute_loss_terms([1.0, 3.0, 0.0], [5.0, 2.0, 0.0], batch, double_q=True, td_loss="squared")
    terms["loss"].backward()
    assert run.network.head.bias.grad.tolist() == [2 * (1 - 2), 0, 0]


@pytest.mark.parametrize(("terminates", "expected"), [(False, 10.0), (True, 3.57)])
def test_td_target_bootstraps_after_truncation_but_not_termination(terminates, expected):
    def make_single_state_env():
        env = toys.Constant(5, terminates, truncates=True, rewards=[1] * 5)
        env.action_space = toys.spaces.Discrete(1)
        return env

    fast_learning = {"lr": 0.05, "final_lr_factor": 0.01, "target_tau": 1.0, "updates_per_step": 1, "batch_size": 256}
    network = toys.run_trainer(
        "dqn", make_single_state_env, td_loss="squared", train__total_steps=800, **fast_learning
    ).learner.network
    assert network({"part0": torch.tensor([1.0, -1.0])}).item() == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(("algorithm", "sample_count"), [("noisy_dqn", 2), ("noisy_dueling_dqn", 3)])
def test_each_forward_pass_of_an_update_resamples_noise(algorithm, sample_count):
    run, calls = toys.build_components(algorithm, train__engine="eager"), []
    for network in (run.network, run.learner.target):
        network.head.register_forward_pre_hook(lambda layer, _: calls.append((layer.training, layer.noise)))
    batch = toys.collect_batch(run)
    for _ in range(2):
        run.learner.update(batch, 0)
    assert not run.learner.target.training
    assert all(is_noisy and noise.dim() == 1 for is_noisy, noise in calls)
    assert len({tuple(noise.tolist()) for _, noise in calls}) == len(calls) == 2 * sample_count
