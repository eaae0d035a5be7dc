import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from types import ModuleType

import psutil
import pytest
from tiny_runs import (
    assert_same_run,
    load_checkpoint_part,
    make_cli_arguments,
    make_settings,
    read_files,
    resume,
    train,
)

import noisyrl
from noisyrl import UsageError
from noisyrl.framework import registry
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.experiments import compare as compare_module
from noisyrl.framework.experiments.cells import make_cells
from noisyrl.framework.runs.code import compute_code_hashes
from noisyrl.framework.runs.manifest import Manifest
from noisyrl.framework.runs.run import lock_directory

STORED = Path(__file__).parents[2] / "stored_runs" / "v1"

# From its 50th step, the environment triggers each fault whose marker file exists in its directory.
ENV_SOURCE = """
import os, signal, subprocess, time
from pathlib import Path
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    steps = 0

    def step(self, action):
        from rules import REWARD

        self.steps += 1
        observation, _, terminated, truncated, info = super().step(action)
        faults = {file.name for file in Path(__file__).parent.iterdir()} if self.steps >= 50 else ()
        if "raise" in faults:
            raise OSError("the simulator broke")
        if "die" in faults:
            os.kill(os.getpid(), signal.SIGKILL)
        if "slow" in faults:
            if self.steps == 50:
                Path(__file__).with_name(f"pid-{subprocess.Popen(['sleep', '60']).pid}").touch()
            time.sleep(0.1)
        return observation, float("nan") if "nan" in faults else REWARD, terminated, truncated, info
"""


@pytest.fixture
def skip_report(monkeypatch, tmp_path, no_curves):
    """Plotting takes longer than a tiny run."""
    monkeypatch.setattr(compare_module, "_write_results", lambda *_: None)
    monkeypatch.chdir(tmp_path)


def write_agent_files(directory, reward=1):
    directory.mkdir(exist_ok=True)
    (directory / "world.py").write_text(ENV_SOURCE)
    (directory / "rules.py").write_text(f"REWARD = {reward}\n")
    (directory / "agent.yaml").write_text("extends: dqn\nenv.id: world.py:Pole\nenv.kwargs.max_episode_steps: 6\n")
    return directory / "agent.yaml"


def compare(*sources, overrides=None, **options):
    options = {"seeds": 1, "out": "out", "jobs": 2, "progress": False} | options
    return noisyrl.compare(*sources, overrides=make_settings("dqn", overrides), **options)


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def get_rows(comparison, *columns):
    return list(comparison.runs[list(columns)].itertuples(index=False, name=None))


def test_the_command_matches_train_and_writes_its_results(cli, tmp_path, no_curves):
    out = tmp_path / "out"
    result = cli("compare", "dqn", *make_cli_arguments(), "--seeds", 2, "--first-seed", 3, "--jobs", 1, "--out", out)
    assert result.status == 0, result.err
    assert "noisy_dqn" in result.out
    assert "[4/4]" in result.err
    assert "[4/4]" not in result.out
    assert {"report.html", "curves.png", "table.csv", "table.tex", "comparison.md"} <= set(list_names(out))
    standalone = train(tmp_path / "standalone", {"train.seed": 4})
    assert_same_run(out / "runs/CartPole-v1-noisy_dqn/seed-4", standalone)  # the last of four in one process
    assert (out / "runs/CartPole-v1-noisy_dqn/seed-4/config.yaml").read_text() == (
        standalone.path / "config.yaml"
    ).read_text()


def test_only_missing_runs_are_trained(skip_report):
    compare("dqn")
    before = read_files("out/runs")
    Path("out").rename("moved")
    external_run = train("elsewhere", {"train.seed": 1})
    result = compare("dqn", "noisy_dqn", external_run, STORED / "noisy_a3c", seeds=2, out="moved")
    assert read_files("moved/runs").items() >= before.items()
    assert not Path("moved/runs/CartPole-v1-noisy_dqn/seed-1").exists()
    expected = [("dqn", 0), ("dqn", 1), ("noisy_dqn", 0), ("noisy_dqn", 1), ("noisy_a3c", 0)]
    assert get_rows(result, "agent", "seed", "status") == [(*row, "finished") for row in expected]
    assert get_rows(noisyrl.compare("moved"), "agent", "seed") == expected


