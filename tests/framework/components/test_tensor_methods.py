"""`act_tensors` and `update_tensors` compose into one graph."""

import pytest
import torch
import toys

from noisyrl.framework.engine.routine import Engine, Routine


def train_in_one_graph(algorithm):
    """Each call acts, steps a bandit that rewards action 2, and updates. Returns the final Q-values."""
    overrides = {"env__num_envs": 32, "env__frame_stack": 2, "lr": 0.03, "train__engine": "eager"}
    run = toys.build_components(algorithm, **overrides)
    policy, learner = run.collector.policy, run.learner
    observation, is_first = {"part0": torch.ones(32, 2)}, torch.ones(32, dtype=torch.bool)

    def run_iteration():
        action, extras = policy.act_tensors(observation, is_first)
        stacks = policy.frame_stacks["part0"]
        step = {"action": action, "reward": (action == 2).float(), "discount": torch.zeros(32)}
        metrics, _ = learner.update_tensors(step | extras | {"obs/part0": stacks, "next_obs/part0": stacks})
        return [metrics["loss"], action]

    policy.begin_rollout(0, 0)
    routine = Routine(run_iteration, Engine("traced"), policy.generator, "the iteration", {"policy": policy})
    for _ in range(60):
        learner.load_hyperparameters(0.0)
        loss, _ = routine()
        learner.count_update({"loss": loss.item()})
    return run.network.eval().scores(policy.frame_stacks)[0].detach()


@pytest.mark.parametrize("algorithm", ["dqn", "bootstrapped_dqn"])
def test_traced_graph_of_acting_and_updating_learns(algorithm):
    scores = train_in_one_graph(algorithm)
    assert scores.argmax() == 2
    assert scores[2] == pytest.approx(1, abs=0.2)
