"""Given the same random numbers, every engine computes the same update."""

import math

import pytest
import torch
import toys
from torch.testing import assert_close

from noisyrl.framework.engine import build, native_library
from noisyrl.framework.engine.choice import configure_torch
from noisyrl.framework.engine.random_numbers import RandomNumberBuffer
from noisyrl.framework.engine.routine import Routine

needs_compiler = pytest.mark.skipif(not build.has_compiler(), reason="no C++ compiler")

ALGORITHMS = [*toys.ALGORITHMS, *toys.CONTINUOUS]
COMPILED = [pytest.param(name, marks=[] if name == "noisy_dueling_dqn" else [pytest.mark.slow]) for name in ALGORITHMS]
NORMALS = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
UNIFORMS = torch.rand(10_000, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def use_one_thread():
    with configure_torch(1):
        yield


def patch_eager_sampling(patch):
    """Each call of a routine reads its random numbers from the start of NORMALS and UNIFORMS."""
    offsets, call = {}, Routine.__call__

    def take_samples(samples, shape):
        start = offsets.get(id(samples), 0)
        offsets[id(samples)] = start + math.prod(shape)
        return samples[start : offsets[id(samples)]].view(shape)

    patch.setattr(Routine, "__call__", lambda routine: offsets.clear() or call(routine))
    for name, samples in (("randn", NORMALS), ("rand", UNIFORMS)):
        patch.setattr(torch, name, lambda *shape, samples=samples, **_: take_samples(samples, shape))
        patch.setattr(torch, f"{name}_like", lambda like, samples=samples: take_samples(samples, like.shape))


def fill_buffer(buffer):
    buffer.samples["normal"][0].copy_(NORMALS[: len(buffer.samples["normal"][0])])
    buffer.samples["uniform"][0].copy_(UNIFORMS[: len(buffer.samples["uniform"][0])])


def run_updates(algorithm, engine, env=None, **overrides):
    """The gradient of a first batch, and the weights after three, with the same random numbers in every update."""
    env = env or (toys.ContinuousBandit if algorithm in toys.CONTINUOUS else toys.Masked)
    overrides |= {"max_grad_norm": None, "normalise_observations": True}
    source = toys.build_components(algorithm, env, train__engine="eager", **overrides)
    blueprint, _ = toys.build_blueprint(algorithm, env, train__engine=engine, **overrides)
    learner, batches = (
        blueprint.build("learner", blueprint.build_network()),
        [toys.collect_batch(source) for _ in range(3)],
    )
    gradient = None
    with pytest.MonkeyPatch.context() as patch:
        if engine == "eager":
            patch_eager_sampling(patch)
        patch.setattr(RandomNumberBuffer, "refill", fill_buffer)
        for batch in batches:
            learner.update(batch, 0.5)
            if gradient is None:  # Adam's first moment is 0.1 * gradient
                gradient = 10 * torch.cat([adam["mean"] for adam in learner.state_dict()["optimisers"]])
    assert learner.engine_name == engine
    return gradient, [
        toys.flatten_parameters(network) for network in (learner.network, learner.target) if network is not None
    ]


def assert_agrees_with_eager(algorithm, engine, *env, **overrides):
    (gradient, weights), (expected, expected_weights) = (
        run_updates(algorithm, name, *env, **overrides) for name in (engine, "eager")
    )
    assert (expected != 0).float().mean() > 0.2
    assert_close(gradient, expected, rtol=1e-4, atol=1e-6 * expected.abs().max().item())
    assert_close(weights, expected_weights, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_traced_agrees_with_eager(algorithm):
    assert_agrees_with_eager(algorithm, "traced")


@pytest.mark.parametrize(
    ("algorithm", "env", "overrides"),
    [
        ("ppo", toys.ContinuousBandit, {"noise": "independent"}),
        ("sac", toys.ContinuousBandit, {"noise": "factorised", "components__replay": "prioritised"}),
        ("soft_q", toys.Masked, {"noise": "factorised", "distribution": "quantile", "temperature": 1.0}),
    ],
)
def test_traced_agrees_with_eager_with_several_random_operators(algorithm, env, overrides):
    assert_agrees_with_eager(algorithm, "traced", env, **overrides)


@pytest.mark.parametrize(
    ("algorithm", "engine"),
    [
        ("noisy_dueling_dqn", "traced"),
        ("noisy_a3c", "traced"),
        pytest.param("noisy_dueling_dqn", "compiled", marks=[needs_compiler, pytest.mark.slow]),
    ],
)
def test_engines_agree_on_stacked_images_and_categories(algorithm, engine):
    space = toys.spaces.Tuple([toys.spaces.Box(0, 255, (36, 36), "uint8"), toys.spaces.MultiDiscrete([2, 3])])
    assert_agrees_with_eager(algorithm, engine, lambda: toys.Sampled(space), env__frame_stack=2)


@needs_compiler
@pytest.mark.parametrize("algorithm", COMPILED)
def test_compiled_agrees_with_eager(algorithm):
    assert_agrees_with_eager(algorithm, "compiled")


@needs_compiler
def test_new_seed_or_hyperparameters_reuse_the_build(monkeypatch):
    load, packages = native_library.load_build, []
    monkeypatch.setattr(
        native_library, "load_build", lambda package, state: packages.append(package) or load(package, state)
    )
    run_updates("noisy_dueling_dqn", "compiled")
    monkeypatch.setattr(native_library, "write_build", lambda *_: pytest.fail("the graph was recompiled"))
    overrides = {"train__seed": 7, "lr": 3e-3, "gamma": 0.5, "target_tau": 0.5, "reward_scale": 2.0, "sigma0": 0.1}
    assert_agrees_with_eager("noisy_dueling_dqn", "compiled", **overrides)
    assert packages == [packages[0]] * 2


@pytest.mark.parametrize("engine", ["eager", "traced", pytest.param("compiled", marks=needs_compiler)])
def test_consecutive_updates_have_different_noise(engine):
    batch = toys.collect_batch(toys.build_components("noisy_dueling_dqn", toys.Masked))
    blueprint, _ = toys.build_blueprint("noisy_dueling_dqn", toys.Masked, train__engine=engine, lr=1e-30)
    learner, values = blueprint.build("learner", blueprint.build_network()), []
    for _ in range(6):
        learner.update(batch, 0)
        values.append(round(learner.pop_metrics()["mean_q"], 5))
    assert len(set(values)) == 6


@needs_compiler
def test_compiled_run_is_bit_reproducible():
    first, second = (
        toys.run_trainer("noisy_dueling_dqn", toys.Masked, train__engine="compiled").learner for _ in range(2)
    )
    assert (first.engine_name, first.update_count) == ("compiled", 20)
    assert torch.equal(toys.flatten_parameters(first.network), toys.flatten_parameters(second.network))
