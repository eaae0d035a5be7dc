import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from tiny_runs import USER_MODULE_SOURCE, WALK_SETTINGS, load_checkpoint_part, train, train_with_early_best

import noisyrl
from noisyrl import UsageError

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_with_early_best(tmp_path_factory.mktemp("run"))


def test_act_returns_the_decoded_action_with_the_highest_q_value(run):
    agent = noisyrl.load(run)
    observations = np.random.default_rng(0).normal(size=(50, 2)) * 5
    actions = [agent.act(observation) for observation in observations]
    assert actions == [5 + agent.q_values(observation.tolist()).argmax() for observation in observations]
    assert set(actions) <= {5, 6}


def test_the_default_is_the_best_checkpoint(run):
    for agent, name, other in [(noisyrl.load(run), "best", "last"), (noisyrl.load(run, "last"), "last", "best")]:
        loaded = agent.network.state_dict()
        assert all(
            np.array_equal(loaded[key], array) for key, array in load_checkpoint_part(run, name)["network"].items()
        )
        assert not all(
            np.array_equal(loaded[key], array) for key, array in load_checkpoint_part(run, other)["network"].items()
        )


@pytest.mark.parametrize("reward_scale", [None, 0.01])
def test_q_values_are_in_reward_units(tmp_path, reward_scale):
    learning = {"algo.gamma": 0.5, "algo.lr": 0.05, "algo.final_lr_factor": 0.05, "algo.target_tau": 1.0}
    changes = {"env.kwargs": {"reward": 100.0, "max_episode_steps": 5}, "algo.reward_scale": reward_scale}
    update_schedule = {"algo.updates_per_step": 2, "algo.target_sync_updates": 1, "train.engine": "traced"}
    run = train(tmp_path, WALK_SETTINGS | learning | changes | update_schedule, "dqn")
    assert noisyrl.load(run, "last").q_values([0.1, -0.2]) == pytest.approx([200, 200], rel=0.05)


def test_a_loaded_agent_acts_as_in_evaluation(tmp_path):
    class StepLogger(gym.Wrapper):
        def reset(self, **options):
            self.observation, info = self.env.reset(**options)
            steps.append(None)
            return self.observation, info

        def step(self, action):
            steps.append((self.observation, action))
            self.observation, *rest = self.env.step(action)
            return self.observation, *rest

    untrained = {"algo.lr": 1e-9, "algo.hidden": [], "algo.plain_layers": 0, "env.frame_stack": 3, "env.num_envs": 1}
    steps, run = [], train(tmp_path, WALK_SETTINGS | untrained, "noisy_a3c")
    noisyrl.evaluate(run, 20, env=lambda: StepLogger(sys.modules["tiny_plugin"].Walk()))
    agent = noisyrl.load(run)
    replayed = [agent.reset() if step is None else agent.act(step[0]) for step in steps]
    assert replayed == [step and step[1] for step in steps]
    assert set(replayed) == {None, 5, 6}


def test_the_action_mask_is_applied(tmp_path):
    agent = noisyrl.load(train(tmp_path, {"env.id": "Taxi", "eval.episodes": 0}))
    for action, mask in enumerate(np.eye(6, dtype=np.int8)):
        assert agent.act(7, mask) == agent.act(7, {"action_mask": mask}) == action
        assert np.isfinite(agent.q_values(7, mask)).tolist() == mask.astype(bool).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([[0, 0, 0]], "shape"), ([[0, np.nan]], "is nan"), ([[0, 0], [1, 0]], "without action masks")],
)
def test_an_invalid_observation_is_rejected(run, arguments, message):
    with pytest.raises(UsageError, match=message):
        noisyrl.load(run).act(*arguments)


def test_a_policy_gradient_agent_has_no_q_values(tmp_path):
    with pytest.raises(UsageError, match="not value-based"):
        noisyrl.load(train(tmp_path, algorithm="a3c")).q_values(np.zeros(4))


def test_acting_needs_neither_ray_nor_the_environments_file(tmp_path, unload_modules):
    (tmp_path / "custom.py").write_text(USER_MODULE_SOURCE)
    config = train(tmp_path / "run", {"env.id": f"{tmp_path / 'custom.py'}:Pole"}).path / "config.yaml"
    config.write_text(config.read_text().replace("workers: 0", "workers: 2"))
    (tmp_path / "custom.py").unlink()
    code = "import sys, noisyrl; print(noisyrl.load('run').act([0, 0, 0, 0]), {'ray', 'matplotlib'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout in ("0 set()\n", "1 set()\n"), result.stderr
