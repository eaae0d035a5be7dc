import numpy as np
import pytest
import torch
import toys

import noisyrl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

DEVICE = "cuda"


def make_image_env():
    return toys.Sampled(toys.spaces.Box(0, 255, (40, 40, 3), np.uint8))


TASKS = {
    "epsilon": ("dqn", toys.Masked, {}),
    "replay": ("noisy_dueling_dqn", toys.Masked, {"reward_scale": None}),
    "a3c": ("a3c", toys.Masked, {}),
    "noisy a3c": ("noisy_a3c", toys.Masked, {}),
    "images": ("noisy_dqn", make_image_env, {"env__frame_stack": 2}),
}


def load_weights(run):
    return toys.flatten_parameters(noisyrl.load(run, "last").network)


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("task", TASKS)
def test_train_resume_and_evaluate(task, engine, tmp_path):
    algorithm, env, settings = TASKS[task]
    settings = settings | {"train__device": DEVICE, "train__engine": engine, "train__schedule_steps": 192}
    uninterrupted = toys.train(tmp_path / "whole", algorithm, env, **settings)
    run = toys.train(tmp_path / "halves", algorithm, env, train__total_steps=96, **settings)
    halfway = load_weights(run)
    noisyrl.resume(run, {"train.total_steps": 192}, env=env, progress=False)
    assert (run.summary["steps"], run.summary["engine"]) == (192, engine)
    assert not torch.equal(load_weights(run), halfway)
    # Not bit for bit: a GPU's convolutions and scatters may sum in any order.
    assert (load_weights(run) - load_weights(uninterrupted)).norm() < 0.05 * (
        load_weights(uninterrupted) - halfway
    ).norm()

    on_gpu = {"train.device": DEVICE}
    for overrides in (on_gpu, {}):
        assert noisyrl.evaluate(run, 3, overrides=overrides, env=env).returns == [15] * 3
    agent, (observation, _) = noisyrl.load(run, overrides=on_gpu), env().reset(seed=0)
    assert next(agent.network.parameters()).device.type == DEVICE
    assert agent.act(observation) in range(3)


@pytest.mark.parametrize("algorithm", ["dueling_dqn", "noisy_a3c"])
def test_traced_gpu_gradient_matches_the_eager_cpu_gradient(algorithm):
    cpu = toys.build_components(algorithm, toys.Masked, train__engine="eager")
    gpu = toys.build_components(algorithm, toys.Masked, train__engine="traced", train__device=DEVICE)
    batch = toys.collect_batch(cpu)
    np.testing.assert_allclose(
        *(run.learner.compute_gradients(batch, 0).flat for run in (gpu, cpu)), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(("first", "second"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_run_resumes_on_another_device(first, second, tmp_path):
    run = toys.train(tmp_path, train__device=first, train__total_steps=96)
    noisyrl.resume(run, {"train.total_steps": 192, "train.device": second}, progress=False)
    assert run.summary["updates"] == 20
