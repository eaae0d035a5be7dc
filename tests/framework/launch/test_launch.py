import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
from tiny_runs import (
    USER_MODULE_SOURCE,
    assert_same_run,
    have_same_weights,
    load_checkpoint_part,
    make_settings,
    read_files,
    resume,
    train,
    train_with_early_best,
)

import noisyrl
from noisyrl import UsageError
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.launch import provenance
from noisyrl.framework.launch.launch import start_run

pytestmark = pytest.mark.usefixtures("no_curves")


def test_the_summary_and_tables_describe_the_run(tmp_path):
    run = train(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["steps"], summary["updates"], summary["engine"]) == (240, (240 - 60) // 8, "eager")
    assert summary["last_return"] == run.evals["mean_return"].iloc[-1]
    assert summary["versions"]["gymnasium"] == gym.__version__
    assert run.evals["step"].tolist() == [80, 160, 240]
    assert run.metrics["step"].tolist() == [40, 80, 120, 160, 200, 240]
    assert (run.episodes["step"] == 2 * run.episodes.groupby("env")["length"].cumsum()).all()


def test_best_return_comes_from_held_out_episodes(tmp_path):
    run = train_with_early_best(tmp_path)
    scores = run.evals.set_index("step")["mean_return"]  # continuous, so only the same episodes give the same score
    assert run.summary["best_step"] == load_checkpoint_part(run, "best")["step"] == scores.idxmax() != 240
    assert (scores - run.summary["best_return"]).abs().min() > 1e-9


def test_without_out_each_run_gets_a_new_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {train(None, {"train.total_steps": 8}).path for _ in range(2)}
    assert paths == set(Path("runs").iterdir())
    assert len(paths) == 2


@pytest.mark.parametrize("algorithm", ["dqn", "noisy_a3c"])
def test_an_extended_run_keeps_its_schedules_and_its_config_reproduces_it(tmp_path, algorithm):
    extended = resume(train(tmp_path / "a", {"algo.final_lr_factor": 0.1}, algorithm), {"train.total_steps": 400})
    assert extended.summary["steps"] == 400
    assert extended.stored_config().values["train.schedule_steps"] == 240
    assert_same_run(extended, noisyrl.train(extended.path / "config.yaml", out=tmp_path / "b", progress=False))


def test_without_evaluation_the_best_checkpoint_is_the_last_after_an_extension(tmp_path):
    run = resume(train(tmp_path, {"eval.episodes": 0}), {"train.total_steps": 320})
    assert load_checkpoint_part(run, "best")["step"] == 320
    assert have_same_weights(load_checkpoint_part(run, "best"), load_checkpoint_part(run, "last"))


def test_resuming_a_finished_run_changes_nothing(tmp_path, caplog):
    before = read_files(train(tmp_path))
    resume(tmp_path)
    assert read_files(tmp_path) == before
    assert "A larger train.total_steps extends it" in caplog.text


def test_a_run_that_reached_stop_at_return_resumes_once_it_is_unset(tmp_path, caplog):
    assert train(tmp_path, {"train.stop_at_return": 1}).summary["steps"] == 80
    assert resume(tmp_path, {"train.total_steps": 320}).summary["steps"] == 80
    assert "train.stop_at_return=null extends it" in caplog.text
    assert resume(tmp_path, {"train.stop_at_return": None}).summary["steps"] == 240


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algo.hidden": [9]}, "algo.hidden cannot change"),
        ({"train.seed": 1}, "train.seed cannot change"),
        ({"train.total_steps": 100}, "below the 240 steps"),
        ({"train.total_steps": 300, "env.kwargs.colour": 1}, "colour"),
    ],
)
def test_a_rejected_resume_changes_nothing(tmp_path, overrides, message):
    before = read_files(train(tmp_path))
    with pytest.raises(UsageError, match=message):
        resume(tmp_path, overrides)
    assert read_files(tmp_path) == before


def test_a_run_killed_before_its_first_checkpoint_restarts(tmp_path):
    expected_run = train(tmp_path / "expected")
    (tmp_path / "interrupted").mkdir()
    (tmp_path / "interrupted/config.yaml").write_bytes((expected_run.path / "config.yaml").read_bytes())
    assert_same_run(expected_run, resume(tmp_path / "interrupted"))


@pytest.fixture
def set_free_space(monkeypatch):
    monkeypatch.setattr("noisyrl.framework.launch.saver.SMALL_REPLAY_BYTES", 100)
    return lambda free_bytes: monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free_bytes))


def test_a_large_replay_is_kept_by_default_so_an_extension_is_exact(tmp_path, set_free_space):
    set_free_space(10**6)
    expected_run = train(tmp_path / "expected", {"train.total_steps": 320, "train.schedule_steps": 240})
    assert_same_run(expected_run, resume(train(tmp_path / "extended"), {"train.total_steps": 320}))


