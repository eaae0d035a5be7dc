import math

import numpy as np
import pytest
import torch
import toys

from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.networks.distributions import Gaussian

# Q = weights . action + bias
CRITICS = [([1.0, 2.0], 3.0), ([-4.0, 0.0], 4.0)]
TARGET_CRITICS = [([2.0, 0.0], 1.0), ([0.0, 4.0], 5.0)]
ATANH_HALF = math.atanh(0.5)


def make_known_run(algorithm, actor, target_actor=None, **overrides):
    """Linear critics, and actors with constant outputs."""
    run = toys.build_components(
        algorithm, lambda: toys.Sampled(action_space=toys.ContinuousBandit.action_space), hidden=[], **overrides
    )
    for network, outputs, critics in (
        (run.network, actor, CRITICS),
        (run.learner.target, target_actor or [9.0] * len(actor), TARGET_CRITICS),
    ):
        toys.set_output(network.actor.output, outputs)
        for critic, (weights, bias) in zip(network.critics, critics, strict=False):
            toys.set_output(critic.output, [bias])
            critic.output.weight.data[0, -2:] = torch.tensor(weights)
    return run


@pytest.fixture
def set_normals(monkeypatch):
    """Sets the standard normal sample of each action dimension."""
    return lambda *values: monkeypatch.setattr(torch, "randn_like", lambda like: torch.tensor(values).expand_as(like))


def make_step_batch(discount=0.5):
    """The Q-values of this action are 4 and 0."""
    return toys.create_batch([[1.0, 0.0]], [1.0], [discount])


def compute_actor_loss(run):
    return run.blueprint.algorithm.compute_actor_loss(run.network, run.learner.target, make_step_batch())


@pytest.mark.parametrize(("discount", "td_target"), [(0.5, 2), (0.0, 1)])
def test_ddpg_critic_bootstraps_from_the_target_actor(discount, td_target):
    """The target Q-value of (0.5, -0.5) is 2."""
    run = make_known_run("ddpg", [0.0, 0.0], [ATANH_HALF, -ATANH_HALF])
    terms = toys.compute_loss(run, make_step_batch(discount))
    assert (terms["loss"].item(), terms["priority"].item()) == pytest.approx(((4 - td_target) ** 2, 4 - td_target))


@pytest.mark.parametrize("algorithm", ["ddpg", "td3"])
def test_actor_maximises_the_first_critic(algorithm):
    """Q(0.5, 0) is 3.5, and the slopes of tanh there are 0.75 and 1."""
    run = make_known_run(algorithm, [ATANH_HALF, 0.0])
    loss = compute_actor_loss(run).mean()
    loss.backward()
    assert [loss.item(), *run.network.actor.output.bias.grad] == pytest.approx([-3.5, -0.75, -2])


@pytest.mark.parametrize(
    ("normals", "next_value"),
    [
        ((0.0, 0.0), 2.0),  # at (0.5, -0.5) the target critics output 2 and 3
        ((1.0, -1.5), 1.8),  # at (0.7, -0.8), 2.4 and 1.8
        ((-10.0, 0.0), 1.4),  # the noise is clipped, so the action is (0.2, -0.5)
        ((10.0, 0.0), 2.6),
    ],
)
def test_td3_target_is_the_minimum_critic_at_a_smoothed_action(set_normals, normals, next_value):
    target_actor = [ATANH_HALF, -ATANH_HALF]
    run = make_known_run("td3", [0.0, 0.0], target_actor, target_noise=0.2, target_noise_clip=0.3)
    set_normals(*normals)
    td_target = 1 + 0.5 * next_value
    assert toys.compute_loss(run, make_step_batch())["loss"].item() == pytest.approx(
        ((4 - td_target) ** 2 + td_target**2) / 2
    )


def test_smoothed_action_is_clipped_to_the_bounds(set_normals):
    """The minimum target Q-value at (1, 1) is 3, so the TD target is 2.5."""
    run = make_known_run("td3", [0.0, 0.0], [20.0, 20.0])
    set_normals(1.0, 1.0)
    assert toys.compute_loss(run, make_step_batch())["loss"].item() == pytest.approx((1.5**2 + 2.5**2) / 2)


@pytest.mark.parametrize(("algorithm", "expected_updates"), [("td3", [False, True] * 2), ("ddpg", [True] * 4)])
def test_only_td3_delays_actor_and_target_updates(algorithm, expected_updates):
    default_period = {"td3": 2, "ddpg": 1}[algorithm]
    assert load_config(algorithm).algo.target_sync_updates == default_period
    run = toys.build_components(
        algorithm, toys.ContinuousBandit, target_sync_updates=default_period, train__engine="eager"
    )
    batch, modules = toys.collect_batch(run), [run.network.critics, run.network.actor, run.learner.target]
    for expected in expected_updates:
        before = list(map(toys.flatten_parameters, modules))
        run.learner.update(batch, 0)
        changed = [
            not torch.equal(toys.flatten_parameters(module), old) for module, old in zip(modules, before, strict=True)
        ]
        assert changed == [True, expected, expected]


