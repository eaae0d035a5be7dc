"""The best checkpoint after a resume that changes the task."""

import shutil
import signal

import pytest
from tiny_runs import PLUGIN_PATH, load_checkpoint_part, resume, train

import noisyrl
from noisyrl import UsageError
from noisyrl.framework.training.events import Tick

pytestmark = pytest.mark.usefixtures("no_curves")

# Every policy gets the same return, so the later of two evaluations on one task wins the tie.
ENV_SOURCE = """
import gymnasium as gym

class ConstantReward(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=10.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, self.reward, self.step_count == 4, False, {}
"""
EXTENSION = {"train.total_steps": 160}


@pytest.fixture
def train_constant_env(tmp_path, unload_modules):
    (tmp_path / "constant.py").write_text(ENV_SOURCE)
    defaults = {"env.id": f"{tmp_path}/constant.py:ConstantReward", "train.total_steps": 80}
    return lambda overrides=None: train(tmp_path / "run", defaults | (overrides or {}))


@pytest.mark.parametrize(
    ("overrides", "expected"), [({"env.kwargs.reward": 1}, 4), ({"eval.max_episode_steps": 2}, 20)]
)
def test_the_best_is_rescored_when_settings_change(train_constant_env, overrides, expected):
    run = resume(train_constant_env(), EXTENSION | overrides)
    assert run.evals["mean_return"].tolist() == [40, expected]
    assert (load_checkpoint_part(run, "best")["step"], run.summary["best_return"]) == (160, expected)


def test_the_best_is_rescored_when_code_changes(train_constant_env, tmp_path, unload_modules):
    run = train_constant_env()
    (tmp_path / "constant.py").write_text(ENV_SOURCE.replace("reward=10.0", "reward=1"))
    unload_modules()
    assert resume(run, EXTENSION).summary["best_step"] == 160


def test_rescored_weights_stay_the_best_if_they_still_score_higher(train_constant_env, hooks, monkeypatch):
    run = train_constant_env({"plugins": [PLUGIN_PATH], "recorders": ["hooked"]})

    def reduce_reward(event):  # called after the stored weights are rescored
        monkeypatch.setattr(
            "constant.ConstantReward.reward", property(lambda self: 12.5, lambda self, reward: None), raising=False
        )

    hooks["event"] = reduce_reward
    resume(run, EXTENSION | {"env.kwargs.reward": 20})
    assert run.evals["mean_return"].tolist() == [40, 50]  # above the stale score, and below the rescored 80
    assert run.summary["best_step"] == 80


@pytest.mark.parametrize("overrides", [{"eval.episodes": 0}, {"eval.metric": "loss", "eval.goal": "min"}], ids=str)
def test_a_best_that_cannot_be_rescored_is_discarded(train_constant_env, overrides):
    run = train_constant_env(overrides if "eval.metric" in overrides else {})
    assert resume(run, EXTENSION | overrides | {"env.kwargs.reward": -1000}).summary["best_step"] == 160


def test_stop_at_return_ignores_a_return_from_other_settings(train_constant_env):
    run = train_constant_env(EXTENSION | {"train.stop_at_return": 40})
    assert run.summary["steps"] == 80
    assert resume(run, {"env.kwargs.reward": 1}).summary["steps"] == 160


def test_a_missing_best_checkpoint_does_not_fall_back_to_last(tmp_path, hooks):
    hooks["event"] = lambda event: isinstance(event, Tick) and event.step == 16 and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "early", {"plugins": [PLUGIN_PATH], "recorders": ["hooked"]})
    hooks.clear()
    finished = resume(shutil.copytree(tmp_path / "early", tmp_path / "finished"))
    (finished.path / "checkpoints/best.json").unlink()
    for run, cause in ((tmp_path / "early", "unfinished"), (finished.path, r"best\.json is missing")):
        for open_best in (
            noisyrl.load,
            noisyrl.evaluate,
            lambda run: train(tmp_path / "new", {"train.init_from": run}),
        ):
            with pytest.raises(UsageError, match=f"no 'best' checkpoint.*{cause}"):
                open_best(run)
        assert noisyrl.load(run, "last").act([0, 0, 0, 0]) in (0, 1)