def test_a_sweep_expands_to_agents_and_tasks(skip_report):
    overrides = {"train.total_steps": 8, "eval.max_episode_steps": 5}
    sweep = ["algo.gamma=0.5,0.9", "env.id=CartPole-v1,Acrobot-v1"]
    result = compare("cartpole/dqn", overrides=overrides, sweep=sweep)
    agents, tasks = ("dqn gamma=0.5", "dqn gamma=0.9"), ("CartPole-v1", "Acrobot-v1")
    assert get_rows(result, "agent", "task") == [(agent, task) for agent in agents for task in tasks]
    assert list(result.aggregate["tasks"]) == [2, 2]


def test_list_values_are_not_split_and_agent_names_omit_the_preset_directory():
    cells = make_cells(["cartpole/dqn", "acrobot/dqn"], ["algo.lr=1e-3"], ["algo.hidden=[64],[64,64]"], trust=False)
    assert [cell.format_agent_name("dqn") for cell in cells] == ["dqn hidden=[64]", "dqn hidden=[64,64]"] * 2


@pytest.mark.parametrize(
    ("cli_arguments", "message"),
    [
        ("dqn ppo algo.n_step=2", "ppo: Unknown key 'algo.n_step'"),
        ("dqn --sweep algo.gamma=0.5,1.5", "dqn gamma=1.5: algo.gamma must be"),
        ("dqn --sweep env.id=CartPole-v1,Pendulum-v1", "cannot handle the action space"),
        ("dqn components.policy=categorical components.replay=rollout", "learns from a replay"),
        ("dqn --sweep algo.gamma=0.5,0.50", "the same settings"),
        ("dqn --sweep algo.gamma", "key=value,value"),
        ("dqn algo.lr=1 --sweep algo.lr=2,3", "both set and swept"),
        ("dqn train.seed=3", "--first-seed"),
        ("dqn train.total_steps=${train.seed} --first-seed 9", "depends on train.seed"),
        ("dqn algo.lr=1e-3,1e-4", "--sweep algo.lr=1e-3,1e-4"),
        ("dqn train.precision=bfloat16", "train.precision would be ignored"),
        ("dqn old/runs.csv", "pass its directory"),
        ("dqn --seeds 0", "--seeds must be"),
        ("dqn --metric mean_retrun", "Did you mean 'mean_return'"),
        ("dqn eval.episodes=0", "no mean_return"),
        ("dqn --threshold high", "--threshold takes"),
        ("dqn --threshold Cartpole=3", "unknown task 'Cartpole'"),
        ("dqn --bounds absent.yaml", "absent.yaml"),
        ("dqn --address nowhere", "--address must be the host:port"),
        (f"{STORED} algo.lr=1", "every source is a directory"),
        (f"{STORED} --metric nothing", "has no metric"),
    ],
)
def test_bad_input_is_rejected_before_anything_is_written(skip_report, cli, monkeypatch, cli_arguments, message):
    monkeypatch.setattr("noisyrl.framework.processes.cluster.is_connected", lambda: False)
    result = cli("compare", *cli_arguments.split(), "--out", "out")
    assert (result.status, list_names(".")) == (2, [])
    assert message in result.err


def test_a_locked_or_non_empty_directory_is_rejected(skip_report):
    with lock_directory(Path("out")), pytest.raises(UsageError, match="Another process"):
        compare("dqn")
    Path("out/notes.txt").touch()
    with pytest.raises(UsageError, match="not empty"):
        compare("dqn")


def test_runs_with_different_settings_or_code_are_not_reused(skip_report, tmp_path, monkeypatch, unload_modules):
    agent = write_agent_files(tmp_path / "mine")
    compare(agent)
    before = read_files("out")
    with pytest.raises(UsageError, match=r"algo\.gamma was 0\.99 and is now 0\.5"):
        compare(agent, overrides={"algo.gamma": 0.5})
    write_agent_files(tmp_path / "mine", reward=20)
    with pytest.raises(UsageError, match=r"rules\.py has changed"):
        compare(agent)
    write_agent_files(tmp_path / "mine")
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"version\.noisyrl was \S+ and is now 9"):
        patch.setattr("noisyrl.framework.experiments.plans.version", lambda _: "9")
        compare(agent)
    assert read_files("out") == before
    resume(next(Path("out/runs").glob("*/seed-0")), {"train.total_steps": 248, "algo.lr": 0.5})
    with pytest.raises(UsageError, match=r"seed-0 was modified .*algo\.lr was"):
        compare(agent)


