"""End-to-end tests of each algorithm."""

import pytest
import torch
import toys

from noisyrl.framework.networks.weights import export_weights

ACTOR_CRITICS = ("a3c", "noisy_a3c", "a2c", "ppo")


@pytest.mark.parametrize("algorithm", toys.ALGORITHMS)
def test_learns_a_discrete_task(algorithm):
    exploration = {"sigma0": 0.5, "noise_hold": "step"} if algorithm in toys.NOISY else {"epsilon_fraction": 0.8}
    exploration = {} if algorithm in ("hyper_dqn", "btr") else exploration
    overrides = {"temperature": 0.3} if algorithm == "soft_q" else {} if algorithm in ACTOR_CRITICS else exploration
    trainer = toys.run_trainer(algorithm, toys.DiscreteBandit, gamma=0.5, lr=0.01, train__total_steps=1600, **overrides)
    assert trainer.learner.network.eval().scores({"part0": torch.arange(3)}).argmax(-1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("algorithm", ["noisy_dqn", "noisy_dueling_dqn", "noisy_a3c"])
def test_one_update_changes_every_sigma(algorithm, engine):
    run = toys.build_components(algorithm, train__engine=engine)
    before = export_weights(run.network)
    run.learner.update(toys.collect_batch(run), 0)
    changed = {
        name: (after != before[name]).any() for name, after in export_weights(run.network).items() if "sigma" in name
    }
    assert len(changed) >= 4
    assert all(changed.values()), changed


@pytest.mark.parametrize("algorithm", [*toys.ALGORITHMS, *toys.CONTINUOUS])
def test_seed_determines_the_weights(algorithm):
    env, short_run = (
        toys.ContinuousBandit if algorithm in toys.CONTINUOUS else toys.Counter,
        {"train__total_steps": 64, "train__engine": "eager"},
    )
    first, repeated, other = (
        toys.flatten_parameters(toys.run_trainer(algorithm, env, train__seed=seed, **short_run).learner.network)
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    "algorithm", ["dqn", "noisy_dueling_dqn", "a3c", "noisy_a3c", "soft_q", "bootstrapped_dqn", "ppo", "pqn"]
)
def test_masked_action_is_never_collected(algorithm):
    overrides = {"temperature": 1.0} if algorithm == "soft_q" else {}
    fragment = toys.build_components(algorithm, toys.Masked, **overrides).collector.collect(50, 0, 0)
    masked_actions = fragment.observations["part0"][:-1, :, 1] % 3
    assert (fragment.actions != masked_actions).all()
    assert set(fragment.actions.ravel()) == {0, 1, 2}
