import math

import pytest
import toys


def make_known_run(**overrides):
    """The policy is (1/2, 1/4, 1/4), and every state value is 2."""
    run = toys.build_components("ppo", entropy_coef=0.0, clip_range=0.2, **overrides)
    toys.set_output(run.network.logits, [math.log(2), 0.0, 0.0])
    toys.set_output(run.network.value, [2.0])
    return run


def make_batch(ratios, advantages):
    """One environment takes action 0 each time, which is now `ratio` times as likely as it was."""
    count = len(ratios)
    log_prob, advantage = [[math.log(0.5 / ratio)] for ratio in ratios], [[value] for value in advantages]
    extras = {"log_prob": log_prob, "advantage": advantage, "ended": [[True]] * count}
    return toys.create_batch([[0]] * count, [[2.0]] * count, [[0.0]] * count, **extras)


@pytest.mark.parametrize(
    ("ratio", "advantage", "objective", "gradient"),
    [
        (1.1, 2.0, 2.2, 1.1),
        (1.5, 2.0, 2.4, 0),  # positive advantage, ratio above the clip range
        (0.5, -2.0, -1.6, 0),  # negative advantage, ratio below the clip range
        (1.5, -2.0, -3.0, -1.5),  # a change that lowers the objective is never clipped
        (0.5, 2.0, 1.0, 0.5),
    ],
)
def test_clipped_objective_and_its_logit_gradient(ratio, advantage, objective, gradient):
    run = make_known_run(normalise_advantages=False)
    terms = toys.compute_loss(run, make_batch([ratio], [advantage]))
    assert (-terms["loss"].item(), terms["clipped"].item()) == (pytest.approx(objective), ratio != 1.1)
    terms["loss"].backward()
    assert -run.network.logits.bias.grad[0].item() == pytest.approx(gradient)


def test_advantages_are_standardised_before_clipping():
    """1, 3 and 5 become -1, 0 and 1, so the objectives are -0.8, 0 and 1.1."""
    terms = toys.compute_loss(make_known_run(), make_batch([0.5, 1.0, 1.1], [1.0, 3.0, 5.0]))
    assert terms["policy_loss"].item() == pytest.approx(-0.1, abs=1e-6)
    assert terms["kl"].flatten().tolist() == pytest.approx([0.19315, 0, 0.00469], abs=1e-5)


def test_single_advantage_is_not_standardised():
    assert toys.compute_loss(make_known_run(), make_batch([1.0], [3.0]))["policy_loss"].item() == pytest.approx(-3)


def test_advantages_of_a_rollout():
    """The TD errors are 1 + 1 - 2 = 0 and 5 + 1 - 2 = 4. The first advantage adds a quarter of the second."""
    run = make_known_run(gae_lambda=0.5)
    batch = toys.create_batch([[0], [0]], [[1.0], [5.0]], [[0.5], [0.5]], ended=[[False], [False]])
    prepared = run.blueprint.algorithm.prepare(run.network, batch)
    assert (prepared["advantage"].tolist(), prepared["return"].tolist()) == ([[1], [4]], [[3], [6]])


@pytest.mark.parametrize(("env", "noise"), [(toys.Masked, "factorised"), (toys.ContinuousBandit, "independent")])
def test_initial_ratio_of_each_rollout_is_1_with_noise(tmp_path, no_curves, env, noise):
    """The steps are shuffled, the weights and the normaliser change between rollouts, and clip_range is 1e-5."""
    one_update = {"epochs": 1, "minibatches": 1, "lr": 0.05, "clip_range": 1e-5}
    short_run = {"train__total_steps": 64, "train__log_every_steps": 16, "train__engine": "eager"}
    metrics = toys.train(tmp_path, "ppo", env, noise=noise, sigma0=0.5, **one_update, **short_run).metrics
    assert metrics["clipped"].tolist() == [0] * 4
    assert metrics["kl"].abs().max() < 1e-7


def test_later_epochs_compute_the_ratio_against_the_acting_policy():
    run = toys.build_components("ppo", epochs=4, minibatches=1, clip_range=1e-5, train__engine="eager")
    run.learner.update(toys.collect_batch(run), 0)
    assert run.learner.pop_metrics()["clipped"] == 3 / 4