def test_an_untrusted_run_is_readable_but_training_from_it_requires_trust(skip_report, tmp_path, switch_user):
    compare(write_agent_files(tmp_path / "theirs"))
    switch_user()
    (tmp_path / "theirs/world.py").write_text("raise OSError('imported')")
    assert get_rows(noisyrl.compare("out"), "status") == [("finished",)]
    config = "out/runs/world-Pole-agent/seed-0/config.yaml"
    with pytest.raises(UsageError, match="add --trust"):
        noisyrl.compare(config)
    with pytest.raises(UsageError, match="OSError: imported"):
        noisyrl.compare(config, trust=True)


@pytest.mark.parametrize("name", ["runs.csv", "report.html"])
def test_a_file_that_the_results_would_replace_is_rejected_before_training(skip_report, tmp_path, name):
    (tmp_path / "out").mkdir()
    Manifest(tmp_path / "out").write()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(UsageError, match="would be lost"):
        noisyrl.compare("dqn", overrides=make_settings("dqn"), seeds=1, out="out")
    assert not (tmp_path / "out/runs").exists()


def test_a_standalone_run_counts_as_the_grid_run_with_the_same_settings(skip_report, tmp_path, unload_modules):
    agent = write_agent_files(tmp_path / "mine")
    noisyrl.train(agent, make_settings("dqn"), "plain", progress=False)
    result = noisyrl.compare(agent, "plain", overrides=make_settings("dqn"), seeds=2, out="out", jobs=1)
    assert [(entry.agent, entry.path.name) for entry in result.entries] == [("agent", "plain"), ("agent", "seed-1")]
    assert not list(tmp_path.glob("out/runs/*/seed-0"))


def test_a_file_that_was_edited_since_it_was_imported_is_rejected(skip_report, tmp_path, monkeypatch, unload_modules):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    agent = write_agent_files(tmp_path / "mine")
    load_config(agent)
    os.utime(tmp_path / "mine/world.py", (0, 0))
    with pytest.raises(UsageError, match=r"world\.py has changed since this program imported it"):
        compare(agent)


def test_modules_with_the_same_name_are_isolated_between_agents(skip_report, tmp_path, caplog):
    result = compare(write_agent_files(tmp_path / "one", 1), write_agent_files(tmp_path / "two", 10), jobs=1)
    assert list(result.runs["score"]) == [6, 60]
    assert (result.runs["task"].nunique(), result.verdicts) == (2, [])
    assert "different versions of rules.py" in caplog.text


def test_an_edited_environment_is_another_task(skip_report, tmp_path, caplog, unload_modules):
    agent = write_agent_files(tmp_path / "mine")
    compare(agent)
    write_agent_files(tmp_path / "mine", reward=10).rename(other := agent.with_name("other.yaml"))
    result = compare(other)
    assert (list(result.runs["score"]), result.verdicts) == ([6, 60], [])
    assert all(task.startswith("world:Pole rules.py=") for task in result.runs["task"])
    assert "different versions of rules.py" in result.notes[0]
    assert "will get no verdict" in caplog.text


def test_extending_a_comparison_keeps_its_saved_options(skip_report):
    compare("dqn", metric="mean_length", goal="min", threshold=3, bounds={"CartPole-v1": (1, 50)}).save("out")
    for result in (compare("dqn", seeds=2), noisyrl.compare("out"), noisyrl.compare("out/runs.csv")):
        assert set(get_rows(result, "metric", "goal", "threshold", "bound_low")) == {("mean_length", "min", 3, 1)}
    assert set(get_rows(compare("dqn", metric="mean_return"), "metric", "goal")) == {("mean_return", "max")}
    with pytest.raises(UsageError, match=r"is a comparison.*out/runs/CartPole-v1-dqn/seed-0"):
        noisyrl.load("out")


