"""An exported model returns the agent's actions, on observations from real episodes."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
import toys
from gymnasium import spaces

import noisyrl
from noisyrl.envs.lookup import find_spec
from noisyrl.framework.components.policies import GreedyPolicy

pytestmark = pytest.mark.usefixtures("no_curves")

MUNCHAUSEN = str(Path(__file__).parents[3] / "examples/munchausen_dqn.py")
DICT_SPACE = spaces.Dict(goal=spaces.Discrete(4, start=2), image=spaces.Box(0, 255, (8, 8, 3), np.uint8))
ASYMMETRIC_BOX = spaces.Box(np.float32([[1], [-8]]), np.float32([[1.5], [-2]]))
CASES = {
    "vector": ("rainbow", lambda: gym.make("CartPole-v1"), {"eval__noise": True, "sigma0": 1.0}),
    "image": ("dqn", lambda: gym.make(find_spec("MinAtar/Breakout-v0")), {}),
    "dict with an image": ("ppo", lambda: toys.Sampled(DICT_SPACE, spaces.MultiDiscrete([2, 3], start=[1, -1])), {}),
    "continuous": ("sac", lambda: toys.Sampled(action_space=ASYMMETRIC_BOX), {}),
    "implicit quantiles": (
        "btr",
        lambda: toys.Sampled(spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(12)),
        {"encoder": "impala", "impala_channels": [4], "normalise_pixels": True},
    ),
    "lookup": ("hyper_dqn", lambda: gym.make("Taxi-v4"), {}),
    "batch renormalisation": ("crossq", lambda: toys.Sampled(action_space=ASYMMETRIC_BOX), {}),
    "masked table": ("q_learning", lambda: gym.make("Taxi-v4"), {}),
    "stacked": ("bootstrapped_dqn", toys.Sampled, {"env__frame_stack": 2}),
}
SLOW_CASES = ("implicit quantiles", "continuous", "stacked")


# Runs a model on all rows of an .npz file, then on the first row, with torch and noisyrl imports blocked.
INFERENCE_SCRIPT = """
import sys
sys.modules.update(torch=None, noisyrl=None)
import numpy, onnxruntime
model, rows = sys.argv[1:]
session, arrays = onnxruntime.InferenceSession(model), dict(numpy.load(rows))
dtypes = {"tensor(float)": "float32", "tensor(int64)": "int64", "tensor(uint8)": "uint8", "tensor(bool)": "bool"}
feed = {port.name: arrays[port.name].astype(dtypes[port.type]) for port in session.get_inputs()}
assert session.get_outputs()[0].name == "action"
first = {name: array[:1] for name, array in feed.items()}
numpy.savez(rows, batch=session.run(None, feed)[0], first=session.run(None, first)[0])
"""


def run_exported_model(file, inputs):
    rows = file.with_name("rows.npz")
    np.savez(rows, **{name: [row[name] for row in inputs] for name in inputs[0]})
    subprocess.run([sys.executable, "-c", INFERENCE_SCRIPT, file, rows], check=True)
    with np.load(rows) as actions:
        return actions["batch"], actions["first"]


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_CASES)) for name in CASES]
)
def test_exported_actions_match_the_agent(case, tmp_path):
    algorithm, make_env, overrides = CASES[case]
    run = toys.train(tmp_path, algorithm, make_env, **overrides)
    agent, env, inputs, actions = noisyrl.load(run, overrides={"eval.noise": False}), make_env(), [], []
    env.action_space.seed(0)
    while len(inputs) < 1000:
        (observation, info), is_done = env.reset(seed=len(inputs)), False
        previous = observation
        agent.reset()
        while not is_done:
            actions.append(agent.act(observation, info))
            model_input = [previous, observation] if case == "stacked" else observation
            is_dict = isinstance(model_input, dict)
            named = (
                {f"observation.{key}": part for key, part in model_input.items()}
                if is_dict
                else {"observation": model_input}
            )
            inputs.append(named | info)
            previous = observation
            observation, _, terminated, truncated, info = env.step(env.action_space.sample())
            is_done = terminated or truncated
    file = noisyrl.export(run)
    batch_actions, single_actions = run_exported_model(file, inputs)
    assert len(np.unique(actions, axis=0)) > 1
    np.testing.assert_allclose(batch_actions, actions, atol=1e-4)
    assert all(env.action_space.contains(action) for action in batch_actions)
    np.testing.assert_allclose(single_actions, actions[:1], atol=1e-4)
    assert str(Path(noisyrl.__file__).parent).encode() not in file.read_bytes()


def test_the_model_rejects_nan_and_out_of_range_categories(tmp_path):
    space = spaces.Dict(goal=spaces.Discrete(4, start=2), position=spaces.Box(-1, 1, (2,)))
    file = noisyrl.export(toys.train(tmp_path, "dqn", lambda: toys.Sampled(space)))
    session = onnxruntime.InferenceSession(file)

    def choose_actions(goal, position):
        inputs = {"observation.goal": np.int64([2, goal]), "observation.position": np.float32([[0, 0], [0, position]])}
        return session.run(None, inputs)[0]

    assert choose_actions(5, 1.5).shape == (2,)
    for goal, position in [(1, 0), (6, 0), (2, np.nan), (2, -np.inf)]:
        with pytest.raises(Exception, match="observation_must_be_finite_and_its_categories_in_range"):
            choose_actions(goal, position)


def test_the_command_exports_a_plugins_agent(tmp_path, cli):
    overrides = {"plugins": [MUNCHAUSEN], "train.total_steps": 64, "eval.episodes": 0}
    run = noisyrl.train("munchausen_dqn", overrides, tmp_path / "run", progress=False)
    result = cli("export", run.path)
    assert (result.status, result.out, result.err) == (0, f"{run.path / 'policy.onnx'}\n", "")
    batch_actions, _ = run_exported_model(run.path / "policy.onnx", [{"observation": [0, 1, 0, -1]}])
    assert batch_actions.tolist() == [noisyrl.load(run).act([0, 1, 0, -1])]


@noisyrl.register("policy", "rarely_random")
class RarelyRandom(GreedyPolicy):
    def scores(self, observation):
        scores = super().scores(observation)
        return torch.where(torch.rand_like(scores[:, :1]) < 1e-4, -scores, scores)


@noisyrl.register("policy", "batch_dependent")
class BatchDependent(GreedyPolicy):
    def scores(self, observation):
        scores = super().scores(observation)
        return scores - 0.9 * scores.mean(0)


def test_a_batch_dependent_policy_is_rejected(tmp_path):
    with pytest.raises(noisyrl.RunError, match="across the batch axis"):
        noisyrl.export(toys.train(tmp_path, "dqn", components__policy="batch_dependent"))


@noisyrl.register("policy", "fixed_batch")
class FixedBatch(GreedyPolicy):
    def scores(self, observation):
        return super().scores(observation) + torch.zeros(len(observation["part0"]), 1)


def test_a_policy_that_fixes_the_batch_size_is_rejected(tmp_path):
    with pytest.raises(noisyrl.RunError, match="fixes the batch size"):
        noisyrl.export(toys.train(tmp_path, "dqn", components__policy="fixed_batch"))


def test_a_failed_export_leaves_no_file(tmp_path, monkeypatch):
    run = toys.train(tmp_path, "dqn", components__policy="rarely_random")
    with pytest.raises(noisyrl.RunError, match="must be deterministic"):
        noisyrl.export(run)
    with pytest.raises(noisyrl.UsageError, match=r"must end in \.onnx"):
        noisyrl.export(run, run.path / "config.yaml")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(noisyrl.UsageError, match=r"pip install 'noisyrl\[onnx\]'"):
        noisyrl.export(run)
    assert not list(run.path.glob("*.onnx"))


@noisyrl.register("policy", "step_counting")
class StepCountingPolicy(GreedyPolicy):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.memory["step_count"] = torch.zeros(())

    def choose(self, observation):
        self.memory["step_count"].add_(1)
        return super().choose(observation)


def test_error_for_a_stateful_policy_names_its_memory(tmp_path):
    run = toys.train(tmp_path, "dqn", components__policy="step_counting", train__engine="eager")
    with pytest.raises(noisyrl.RunError, match=r"may write to \['step_count'\] only if self\.exploring"):
        noisyrl.export(run)
