"""User-defined noisy layers behave like the built-in ones, in any implementation style."""

import copy
import signal

import numpy as np
import pytest
import tiny_runs
import torch
import toys
import user_noise_layers
from torch import nn
from torch.testing import assert_close

import noisyrl
from noisyrl import UsageError
from noisyrl.algos.dqn import DQN
from noisyrl.framework.components.policies import GreedyPolicy
from noisyrl.framework.engine.choice import configure_torch
from noisyrl.framework.networks.noise import NetworkNoise, list_noise_tensors
from noisyrl.framework.networks.weights import export_weights

ENV_COUNT = 16
WITH_TORCH = [layer.__name__ for layer in user_noise_layers.WITH_TORCH]
WITH_NUMPY = [layer.__name__ for layer in user_noise_layers.WITH_NUMPY]


@pytest.fixture(autouse=True)
def configure_torch_for_training():
    with configure_torch(1):
        yield


class ScoreRecordingPolicy(GreedyPolicy):
    def choose(self, observation):
        scores = self.scores(observation)
        return scores.argmax(-1), {"scores": scores}


@noisyrl.register("algorithm", "toy_noise_difference")
class NoiseDifferenceDQN(DQN):
    def loss(self, online, target, batch):
        first, target_values = online(batch.obs), target(batch.obs)
        online.resample_noise()
        second = online(batch.obs)
        return {
            "loss": first + second,
            "target": target_values,
            "difference": first - target_values,
            "resampled": first - second,
        }


def make_score_function(style, engine, exploring=True, algorithm="noisy_dqn", env_count=ENV_COUNT, **overrides):
    """Return a function from the indices of reset environments to scores [envs, actions] of a fixed observation."""
    engine = "auto" if style in WITH_NUMPY and engine == "traced" else engine
    blueprint, _ = toys.build_blueprint(algorithm, components__network=f"q_{style}", train__engine=engine, **overrides)
    policy = ScoreRecordingPolicy(blueprint, blueprint.build_network(), env_count, blueprint.seed("policy"), exploring)
    observations = {name: array + 1 for name, array in blueprint.spaces.observations.allocate(env_count).items()}
    return lambda reset_indices=(): policy.act(observations, np.isin(range(len(observations["part0"])), reset_indices))[
        1
    ]["scores"].copy()


def find_changed_rows(first, second):
    return np.flatnonzero((first != second).any(-1)).tolist()


def assert_noise_is_fixed_per_env(get_scores, env_count=ENV_COUNT):
    first = get_scores(range(env_count))
    assert len(np.unique(first.round(4), axis=0)) == env_count
    assert find_changed_rows(first, get_scores()) == []
    second = get_scores([0, 2])
    assert find_changed_rows(first, second) == [0, 2]
    assert find_changed_rows(second, get_scores(range(env_count))) == list(range(env_count))


def assert_updates_resample_noise(style, engine):
    run = toys.build_components("toy_noise_difference", components__network=f"q_{style}", train__engine=engine)
    batch = toys.collect_batch(toys.build_components(train__engine="eager"))
    results = [run.learner.compute_gradients(batch, 0) for _ in range(3)]
    for name in ("loss", "target", "difference", "resampled"):
        assert len({0.0, *(round(result.metrics[name], 5) for result in results)}) == 4, name
    return run.learner


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("style", WITH_TORCH + WITH_NUMPY)
def test_each_env_keeps_its_noise_until_its_episode_ends(style, engine):
    env_count = ENV_COUNT if engine == "eager" or style == "CopyReset" else 3  # fewer are quicker to trace
    assert_noise_is_fixed_per_env(make_score_function(style, engine, env_count=env_count), env_count)


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("style", [*WITH_TORCH, "SamplesPerRow", "outside_layers"])
def test_each_update_resamples_online_and_target_noise_independently(style, engine):
    assert assert_updates_resample_noise(style, engine).engine_name == engine


@pytest.mark.slow
@pytest.mark.parametrize("style", ["CopyReset", "ParameterNoise", "FillsInForward"])
def test_noise_is_not_frozen_in_a_compiled_graph(style):
    assert_noise_is_fixed_per_env(make_score_function(style, "compiled", env_count=3), 3)
    assert assert_updates_resample_noise(style, "compiled").engine_name == "compiled"


@pytest.mark.parametrize("style", WITH_NUMPY)
def test_numpy_noise_makes_auto_fall_back_to_eager_and_log_the_reason(style, caplog):
    assert assert_updates_resample_noise(style, "auto").engine_name == "eager"
    (line,) = toys.get_log_messages(caplog)
    assert "reset_noise() uses NumPy" in line


@pytest.mark.parametrize("style", ["CopyReset", "SamplesPerRow", "outside_layers"])
def test_plain_dqn_resamples_user_noise_at_each_step(style):
    get_scores = make_score_function(style, "traced", algorithm="dqn", env_count=3)
    assert [find_changed_rows(get_scores(), get_scores()) for _ in range(3)] == [[0, 1, 2]] * 3


@pytest.mark.parametrize("style", ["BaseLayer", "AttributeNoise", "SamplesInForward", "outside_layers"])
def test_evaluation_uses_noise_only_if_enabled(style):
    noiseless, noisy = (
        make_score_function(style, "eager", exploring=False, eval__noise=enabled) for enabled in (False, True)
    )
    assert find_changed_rows(noiseless(range(ENV_COUNT)), noiseless(range(ENV_COUNT))) == []
    assert len(find_changed_rows(noisy(range(ENV_COUNT)), noisy(range(ENV_COUNT)))) == ENV_COUNT