@pytest.mark.parametrize(("keep_replay", "free_bytes", "cause"), [(None, 1000, "disk"), (False, 10**6, "keep_replay")])
def test_a_dropped_replay_refills(tmp_path, set_free_space, caplog, keep_replay, free_bytes, cause):
    caplog.set_level(logging.INFO, "noisyrl")
    set_free_space(free_bytes)
    assert (
        load_checkpoint_part(train(tmp_path / "kept", {"checkpoint.keep_replay": True}), "last", "replay") is not None
    )
    run = train(tmp_path / "dropped", {"checkpoint.keep_replay": keep_replay})
    assert re.search(f"Dropping the replay.*{cause}", caplog.text)
    assert not list(run.path.glob("checkpoints/*replay*"))
    updates = run.summary["updates"]
    assert resume(run, {"train.total_steps": 340}).summary["updates"] == updates + (100 - 60) // 8
    assert "It refills" in caplog.text


def test_a_config_too_large_to_parse_is_rejected_before_the_run_directory_exists(tmp_path):
    with pytest.raises(UsageError, match="10,000 values"):
        train(tmp_path / "a", {"env.id": "FrozenLake-v1", "env.kwargs.desc": ["SG"] + ["FF"] * 10_000})
    assert not (tmp_path / "a").exists()


@pytest.fixture
def project(tmp_path, monkeypatch, unload_modules):
    directory = tmp_path / "project"
    (directory / "package").mkdir(parents=True)
    for name, text in {
        "custom.py": USER_MODULE_SOURCE,
        "package/__init__.py": "",
        "package/inner.py": USER_MODULE_SOURCE,
    }.items():
        (directory / name).write_text(text)
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize(
    "overrides",
    [
        {"plugins": ["custom.py"], "env.id": "custom-v0"},
        {"plugins": ["custom"], "env.id": "custom-v0"},
        {"plugins": ["package.inner"], "env.id": "package.inner-v0"},
        {"env.id": "custom:custom-v0"},
        {"env.id": "custom.py:Pole"},
        {"env.id": "package.inner:Pole"},
        {"env.wrappers": [{"name": "custom:Wrap"}]},
    ],
    ids=str,
)
def test_a_custom_environment_works_from_another_directory(tmp_path, project, monkeypatch, unload_modules, overrides):
    train("run", overrides | {"train.total_steps": 16}).path.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    unload_modules()
    assert len(noisyrl.evaluate("moved", 3).returns) == 3
    unload_modules()
    assert resume("moved", {"train.total_steps": 32}).summary["steps"] == 32


def test_resume_accepts_a_moved_plugin_and_reports_an_edited_one(project, unload_modules, caplog):
    run = train("run", {"env.id": "custom.py:Pole", "train.total_steps": 16})
    Path("custom.py").rename("package/custom.py")
    unload_modules()
    with pytest.raises(UsageError, match="add plugins=NEW_PATH"):
        resume(run, {"train.total_steps": 32})
    original_hashes = run.summary["code_hashes"]
    resume(run, {"train.total_steps": 32, "plugins": "package/custom.py"})
    assert run.summary["code_hashes"] == original_hashes
    assert not [record for record in caplog.records if record.name == provenance.log.name]
    Path("package/custom.py").write_text(USER_MODULE_SOURCE + "# edited\n")
    resume(run, {"train.total_steps": 48})
    assert run.summary["code_hashes"] != original_hashes
    (warning,) = [record for record in caplog.records if record.name == provenance.log.name]
    assert "The code of custom.py has changed" in warning.message


def test_an_environment_passed_as_a_lambda_must_be_passed_again(tmp_path):
    make_env = lambda: gym.make("CartPole-v1", max_episode_steps=5)  # noqa: E731
    run = train(tmp_path, env=make_env)
    with pytest.raises(UsageError, match="Pass it again"):
        resume(run, {"train.total_steps": 280})
    assert set(resume(run, {"train.total_steps": 280}, env=make_env).episodes["length"]) == {5}
    assert noisyrl.evaluate(run, 2, env=make_env).lengths == [5, 5]


def test_may_compile_false_selects_the_traced_engine(tmp_path, monkeypatch, no_curves):
    monkeypatch.setattr("noisyrl.framework.engine.choice.MIN_UPDATES_TO_COMPILE", 1)
    monkeypatch.setattr("noisyrl.framework.engine.choice.has_compiler", lambda: True)
    config = load_config("dqn", make_settings("dqn", {"train.engine": "auto"}))
    assert start_run(config, tmp_path, progress=False, may_compile=False).summary["engine"] == "traced"


def test_a_key_that_only_shares_a_prefix_with_a_mutable_key_cannot_change(tmp_path):
    run = train(tmp_path, {"algo.name": "warmup_dqn"})
    with pytest.raises(UsageError, match=r"algo\.lr_warmup cannot change"):
        resume(run, {"train.total_steps": 300, "algo.lr_warmup": 5})
