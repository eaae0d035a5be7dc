"""Runs the commands as subprocesses, through scripts/*.py and through the installed entry point."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_runs import USER_MODULE_SOURCE, load_checkpoint_part, make_cli_arguments

SCRIPTS = Path(__file__).parents[2] / "scripts"
ENTRY_POINT = Path(sys.executable).with_name("noisyrl")


def run_process(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("name", ["train", "resume", "eval", "plot", "report", "new", "check"])
def test_each_script_runs_its_command(name):
    assert f"Usage: noisyrl {name} " in run_process(sys.executable, SCRIPTS / f"{name}.py", "--help").stdout


def test_list_script_and_entry_point_print_the_same_output():
    listed = run_process(sys.executable, SCRIPTS / "list.py").stdout
    assert "noisy_dqn" in listed
    assert listed == run_process(ENTRY_POINT, "list").stdout


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_help_and_list_import_no_heavy_dependencies(argument):
    log = run_process(ENTRY_POINT, argument, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"torch", "ray", "matplotlib", "pandas", "gymnasium"}


def test_user_module_named_like_a_script_trains_stops_on_sigterm_and_evaluates(tmp_path):
    (tmp_path / "plot.py").write_text(USER_MODULE_SOURCE)
    train_arguments = make_cli_arguments(overrides={"env.id": "plot:Pole", "train.total_steps": 10**9})
    command = [sys.executable, SCRIPTS / "train.py", *train_arguments, "--out", "a"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        has_trained = any(line.startswith("step ") for line in process.stderr)
        process.terminate()
        remaining_stderr = process.stderr.read()
    assert has_trained
    assert process.returncode == 128 + signal.SIGTERM
    assert f"The last checkpoint is at step {load_checkpoint_part(tmp_path / 'a')['step']:,}." in remaining_stderr
    assert load_checkpoint_part(tmp_path / "a")["step"] >= 80
    printed = run_process(ENTRY_POINT, "eval", ".", "--episodes", "2", "--json", cwd=tmp_path / "a").stdout
    assert len(json.loads(printed)["returns"]) == 2