@pytest.mark.parametrize(
    ("style", "engine"),
    [(style, "eager") for style in WITH_TORCH + WITH_NUMPY]
    + [(style, "traced") for style in ("CopyReset", "ConvAdapter", "FillsInForward", "FromNumPy")],
)
def test_ppo_updates_use_the_rollout_noise(style, engine):
    """Before the first update, the learner's action probabilities equal the behaviour policy's."""
    run = toys.build_components("ppo", components__network=f"actor_{style}", train__engine=engine, noise="factorised")
    for _ in range(2):
        batch = toys.collect_batch(run)
        batch |= {"return": batch["reward"], "advantage": batch["reward"]}
        assert run.learner.compute_gradients(batch, 0).metrics["kl"] < 1e-6
    assert run.learner.compute_gradients(batch | {"noise": np.roll(batch["noise"], 1, axis=0)}, 0).metrics["kl"] > 1e-4


def test_on_policy_agent_rejects_unrepeatable_noise():
    run = toys.build_components("noisy_a3c", components__network="actor_SamplesPerRow", train__engine="eager")
    with pytest.raises(UsageError, match="noise cannot be repeated"):
        run.collector.collect(1, 0, 0)


def test_multiple_on_policy_workers_reject_shared_noise():
    run = toys.build_components(
        "noisy_a3c", components__network="actor_outside_layers", runtime__workers=2, train__engine="eager"
    )
    with pytest.raises(UsageError, match="a sample of noise for each environment"):
        run.collector.collect(1, 0, 0)


@pytest.mark.parametrize(
    ("algorithm", "network"),
    [("noisy_dqn", "q_FromNumPy"), ("noisy_dqn", "q_outside_layers"), ("noisy_a3c", "actor_ParameterNoise")],
)
def test_resumed_run_is_exact(algorithm, network, tmp_path, hooks, no_curves):
    overrides = tiny_runs.WALK_SETTINGS | {
        "components.network": network,
        "train.engine": "auto" if "dqn" in algorithm else "eager",
    }
    uninterrupted = tiny_runs.train(tmp_path / "uninterrupted", overrides, algorithm)

    def interrupt(event):
        if event.step >= 120:
            hooks.clear()
            signal.raise_signal(signal.SIGINT)

    hooks["event"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        tiny_runs.train(tmp_path / "resumed", overrides | {"recorders": ["hooked"]}, algorithm)
    assert tiny_runs.load_checkpoint_part(tmp_path / "resumed")["step"] < 240
    tiny_runs.assert_same_run(uninterrupted, tiny_runs.resume(tmp_path / "resumed"))


@pytest.mark.parametrize("style", ["BaseLayer", "ParameterNoise", "FillsInForward", "outside_layers"])
def test_exported_weights_exclude_only_the_noise(style):
    blueprint, _ = toys.build_blueprint(components__network=f"q_{style}")
    network = blueprint.build_network()
    before, rng_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    assert {name.rpartition(".")[2] for name in before.keys() - export_weights(network).keys()} == {"eps"}
    assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_each_row_and_its_gradient_use_a_separate_sample():
    """y = (1 + 2 eps) x, so dy/dsigma is the sum of eps x."""
    layer = user_noise_layers.CopyReset(1, 1)
    nn.init.constant_(layer.weight_mu, 1)
    nn.init.constant_(layer.weight_sigma, 2)
    NetworkNoise(nn.Sequential(layer)).set_sample(torch.tensor([[1.0], [-3.0]]))
    y = layer(torch.tensor([[[1.0], [2.0]], [[3.0], [4.0]]]))
    y.sum().backward()
    assert y.flatten().tolist() == [3, -10, 9, -20]
    assert layer.weight_sigma.grad.item() == 1 - 6 + 3 - 12


def test_only_the_noisy_modules_change_mode():
    network = user_noise_layers.PlainNetwork(user_noise_layers.BaseLayer, 2, 3).eval()
    NetworkNoise(network).resample()
    assert (network.noisy.training, network.dropout.training) == (True, False)


def test_noise_attribute_may_mix_floats_and_tensors():
    class MixedNoise(nn.Module):
        def reset_noise(self):
            self.eps = (torch.randn(()).item(), torch.randn(1))

        def forward(self, x):
            return x * self.eps[0] + self.eps[1]

    network = nn.Sequential(MixedNoise())
    noise = NetworkNoise(network)
    assert noise.sample(3).shape == (3, 2)
    noise.set_sample(torch.tensor([[2.0, 10.0], [3.0, 20.0]]))
    assert network(torch.ones(2, 1)).flatten().tolist() == [12, 23]


class LearnedNoise(user_noise_layers.ParameterNoise):
    def allocate_noise(self):
        self.eps = nn.Parameter(torch.zeros(self.shape))


class PrecomputedWeight(user_noise_layers.BaseLayer):
    def reset_noise(self):
        self.weight = self.weight_mu + self.weight_sigma * torch.randn(self.shape)


class ResetWithArgument(user_noise_layers.BaseLayer):
    def reset_noise(self, scale):
        self.eps.normal_(std=scale)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (LearnedNoise, "eps is resampled as noise"),
        (PrecomputedWeight, "weight is computed from"),
        (ResetWithArgument, "no arguments"),
    ],
)
def test_unsupported_layer_error_names_the_layer(layer, reason):
    with pytest.raises(UsageError, match=f"{layer.__name__}.*{reason}"):
        list_noise_tensors(nn.Sequential(layer(2, 3)))
