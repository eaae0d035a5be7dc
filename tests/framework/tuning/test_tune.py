"""End-to-end studies on an environment whose episodes have one step and return `env.kwargs.reward`."""

import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from tiny_runs import read_files

import noisyrl
from noisyrl.framework.config.parsing import read_yaml

ENVIRONMENT = """
import time

import gymnasium as gym


class ConstantReward(gym.Env):
    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0, delay=0):
        self.reward, self.delay = reward, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        time.sleep(self.delay)
        return 0, float("nan") if self.reward < 0 else self.reward, True, False, {}
"""
SOURCE = """
extends: q_learning
env: {id: "constant.py:ConstantReward", num_envs: 1, kwargs: {reward: 1, delay: 0}}
train: {total_steps: 40}
eval: {every_steps: 4, episodes: 1}
"""
REWARD_SEARCH = {"env.kwargs.reward": [-1, 1, 2, 3]}


def block_forever(*args, **options):
    time.sleep(600)


@pytest.fixture
def tune(tmp_path, monkeypatch, unload_modules, no_curves):
    (tmp_path / "constant.py").write_text(ENVIRONMENT)
    (tmp_path / "source.yaml").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("noisyrl.framework.tuning.result.save_figure", lambda *args, **options: None)

    def run(overrides=None, out="study", **options):
        defaults = {"search": REWARD_SEARCH, "only": True, "seeds": 1, "confirm": 0, "jobs": 1, "progress": False}
        return noisyrl.tune("source.yaml", overrides, out, **defaults | options)

    return run


def test_the_best_trial_is_confirmed_on_held_out_seeds_and_its_config_is_portable(
    tune, tmp_path, monkeypatch, unload_modules
):
    tuning = tune({"train.seed": 10}, seeds=2, confirm=4, jobs=2)
    trials = tuning.trials.set_index("env.kwargs.reward").sort_index()
    assert list(trials["status"]) == ["failed", "complete", "complete", "complete"]
    assert "reward is nan" in trials["error"][-1]
    assert list(trials["by_seed"][1:]) == [[1, 1], [2, 2], [3, 3]]
    assert trials["trial"][1] == 0
    scores = tuning.confirmation.runs.groupby(["agent", "score"])["seed"].agg(sorted).to_dict()
    assert scores == {("source", 1): [12, 13, 14, 15], ("tuned", 3): [12, 13, 14, 15]}
    assert tuning.verdict.startswith("Tuning helped")
    assert tuning.verdict in tuning.best_config.read_text()
    assert [axes.get_xlabel() for axes in tuning.figure.axes] == ["trial", "env.kwargs.reward"]
    assert not list((tmp_path / "study").glob(".trials/*"))

    best = tuning.best_config.resolve()
    unload_modules()
    monkeypatch.chdir(tmp_path.parent)
    assert noisyrl.train(best, out=tmp_path / "again", progress=False).summary["best_return"] == 3


def test_a_project_is_relocatable(tune, tmp_path, unload_modules):
    before = noisyrl.train(tune(trials=1).best_config, out="before", progress=False)
    (moved := tmp_path / "moved").mkdir()
    for name in ("constant.py", "study"):
        (tmp_path / name).rename(moved / name)
    unload_modules()
    assert noisyrl.train("moved/study/best.yaml", out="a", progress=False).summary["best_return"] == 1
    with pytest.raises(noisyrl.UsageError, match="add plugins=NEW_PATH"):
        noisyrl.train(before.path / "config.yaml", out="b")
    rerun = noisyrl.train(before.path / "config.yaml", ["plugins=moved/constant.py"], "b", progress=False)
    assert rerun.stored_config().values["plugins"] == [str(moved / "constant.py")]
    with pytest.raises(noisyrl.UsageError, match=r"is a study.*best\.yaml"):
        noisyrl.load("moved/study")


def test_too_few_confirmation_seeds_give_an_inconclusive_verdict(tune, cli):
    result = cli(
        "tune",
        "source.yaml",
        *["--search", "env.kwargs.reward=1,2", "--only", "--confirm=1", "--seeds=1", "--out", "s"],
    )
    assert result.status == 0, result.err
    assert "did not demonstrably help" in result.out
    assert "trial 1: 2" in result.err
    assert "trial 1: 2" not in result.out


def test_confirmation_is_skipped_if_the_source_is_best(tune):
    tuning = tune(search={"env.kwargs.reward": [2, 3]}, metric="return", goal="min", objective="score", confirm=4)
    assert list(tuning.trials["value"].sort_values()) == [1, 2, 3]
    assert (tuning.best_trial, tuning.confirmation) == (0, None)
    assert read_yaml(tuning.best_config)["env"]["kwargs"]["reward"] == 1


