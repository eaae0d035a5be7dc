import math

import numpy as np
import pytest
import torch
import toys
from torch.testing import assert_close

import noisyrl
from noisyrl import RunError
from noisyrl.algos.dqn import DQN
from noisyrl.framework.algorithm import Phase
from noisyrl.framework.networks.weights import export_weights, import_weights

ENGINES = ["eager", "traced"]


@noisyrl.register("algorithm", "toy_two_phases")
class TwoPhases(DQN):
    def phases(self):
        return [
            Phase(self.loss, lambda network: network.body.parameters(), "body", period=2),
            Phase(self.head_loss, lambda network: network.head.parameters(), "head", lr=0.5, period=4),
        ]

    def head_loss(self, online, target, batch):
        return online.head.bias.sum() * batch.progress.sqrt()


def snapshot_state(learner):
    optimisers = learner.state_dict()["optimisers"]
    moments = [{name: moment.numpy().copy() for name, moment in adam.items()} for adam in optimisers]
    return [export_weights(learner.network), export_weights(learner.target), moments, learner.update_count]


@pytest.mark.parametrize("engine", ENGINES)
def test_updates_match_a_reference_torch_loop(engine):
    overrides = {"lr": 0.01, "final_lr_factor": 0.5, "max_grad_norm": 0.5, "target_sync_updates": 2, "target_tau": 0.25}
    run = toys.build_components("dqn", train__engine=engine, reward_scale=0.5, **overrides)
    online, target = run.blueprint.build_network(), run.blueprint.build_network()
    optimiser = torch.optim.Adam(online.parameters())
    for update in range(1, 7):
        batch, progress = toys.collect_batch(run), update / 8
        run.learner.update(batch, progress)
        data = toys.to_tensors(batch)
        td_target = 0.5 * data["reward"] + data["discount"] * target({"part0": data["next_obs/part0"]}).detach().amax(1)
        q = online({"part0": data["obs/part0"]})[range(8), data["action"]]
        optimiser.zero_grad()
        torch.nn.functional.huber_loss(q, td_target).backward()
        torch.nn.utils.clip_grad_norm_(online.parameters(), 0.5)
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - progress / 2)
        optimiser.step()
        if update % 2 == 0:
            for old, new in zip(target.parameters(), online.parameters(), strict=True):
                old.data.lerp_(new.data, 0.25)
    assert_close(toys.flatten_parameters(run.network), toys.flatten_parameters(online))
    assert_close(toys.flatten_parameters(run.learner.target), toys.flatten_parameters(target))


@pytest.mark.parametrize("num_envs", [1, 16])
def test_target_sync_period_is_independent_of_num_envs(num_envs):
    for step_count, is_synced in [(192, True), (208, False)]:
        overrides = {"env__num_envs": num_envs, "train__total_steps": step_count, "train__engine": "eager"}
        learner = toys.run_trainer(target_sync_updates=5, target_tau=1.0, **overrides).learner
        assert learner.update_count == (step_count - 32) // 8
        assert (
            torch.equal(toys.flatten_parameters(learner.target), toys.flatten_parameters(learner.network)) == is_synced
        )