def test_the_hashes_cover_installed_plugins_and_script_definitions(tmp_path, monkeypatch, unload_modules):
    monkeypatch.setitem(registry._registered, "algorithm", dict(registry._registered["algorithm"]))
    package = tmp_path / "site-packages" / "theirs"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from noisyrl.algos.dqn import DQN\nclass Base(DQN): pass\n")
    monkeypatch.syspath_prepend(package.parent)

    def compute_hashes(scale, unrelated):
        monkeypatch.setitem(sys.modules, "notebook", ModuleType("notebook"))
        cell = f"""import noisyrl, theirs
SCALE, SEEDS = {scale}, {unrelated}
@noisyrl.register("algorithm", "mine")
class Mine(theirs.Base):
    def loss(self, *arguments):
        return SCALE * super().loss(*arguments)["loss"]
"""
        exec(cell, vars(sys.modules["notebook"]))
        return compute_code_hashes(load_config("mine"))

    first = compute_hashes(1, 5)
    assert compute_hashes(1, 10) == first
    (package / "inner.py").write_text("RATE = 2\n")
    assert {name for name, digest in compute_hashes(2, 5).items() if digest != first[name]} == {"script", "theirs"}


def test_failed_runs_are_reported_with_their_causes_and_retried(skip_report, cli, tmp_path, unload_modules):
    causes = {"raise": "OSError: the simulator broke", "die": "signal 9", "nan": "reward is nan"}
    for name in causes:
        write_agent_files(tmp_path / name).rename(f"{name}/{name}.yaml")
        (tmp_path / name / "rules.py").write_text(f"REWARD = 1  # {name}\n")
        (tmp_path / name / name).touch()
    sources = [f"{name}/{name}.yaml" for name in causes]
    cli_arguments = ["compare", *sources, *make_cli_arguments("dqn"), "--seeds", 1, "--out", "out"]
    result = cli(*cli_arguments)
    assert result.status == 1
    assert "3 of 4 runs failed" in result.err
    assert "noisyrl resume" not in result.err  # repeating the compare command resumes
    assert all(cause in result.out for cause in causes.values())
    assert "in step" in Path("out/runs/world-Pole-raise/seed-0.error.txt").read_text()
    for name in causes:
        (tmp_path / name / name).unlink()
    assert cli(*cli_arguments).status == 0
    assert list_names("out/set-aside") == ["world-Pole-nan-seed-0-1", "world-Pole-raise-seed-0-1"]
    standalone = noisyrl.train("nan/nan.yaml", make_settings("dqn"), "standalone", progress=False)
    for name in causes:
        assert_same_run(f"out/runs/world-Pole-{name}/seed-0", standalone)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaks_no_process_and_the_same_call_resumes(skip_report, tmp_path, unload_modules, signal_number):
    agent = write_agent_files(tmp_path / "mine")
    (tmp_path / "mine/slow").touch()

    def run_driver():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
        compare(agent, seeds=2, jobs=1)

    driver = multiprocessing.get_context("fork").Process(target=run_driver)
    driver.start()
    wait_until(lambda: list(tmp_path.glob("mine/pid-*")))
    descendants = psutil.Process(driver.pid).children(recursive=True)
    assert "sleep" in [process.name() for process in descendants]
    os.kill(driver.pid, signal_number)
    wait_until(lambda: not driver.is_alive() and not any(map(is_alive, descendants)))
    assert get_rows(noisyrl.compare("out", out="out"), "seed", "status") == [(0, "unfinished"), (1, "unfinished")]
    run = Path("out/runs/world-Pole-agent/seed-0")
    assert (load_checkpoint_part(run)["step"] > 0) == (signal_number != signal.SIGKILL)
    (tmp_path / "mine/slow").unlink()
    assert get_rows(compare(agent), "seed", "status") == [(0, "finished")]
    assert json.loads(Path("out/grid.json").read_text())["groups"][0]["failures"] == {}
    assert not Path("out/set-aside").exists()
    assert_same_run(run, noisyrl.train(agent, make_settings("dqn"), "standalone", progress=False))