def test_a_resumed_study_matches_an_uninterrupted_one_and_prunes(tune):
    options = {"search": {"env.kwargs.reward": "0.0..1.0"}}
    uninterrupted = tune(out="uninterrupted", trials=8, **options).trials
    edited = tune(trials=3, **options).best_config
    edited.write_text("# user edit")
    resumed = tune(trials=8, **options).trials
    pd.testing.assert_frame_equal(uninterrupted.drop(columns="seconds"), resumed.drop(columns="seconds"))
    assert edited.with_name("best.edited-1.yaml").read_text() == "# user edit"
    rewards, is_pruned = uninterrupted["env.kwargs.reward"], uninterrupted["status"] == "pruned"
    limits = rewards.where(~is_pruned).expanding(4).quantile(0.25).shift()
    assert is_pruned.any()
    assert list(is_pruned) == list(rewards < limits)


def test_resuming_with_different_settings_is_rejected(tune, tmp_path):
    tune(trials=1)
    before = read_files(tmp_path / "study")
    changes = {
        "algo.lr was 0.5": {"overrides": {"algo.lr": 0.1}},
        "the range of env.kwargs.reward": {"search": {"env.kwargs.reward": [1, 2]}},
        "metric was mean_return": {"metric": "return"},
        "goal was max": {"goal": "min"},
        "seeds was": {"seeds": 2},
        "constant.py has changed": {},
    }
    for message, options in changes.items():
        if not options:
            (tmp_path / "constant.py").write_text(f"{ENVIRONMENT}\nCHANGED = True")
        with pytest.raises(noisyrl.UsageError, match=message):
            tune(trials=2, **options)
    assert read_files(tmp_path / "study") == before


def test_a_study_with_only_failed_trials_reports_errors_and_can_restart(tune):
    with pytest.raises(noisyrl.RunError, match=r"(?s)All 2 trials failed.*2 x reward is nan"):
        tune({"env.kwargs.reward": -1}, search={"algo.lr": "0.1..1"}, trials=2)
    assert len(tune(trials=1).trials) == 1


def test_the_time_limit_stops_a_hung_trial(tune):
    start_time = time.monotonic()
    tuning = tune(search={"env.kwargs.delay": [0, 600]}, minutes=5 / 60)
    assert time.monotonic() - start_time < 8
    assert list(tuning.trials["trial"]) == [0]


def test_a_confirmation_timeout_explains_how_to_resume(tune, monkeypatch):
    tune(search={"env.kwargs.reward": [1, 2]})
    monkeypatch.setattr("noisyrl.framework.tuning.confirmation.compare", block_forever)
    tuning = tune(search={"env.kwargs.reward": [1, 2]}, confirm=4, minutes=3 / 60)
    assert tuning.confirmation is None
    assert "--trials 2" in tuning.verdict


def test_a_killed_study_keeps_its_trials_and_resumes(tune, tmp_path):
    command = "tune source.yaml --search env.kwargs.reward=1.0..2.0 --only --seeds 1 --jobs 1 --trials 999 --out study"
    with subprocess.Popen(
        [sys.executable, "-m", "noisyrl.scripts.cli", *command.split()], stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("trial 1:" in line for line in process.stderr)
        os.kill(process.pid, signal.SIGKILL)
        process.communicate(timeout=30)  # the pipe closes once the workers are gone too
    stored_trials = json.loads((tmp_path / "study" / "study.json").read_text())["trials"]
    trials = tune(search=["env.kwargs.reward=1.0..2.0"], trials=len(stored_trials) + 1).trials
    assert list(trials["trial"]) == list(range(len(stored_trials) + 1))
    assert list(trials["seconds"][:-1]) == [trial["seconds"] for trial in stored_trials]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "--trials"),
        ({"seeds": None}, "--seeds"),
        ({"confirm": None}, "--confirm"),
        ({"minutes": float("nan")}, "--minutes"),
        ({"goal": "high"}, "--goal"),
        ({"overrides": {"eval.episodes": 0}}, "--metric return"),
        ({"overrides": {"env.id": "Nowhere-v0"}}, "Nowhere"),
        ({"out": "."}, "not empty"),
        ({"space": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_invalid_input_is_rejected_before_the_study_is_created(tune, tmp_path, options, message):
    with pytest.raises(noisyrl.UsageError, match=message):
        tune(**options)
    assert not (tmp_path / "study").exists()


def test_an_unknown_metric_is_rejected_with_the_choices(tune):
    with pytest.raises(noisyrl.UsageError, match=r"no metric 'unknown'.*mean_return"):
        tune(metric="unknown")


def test_a_missing_extra_names_its_install_command(tune, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(noisyrl.UsageError, match=r"noisyrl\[tune\]"):
        tune()