@pytest.mark.parametrize("engine", ENGINES)
def test_target_sync_copies_buffers(engine):
    learner = toys.run_trainer(components__network="toy_batch_norm", target_tau=1.0, train__engine=engine).learner
    assert learner.network.body[-1].num_batches_tracked == learner.update_count == 20
    assert learner.network.encoder.parts["part0"].standardise.mean.all()
    assert_close(learner.target.state_dict(), learner.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("network", ["q", "toy_batch_norm"])
@pytest.mark.parametrize("nan_key", ["reward", "obs/part0"])
def test_non_finite_update_changes_no_state(nan_key, network, engine):
    run = toys.build_components("dqn", components__network=network, train__engine=engine)
    batch = toys.collect_batch(run)
    run.learner.update(batch, 0)
    before = snapshot_state(run.learner)
    batch[nan_key][3] = math.nan
    with pytest.raises(RunError, match="loss of update 2 is nan"):
        run.learner.update(batch, 0)
    np.testing.assert_equal(snapshot_state(run.learner), before)


@pytest.mark.parametrize("engine", ENGINES)
def test_non_finite_phase_rolls_back_earlier_phases(engine):
    run = toys.build_components("toy_two_phases", train__engine=engine)
    batch = toys.collect_batch(run)
    for _ in range(3):
        run.learner.update(batch, 0.25)
    before = snapshot_state(run.learner)
    with pytest.raises(RunError, match="head/loss of update 4 is nan"):
        run.learner.update(batch, -0.25)
    np.testing.assert_equal(snapshot_state(run.learner), before)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_phase_has_separate_parameters_lr_and_period(engine):
    run = toys.build_components("toy_two_phases", train__engine=engine, target_sync_updates=3, target_tau=1.0)
    batch, bias, changed = toys.collect_batch(run), run.network.head.bias.detach().clone(), []
    modules = [run.network.body, run.network.head, run.learner.target]
    for _ in range(4):
        before = [toys.flatten_parameters(part) for part in modules]
        run.learner.update(batch, 0.25)
        changed.append(
            [not torch.equal(toys.flatten_parameters(part), old) for part, old in zip(modules, before, strict=True)]
        )
    assert changed == [[0, 0, 0], [1, 0, 0], [0, 0, 1], [1, 1, 0]]
    assert_close(run.network.head.bias.detach(), bias - 0.5)
    assert {"body/loss", "head/loss"} < run.learner.pop_metrics().keys()


@pytest.mark.parametrize("engine", ENGINES)
def test_gradients_from_one_learner_applied_by_another_equal_an_update(engine):
    reference, worker, driver = (toys.build_components("noisy_a3c", train__engine=engine) for _ in range(3))
    for _ in range(2):
        batch = toys.collect_batch(reference)
        reference.learner.update(batch, 0)
        worker.learner.weights.load(driver.learner.weights.export())
        gradients = worker.learner.compute_gradients(batch, 0)
        assert torch.equal(toys.flatten_parameters(worker.network), toys.flatten_parameters(driver.network))
        driver.learner.apply_gradients(gradients, 0)
    assert_close(toys.flatten_parameters(driver.network), toys.flatten_parameters(reference.network))
    assert driver.learner.pop_metrics() == pytest.approx(reference.learner.pop_metrics())
    gradients.flat[0] = math.inf
    with pytest.raises(RunError, match="grad_norm of update 3 is inf"):
        driver.learner.apply_gradients(gradients, 0)
    assert_close(toys.flatten_parameters(driver.network), toys.flatten_parameters(reference.network))


@pytest.mark.parametrize("engine", ENGINES)
def test_restored_learner_continues_bit_identically(engine):
    run, restored = (toys.build_components("noisy_dueling_dqn", train__engine=engine) for _ in range(2))
    batch = toys.collect_batch(run)
    for _ in range(2):
        run.learner.update(batch, 0)
    state = run.learner.state_dict() | {"optimisers": snapshot_state(run.learner)[2], "metric_sums": {}}
    import_weights(restored.network, export_weights(run.network))
    restored.learner.load_state_dict(state)
    for learner in (run.learner, restored.learner) * 3:
        learner.update(batch, 0)
    np.testing.assert_equal(snapshot_state(restored.learner), snapshot_state(run.learner))


def test_buffers_changed_by_a_worker_are_copied_to_the_driver():
    worker, driver = (toys.build_components(components__network="toy_batch_norm") for _ in range(2))
    driver.network.reward_scale.fill_(3.0)  # newer than the worker's, so it must not be overwritten
    driver.learner.apply_gradients(worker.learner.compute_gradients(toys.collect_batch(worker), 0.0), 0.0)
    assert worker.network.body[-1].running_mean.any()
    assert torch.equal(driver.network.body[-1].running_mean, worker.network.body[-1].running_mean)
    assert driver.network.reward_scale == 3.0
