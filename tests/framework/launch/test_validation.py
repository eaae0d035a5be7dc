import numpy as np
import pytest
import tiny_runs
import toys
from torch import nn

import noisyrl
from noisyrl import UsageError


@noisyrl.register("network", "bare_module")
class BareModule(nn.Linear):
    def __init__(self, settings, spaces):
        super().__init__(2, 3)


@noisyrl.register("network", "plain_network")
class PlainNetwork(noisyrl.Network):
    """Has no noisy layer, and ignores the action mask."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.head = nn.Linear(self.encoder.size, spaces.actions.count)

    def forward(self, observation):
        return self.head(self.encoder(observation))


@noisyrl.register("network", "single_output")
class SingleOutputNetwork(PlainNetwork):
    def forward(self, observation):
        return super().forward(observation)[..., :1]


class MaskedAim(toys.ContinuousBandit):
    def get_info(self):
        return {"action_mask": np.ones(2, np.int8)}


def make_unbounded_env():
    return toys.Sampled(action_space=toys.spaces.Box(0, np.inf, (1,)))


@pytest.mark.parametrize(
    ("algorithm", "env", "overrides", "message"),
    [
        (
            "dqn",
            toys.DiscreteBandit,
            {"components__learner": "epochs"},
            "learner=epochs needs EpochSettings, which dqn lacks",
        ),
        (
            "ppo",
            toys.DiscreteBandit,
            {"components__replay": "uniform"},
            "replay=uniform needs BufferSettings, which ppo lacks",
        ),
        ("dqn", toys.DiscreteBandit, {"components__policy": "boltzmann"}, "policy=boltzmann needs SoftQSettings"),
        (
            "td3",
            toys.ContinuousBandit,
            {"components__network": "gaussian_actor"},
            "network=gaussian_actor needs EntropySettings",
        ),
        ("sarsa", toys.DiscreteBandit, {"components__learner": "gradient"}, "learner=gradient needs NetworkSettings"),
        ("dqn", toys.DiscreteBandit, {"components__replay": "rollout"}, "dqn learns from a replay"),
        ("ppo", toys.DiscreteBandit, {"components__learner": "gradient"}, "ppo trains in epochs"),
        (
            "a2c",
            toys.ContinuousBandit,
            {"components__policy": "greedy"},
            "policy=greedy does not support continuous actions",
        ),
        (
            "ppo",
            toys.DiscreteBandit,
            {"components__policy": "greedy"},
            "policy=greedy does not return .* 'log_prob', which ppo",
        ),
        (
            "bootstrapped_dqn",
            toys.DiscreteBandit,
            {"components__policy": "greedy"},
            "policy=greedy does not return .* 'learners'",
        ),
        ("sac", toys.ContinuousBandit, {"components__policy": "sampling"}, "components.policy=actor"),
        ("dqn", toys.DiscreteBandit, {"components__network": "bare_module"}, "must be a subclass of noisyrl.Network"),
        ("a2c", toys.DiscreteBandit, {"components__network": "plain_network"}, "method `state_value`, which a2c"),
        ("c51", toys.DiscreteBandit, {"components__network": "plain_network"}, "method `outputs`, which c51"),
        ("sac", toys.ContinuousBandit, {"components__network": "plain_network"}, "method `act`, which sac"),
        (
            "bootstrapped_dqn",
            toys.DiscreteBandit,
            {"components__network": "q"},
            "method `heads`, which bootstrapped_dqn",
        ),
        ("noisy_dqn", toys.DiscreteBandit, {"components__network": "plain_network"}, "has no noisy layer"),
        ("dqn", toys.DiscreteBandit, {"components__network": "single_output"}, "must return one Q-value per action"),
        ("dqn", toys.Masked, {"components__network": "plain_network"}, "ignores the action mask"),
        ("soft_q", toys.DiscreteBandit, {"components__policy": "greedy"}, "policy=greedy would never explore"),
        ("dueling_dqn", toys.DiscreteBandit, {"components__network": "plain_network"}, "algo.dueling is set, but"),
        ("sac", make_unbounded_env, {}, "sac needs finite bounds"),
        ("a2c", toys.DiscreteBandit, {"first_std": 0.3}, "algo.first_std would be ignored"),
        ("dqn", toys.DiscreteBandit, {"convolutions": [[8, 3, 1]]}, "algo.convolutions would be ignored"),
        ("dqn", "MinAtar/Breakout-v1", {"convolutions": [[8, 3]]}, r"takes \[filters, kernel, stride\]"),
        ("dqn", "MinAtar/Breakout-v1", {"convolutions": [[8, 4, 2], [8, 5, 1]]}, "kernel of 5, .* only 4 x 4"),
        ("dqn", toys.DiscreteBandit, {"normalise_pixels": True}, "algo.normalise_pixels would be ignored"),
        ("dqn", toys.DiscreteBandit, {"shared_body": False}, "algo.shared_body would be ignored"),
        ("dqn", toys.DiscreteBandit, {"rmsprop_decay": 0.9}, "algo.rmsprop_decay would be ignored"),
        ("td3", toys.DiscreteBandit, {}, "whose actions are discrete. These can: a2c"),
        ("ppo", MaskedAim, {}, "continuous actions cannot be masked"),
        ("ppo", toys.DiscreteBandit, {"minibatches": 5}, "algo.minibatches=5 is above algo.rollout_steps=4"),
    ],
)
def test_incompatible_components_are_rejected(algorithm, env, overrides, message):
    with pytest.raises(UsageError, match=message):
        toys.run_trainer(algorithm, env, train__engine="eager", **overrides)


def test_a_plain_network_is_accepted_without_noise_or_a_mask():
    assert (
        toys.run_trainer(
            "dqn", toys.DiscreteBandit, components__network="plain_network", train__engine="eager"
        ).learner.update_count
        == 20
    )


def test_settings_unread_by_a_custom_network_are_reported(caplog):
    toys.run_trainer("dqn", toys.DiscreteBandit, components__network="plain_network", hidden=[64, 64])
    assert toys.get_log_messages(caplog) == []
    toys.run_trainer("dqn", toys.DiscreteBandit, components__network="plain_network", hidden=[7], activation="tanh")
    assert toys.get_log_messages(caplog)[0].endswith("no effect: algo.hidden, algo.activation.")


def test_an_epsilon_that_the_policy_ignores_is_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"components\.policy=sampling would ignore the epsilon of dqn"):
        tiny_runs.train(tmp_path / "rejected", {"components.policy": "sampling"}, "dqn")
    assert not (tmp_path / "rejected").exists()
    overrides = {"components.policy": "sampling", "algo.epsilon_start": 0, "algo.epsilon_end": 0}
    assert tiny_runs.train(tmp_path / "softmax", overrides, "dqn").summary["updates"] > 0


@pytest.mark.parametrize(("algorithm", "should_warn"), [("dqn", True), ("noisy_dqn", False)])
def test_eval_noise_warns_without_a_noisy_layer(algorithm, should_warn, caplog):
    toys.run_trainer(algorithm, toys.DiscreteBandit, train__engine="eager", train__total_steps=64, eval__noise=True)
    assert ("eval.noise has no effect" in caplog.text) == should_warn
