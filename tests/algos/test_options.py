"""Each option has one implementation, so it works with every algorithm that has its key."""

import numpy as np
import pytest
import torch
import toys

from noisyrl.framework.networks.weights import export_weights

ALL_OPTIONS = {
    "noise": "factorised",
    "dueling": True,
    "double_q": True,
    "n_step": 3,
    "components__replay": "prioritised",
}


@pytest.mark.parametrize("distribution", ["none", "categorical", "quantile"])
@pytest.mark.parametrize("algorithm", ["soft_q", "bootstrapped_dqn"])
def test_learns_with_every_option_enabled(algorithm, distribution):
    specific = {"temperature": 0.2, "final_temperature_factor": 1} if algorithm == "soft_q" else {"heads": 3}
    atoms = {"none": {}, "categorical": {"atoms": 11, "value_range": 2}, "quantile": {"atoms": 4}}[distribution]
    short_run = {"gamma": 0.2, "lr": 0.02, "batch_size": 32, "train__total_steps": 800, "train__engine": "eager"}
    trainer = toys.run_trainer(
        algorithm, toys.DiscreteBandit, distribution=distribution, **ALL_OPTIONS, **atoms, **specific, **short_run
    )
    scores = trainer.learner.network.eval().scores(toys.to_tensors({"part0": np.arange(3)}))
    assert scores.argmax(-1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("algorithm", ["soft_q", "bootstrapped_dqn", "a2c", "ppo", "pqn", *toys.CONTINUOUS])
def test_noise_is_trained_and_changes_the_actions(algorithm):
    env = toys.ContinuousBandit if algorithm in toys.CONTINUOUS else toys.DiscreteBandit
    run = toys.build_components(algorithm, env, noise="factorised", sigma0=2, eval__noise=True, train__engine="eager")
    assert len(np.unique(toys.sample_actions(run, exploring=False), axis=0)) > 1
    before, batch = export_weights(run.network), toys.collect_batch(run)
    for _ in range(3):
        run.learner.update(batch, 0)
    changed = {
        name: (after != before[name]).any() for name, after in export_weights(run.network).items() if "sigma" in name
    }
    assert len(changed) >= 4
    assert all(changed.values()), changed


@pytest.mark.parametrize("shared_body", [False, True])
@pytest.mark.parametrize(("algorithm", "body"), [("dueling_dqn", "body"), ("a2c", "actor")])
def test_state_value_trains_the_other_body_only_if_shared(algorithm, body, shared_body):
    network, values = toys.build_components(algorithm, shared_body=shared_body).network, []
    network.value.register_forward_hook(lambda _, inputs, output: values.append(output))
    observation = {"part0": torch.tensor([[1.0, -2.0]])}
    network(observation)
    values[0].sum().backward()
    assert (getattr(network, body).linear0.weight.grad is not None) == shared_body
    if algorithm == "a2c":
        assert torch.equal(network.state_value(observation), values[0][:, 0])
