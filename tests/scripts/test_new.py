from pathlib import Path

import pytest
from installing import pip_install, run_module
from tiny_runs import read_files

import noisyrl
from noisyrl.framework import registry


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch, unload_modules):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    registry._registered["algorithm"].pop("my_agent", None)


def test_generated_preset_trains_with_the_printed_command(cli, monkeypatch, no_curves):
    printed = cli("new", "my_agent").out
    assert set(map(str, read_files("my_agent"))) == {
        "my_agent.py",
        "my_agent.yaml",
        "test_my_agent.py",
        "pyproject.toml",
    }
    cd_command, train_command = (
        line.partition("#")[0].split() for line in printed.split("Next:\n")[1].splitlines()[:2]
    )
    monkeypatch.chdir(cd_command[1])
    assert cli(*train_command[1:], "train.total_steps=2000", "algo.value_penalty=0.01", "--out", "a").status == 0
    trained = noisyrl.Run("a")
    assert (trained.summary["engine"], trained.summary["updates"]) == ("traced", 125)
    assert trained.metrics["td_error"].iloc[-1] > 0


@pytest.mark.slow
def test_generated_tests_pass(cli):
    cli("new", "my_agent", "--out", "deep/in side")
    assert "4 passed" in run_module("pytest", "-q", cwd="deep/in side")


def test_installed_plugin_is_found_by_name_and_does_not_conflict_with_its_source(cli, monkeypatch, tmp_path, no_curves):
    cli("new", "my_agent", "--out", "mine")
    monkeypatch.syspath_prepend(pip_install("mine", tmp_path))
    for index, source in enumerate(["my_agent", "mine/my_agent.yaml"]):
        trained = cli("train", source, "train.total_steps=16", "train.engine=eager", "--out", index)
        assert trained.status == 0, trained.err
    assert "already registered" in cli("new", "my_agent").err


def test_new_accepts_an_empty_directory_and_never_overwrites(cli):
    Path("my_agent").mkdir()
    assert cli("new", "my_agent").status == 0
    Path("my_agent/my_agent.py").write_text("mine")
    before = read_files(".")
    for out, expected_text in [
        ("", "not an empty directory"),
        ("my_agent.py", "not an empty directory"),
        ("my_agent.py/a", "Cannot write"),
    ]:
        result = cli("new", "my_agent", "--out", Path("my_agent", out))
        assert result.status == 2
        assert expected_text in result.err
    assert read_files(".") == before