@pytest.mark.parametrize(
    ("mean", "std", "normal", "action", "log_density"),
    [
        (0.0, 1.0, 0.0, 0.0, -0.91894),  # ln sqrt(2 pi)
        (ATANH_HALF - 0.5, 0.5, 1.0, 0.5, -0.5 + 0.69315 - 0.91894 + 0.28768),  # tanh's slope is 3/4
        (-30.0, 1.0, 0.0, -1.0, -0.91894 + 60 - 1.38629),  # its slope is 4 exp(-60), which a float rounds to 0
    ],
)
def test_log_density_of_a_squashed_sample(set_normals, mean, std, normal, action, log_density):
    set_normals(normal, normal)
    actions, total = Gaussian(torch.full([2], mean), torch.full([2], math.log(std))).squashed_sample()
    assert [*actions.tolist(), total.item()] == pytest.approx([action, action, 2 * log_density], abs=1e-4)


def make_sac_run(set_normals, **overrides):
    """The policy samples (0.5, 0), at a log-density of -2 * 0.91894 + 0.28768 = -1.5502."""
    run = make_known_run("sac", [ATANH_HALF, 0.0, 0.0, 0.0], temperature=0.5, **overrides)
    set_normals(0.0, 0.0)
    return run


def test_sac_target_is_the_minimum_critic_at_the_online_action_plus_entropy(set_normals):
    td_target = 1 + 0.5 * (min(2, 5) + 0.5 * 1.5502)
    loss = toys.compute_loss(make_sac_run(set_normals), make_step_batch())["loss"]
    assert loss.item() == pytest.approx(((4 - td_target) ** 2 + td_target**2) / 2, abs=1e-4)


@pytest.mark.parametrize("learn_temperature", [False, True])
def test_sac_actor_loss_combines_the_minimum_critic_and_entropy(set_normals, learn_temperature):
    """The critics output 3.5 and 2. The log-density has a slope of 2 tanh = (1, 0) in the means, and -1 in log_std."""
    run = make_sac_run(set_normals, learn_temperature=learn_temperature)
    terms = compute_actor_loss(run)
    assert (terms["entropy"].item(), terms["temperature"].item()) == pytest.approx((1.5502, 0.5), abs=1e-4)
    if not learn_temperature:
        assert terms["loss"].item() == pytest.approx(0.5 * -1.5502 - 2, abs=1e-4)
    terms["loss"].backward()
    assert run.network.actor.output.bias.grad.tolist() == pytest.approx([0.5 + 4 * 0.75, 0, -0.5, -0.5], abs=1e-5)


def test_temperature_gradient_is_entropy_minus_target_entropy(set_normals):
    run = make_sac_run(set_normals, target_entropy=-1)
    compute_actor_loss(run)["loss"].backward()
    assert run.network.log_temperature.grad.item() == pytest.approx(1.5502 + 2, abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "direction"),
    [({"target_entropy": 5}, 1), ({"target_entropy": -5}, -1), ({"learn_temperature": 0}, 0)],
)
def test_temperature_rises_only_below_target_entropy(overrides, direction):
    run = toys.build_components("sac", toys.ContinuousBandit, temperature=1, train__engine="eager", **overrides)
    run.learner.update(toys.collect_batch(run), 0)
    assert run.network.log_temperature.sign() == direction


def test_actions_are_uniform_in_warmup_then_noisy_and_deterministic_in_evaluation():
    run = make_known_run("td3", [ATANH_HALF, 20.0], action_noise=0.1, train__engine="eager")
    first, later = (toys.sample_actions(run, step=step) for step in (31, 32))
    assert np.quantile(first, [0, 0.25, 0.75, 1]) == pytest.approx([-1, -0.5, 0.5, 1], abs=0.03)
    assert (later[:, 0].mean(), later[:, 0].std(), later[:, 1].max()) == pytest.approx((0.5, 0.1, 1), abs=0.01)
    assert np.allclose(toys.sample_actions(run, exploring=False, step=0), [0.5, 1])


@pytest.mark.parametrize("algorithm", [*toys.CONTINUOUS, "a2c", "ppo"])
def test_learns_a_continuous_task(algorithm):
    """The optimal actions are 0, 1 and 2, in a range of -1 to 3."""
    off_policy_settings = {
        "batch_size": 64,
        "learning_starts": 500,
        "updates_per_step": 1,
        "actor_lr": 3e-3,
        "train__total_steps": 1700 if algorithm == "crossq" else 900,  # its actor learns in every third update
    }
    schedule = off_policy_settings if algorithm in toys.CONTINUOUS else {"env__num_envs": 8, "train__total_steps": 3200}
    trainer = toys.run_trainer(algorithm, toys.ContinuousBandit, gamma=0, lr=0.01, **schedule)
    blueprint = trainer.learner.blueprint
    policy = blueprint.build("policy", trainer.learner.network, 3, blueprint.seed("test"), exploring=False)
    actions = [blueprint.spaces.actions.decode(row) for row in policy.act({"part0": np.arange(3)}, np.ones(3, bool))[0]]
    np.testing.assert_allclose(actions, [[0, 0], [1, 1], [2, 2]], atol=0.45)
