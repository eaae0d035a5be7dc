import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from written_runs import write_run

from noisyrl import UsageError
from noisyrl.framework.config.schema import Config
from noisyrl.framework.runs.entries import describe_code_differences, find_differing_settings, read_entries

STORED = Path(__file__).parents[2] / "stored_runs" / "v1"


def write_dqn(directory, seed=0, changes=None, **summary):
    config = {"algo": {}, "algo.name": "dqn", "algo.lr": 0.1} | (changes or {})
    write_run(directory, {1: 0}, env="CartPole-v1", seed=seed, config=config, summary=summary)


def read_names(*paths):
    return [(entry.agent, entry.task, entry.seed) for entry in read_entries(*paths)]


def test_runs_differing_only_in_ignored_settings_are_one_agent(tmp_path):
    write_dqn(tmp_path / "a", 1, {"plugins": ["/here/custom.py"]}, code_hashes={"custom": "abc"})
    changes = {"plugins": ["/there/custom.py"], "checkpoint.every_seconds": 1, "eval.episodes": Config().eval.episodes}
    write_dqn(tmp_path / "deeper/b", 0, changes, code_hashes={"custom": "abc"})
    assert read_names(tmp_path) == [("dqn", "CartPole-v1", 0), ("dqn", "CartPole-v1", 1)]


@pytest.mark.parametrize(
    ("changes", "summary", "agents"),
    [
        ({"algo.lr": 0.2, "train.threads": 2}, {}, ["dqn lr=0.1", "dqn lr=0.2"]),
        ({"algo.lr": "0.1"}, {}, ["dqn lr=0.1", "dqn lr=0.1 #2"]),
        ({}, {"code_hashes": {"custom": "abc"}}, ["dqn code.custom=-", "dqn code.custom=abc"]),
        ({}, {"versions": {"noisyrl": "9"}}, ["dqn version.noisyrl=0.1.0", "dqn version.noisyrl=9"]),
    ],
)
def test_differing_runs_are_never_pooled(tmp_path, changes, summary, agents):
    write_dqn(tmp_path / "a", 0)
    write_dqn(tmp_path / "b", 1, changes, **summary)
    assert [agent for agent, _, _ in read_names(tmp_path)] == agents


def test_agent_keeps_its_name_across_tasks_and_settings_are_listed_per_task(tmp_path):
    for size, lr in ((5, 0.1), (9, 0.2)):
        write_dqn(tmp_path / f"dqn{size}", 0, {"env.kwargs.size": size, "algo.lr": lr})
        write_dqn(tmp_path / f"ppo{size}", 0, {"env.kwargs.size": size, "algo.name": "ppo"})
    assert read_names(tmp_path) == [
        (agent, f"CartPole-v1 size={size}", 0) for agent in ("dqn", "ppo") for size in (5, 9)
    ]
    assert find_differing_settings(read_entries(tmp_path)).to_dict("index") == {
        "algo.lr": {"dqn": "CartPole-v1 size=5: 0.1; CartPole-v1 size=9: 0.2", "ppo": "0.1"},
        "algo.name": {"dqn": "dqn", "ppo": "ppo"},
    }


def test_duplicate_seed_is_dropped_and_finished_run_is_preferred(tmp_path, caplog):
    shutil.copytree(STORED / "noisy_a3c", tmp_path / "a", ignore=shutil.ignore_patterns("summary.json"))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [entry.status for entry in read_entries(tmp_path, tmp_path / "a")] == ["unfinished"]
    assert not caplog.text
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.copy(STORED / "noisy_a3c/summary.json", tmp_path / "b")
    assert [entry.path.name for entry in read_entries(tmp_path)] == ["b"]
    assert "only the latter is used" in caplog.text


def test_reading_imports_neither_torch_nor_plugins(tmp_path):
    (tmp_path / "untrusted.py").write_text("raise SystemExit('imported')")
    write_dqn(tmp_path / "run", 0, {"plugins": [str(tmp_path / "untrusted.py")], "env": {"id": "untrusted:Env"}})
    program = (
        "import sys, noisyrl; noisyrl.compare; from noisyrl.framework.runs.entries import read_entries; "
        "print(len(read_entries(*sys.argv[1:])), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path, STORED], cwd=tmp_path, text=True)
    assert output == "7 False\n"  # this run and the six stored ones


GROUP = {
    "name": "a",
    "source": "a",
    "folder": "../..",
    "settings": {"env.id": "a"},
    "sources": {"files": {}, "of_env": []},
}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (None, "no runs inside it"),
        ([], "Cannot read"),
        ({"format_version": 3}, "a newer noisyrl"),
        ({"format_version": 1, "groups": [GROUP], "included": []}, "is invalid"),
        ({"format_version": 1, "groups": [], "included": ["elsewhere"]}, "which is missing"),
    ],
)
def test_unreadable_directory_is_rejected(tmp_path, grid, message):
    if grid is not None:
        (tmp_path / "grid.json").write_text(json.dumps(grid))
    with pytest.raises(UsageError, match=message):
        read_entries(tmp_path)


def test_only_environment_code_defines_a_new_task(tmp_path):
    sources = {"files": {"world": "world.py", "rules": "rules.py", "custom": "custom.py"}, "of_env": ["rules", "world"]}
    hashes = {"world": "a", "rules": "b"}
    for seed, changes in enumerate([{}, {"custom": "c"}, {"custom": "d"}, {"rules": "e"}]):
        write_dqn(tmp_path / str(seed), seed, code_hashes=hashes | changes, code_sources=sources)
    entries = read_entries(tmp_path)
    assert [entry.task for entry in entries] == [f"CartPole-v1 rules.py={digest}" for digest in "bbbe"]
    assert (
        describe_code_differences(entries)[1]
        == "The agents on CartPole-v1 rules.py=b ran different code: custom.py is c or d."
    )
