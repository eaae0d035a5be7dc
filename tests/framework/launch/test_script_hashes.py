"""A script's run and comparison, stored under Python 3.11 with hashes of its bytecode."""

import json
import shutil
import sys
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import pytest
from tiny_runs import read_files, resume

import noisyrl
from noisyrl.framework.runs.entries import describe_code_differences, read_entries

pytestmark = pytest.mark.usefixtures("no_curves")
STORED_DIRECTORY = Path(__file__).parents[2] / "stored_runs/v1/script_env"
EDIT = ("PRICES[:2]", "PRICES[:3]")


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(old="", new=""):
        file = tmp_path / f"script_{len(list(tmp_path.glob('*.py')))}.py"
        definitions, _, _ = (STORED_DIRECTORY / "script.py").read_text().partition("if __name__")
        file.write_text(definitions.replace(old, new))
        monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
        gym.registry.pop("Shop-v0", None)
        exec(compile(file.read_text(), file, "exec"), vars(script))
        return script

    yield run
    gym.registry.pop("Shop-v0", None)


def count_tasks(*directories):
    return len({entry.task for entry in read_entries(*directories)})


def test_the_run_and_the_comparison_load_without_the_script():
    assert [noisyrl.load(STORED_DIRECTORY / "run").act(state) for state in range(5)] == [1, 0, 1, 0, 1]
    assert noisyrl.compare(STORED_DIRECTORY / "comparison").runs["score"].tolist() == [60, 50]


def test_the_unedited_script_extends_its_run_without_recording_a_change(run_script, caplog):
    script = run_script()
    run = resume("run", {"train.total_steps": 240}, env=script.Shop)
    assert (run.summary["steps"], run.summary["changes"]) == (240, [])
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert run.summary["code_hashes"] == script.train("new").summary["code_hashes"]


def test_an_edited_script_is_a_change(run_script, caplog):
    run = resume("run", {"train.total_steps": 240}, env=run_script(*EDIT).Shop)
    assert run.summary["changes"][0]["was"]["code.script_env"] == "31cf784915a0"
    assert "its best_return is 60, but the current script scores 560" in caplog.text


def test_without_env_a_run_keeps_its_hash_and_cannot_be_extended(run_script):
    hashes = noisyrl.Run("run").summary["code_hashes"]
    assert resume("run").summary["code_hashes"] == hashes
    with pytest.raises(noisyrl.UsageError, match="was passed from Python"):
        resume("run", {"train.total_steps": 240})


def test_a_migrated_run_extends_without_recording_a_change(run_script):
    resume("run", env=run_script().Shop)
    assert resume("run", {"train.total_steps": 240}, env=run_script().Shop).summary["changes"] == []


@pytest.mark.parametrize(("edit", "task_count"), [((), 1), (EDIT, 2)])
def test_resume_lets_a_finished_run_pool_with_new_runs_of_the_same_script(run_script, edit, task_count):
    script = run_script(*edit)
    script.train("new", seed=1)
    (note,) = describe_code_differences(read_entries("run", "new"))
    assert "noisyrl.resume" in note
    assert resume("run", env=script.Shop).summary["steps"] == 160
    assert count_tasks("run", "new") == task_count


def test_the_unedited_script_adds_a_seed_to_its_comparison(run_script):
    stored_run = Path("comparison/runs/Shop-v0-q_learning/seed-0/checkpoints")
    before = read_files(stored_run)
    runs = run_script().compare("comparison", seed_count=3).runs
    assert runs[["agent", "task", "status"]].to_numpy().tolist() == [["q_learning", "Shop-v0", "finished"]] * 3
    assert (runs["score"][:2].tolist(), read_files(stored_run)) == ([60, 50], before)
    with pytest.raises(noisyrl.UsageError, match="script has changed"):
        run_script(*EDIT).compare("comparison")


def test_an_edited_script_does_not_reuse_the_stored_scores(run_script):
    before = read_files("comparison")
    with pytest.raises(noisyrl.UsageError, match="does not repeat their final scores"):
        run_script(*EDIT).compare("comparison")
    assert {path: content for path, content in read_files("comparison").items() if path.name != ".lock"} == before


def test_a_comparison_whose_script_defines_more_than_the_environment_needs_resume_first(run_script):
    for file in Path("comparison").rglob("*.json"):
        file.write_text(file.read_text().replace('script": "31cf', 'script": "0000'))
    script = run_script()
    with pytest.raises(noisyrl.UsageError, match=r"runs/Shop-v0-q_learning have .* call noisyrl\.resume"):
        script.compare("comparison")
    for directory in Path("comparison/runs").glob("*/seed-*"):
        resume(directory)
    assert script.compare("comparison").runs["score"].tolist() == [60, 50]


def test_an_unfinished_run_of_the_comparison_is_moved_and_retrained(run_script):
    Path("comparison/runs/Shop-v0-q_learning/seed-1/summary.json").unlink()
    assert run_script().compare("comparison").runs["status"].tolist() == ["finished"] * 2
    assert [path.name for path in Path("comparison/set-aside").iterdir()] == ["Shop-v0-q_learning-seed-1-1"]
    (group,) = json.loads(Path("comparison/grid.json").read_text())["groups"]
    assert group["settings"]["code.script"].startswith("ast-")
