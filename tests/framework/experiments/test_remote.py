"""Grids on a Ray cluster. The slow test runs this file as a program, and hides the driver's files from the node."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

PROCESS_TESTS = Path(__file__).parents[1] / "processes"

ENV_SOURCE = """
import os, signal, time
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def __init__(self, dies=False):
        super().__init__()
        self.dies = dies

    def step(self, action):
        from rules import REWARD

        if "ray" in __import__("sys").modules:
            assert not os.listdir({private!r})
        if self.dies:
            os.kill(os.getpid(), signal.SIGKILL)
        if os.path.exists({slow_marker!r}):
            time.sleep(0.1)
        observation, _, terminated, truncated, info = super().step(action)
        return observation, REWARD, terminated, truncated, info
"""


def test_the_ray_executor_mirrors_runs_and_reports_failures(tmp_path, ray, monkeypatch, no_curves, unload_modules):
    from tiny_runs import assert_same_run, make_settings

    import noisyrl

    monkeypatch.setattr("noisyrl.framework.experiments.compare._write_results", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    Path("private").mkdir()
    Path("world.py").write_text(ENV_SOURCE.format(private=str(tmp_path / "private"), slow_marker="absent"))
    Path("rules.py").write_text("REWARD = 2\n")
    overrides = make_settings("dqn", {"env.id": "world.py:Pole"})
    options = {"seeds": 1, "out": "out", "address": ray.get_runtime_context().gcs_address, "progress": False}
    with pytest.raises(noisyrl.UsageError, match="needs 3 CPUs"):
        noisyrl.compare("dqn", overrides=overrides | {"train.threads": 3}, **options)
    comparison = noisyrl.compare("dqn", overrides=overrides, sweep=["env.kwargs.dies=false,true"], **options)
    assert list(comparison.runs["status"]) == ["finished", "failed"]
    assert "The Ray task failed" in str(comparison)
    run_directory = Path("out/runs/world-Pole-dies-false-dqn/seed-0")
    assert list(run_directory.parent.iterdir()) == [run_directory]
    assert_same_run(run_directory, noisyrl.train("dqn", overrides, "local", progress=False))


@pytest.mark.slow
def test_a_grid_trains_fails_and_resumes_on_a_cluster_with_no_shared_files(tmp_path):
    run_isolated = runpy.run_path(str(PROCESS_TESTS / "test_cluster.py"))["run_isolated"]
    with patch.dict(run_isolated.__globals__, PROGRAMS=__file__):
        run_isolated(tmp_path)


def main():
    sys.path.insert(0, str(PROCESS_TESTS))
    from isolated_programs import enable_loopback, start_cluster, wait_until

    enable_loopback()
    nodes = start_cluster(node_count=1, cpus_per_node=2)
    try:
        check_remote_comparison(nodes.address, wait_until)
    finally:
        nodes.shutdown()


def check_remote_comparison(address, wait_until):
    from tiny_runs import assert_same_run, load_checkpoint_part, make_cli_arguments

    import noisyrl

    source, private, slow_marker = (Path(name).absolute() for name in ("source", "private", "slow"))
    source.mkdir()
    private.mkdir()
    (source / "world.py").write_text(ENV_SOURCE.format(private=str(private), slow_marker=str(slow_marker)))
    (source / "rules.py").write_text("REWARD = 2\n")
    mount_command = ["unshare", "--mount", "sh", "-c", 'mount --bind source private && cd private && exec "$@"', "sh"]
    cli_arguments = make_cli_arguments("dqn", {"env.id": "world.py:Pole", "checkpoint.every_seconds": 0})
    command = [*mount_command, sys.executable, "-m", "noisyrl.scripts.cli", "compare", *cli_arguments]
    command += ["--address", address]
    command += ["--sweep", "env.kwargs.dies=false,true", "--seeds", "1", "--first-seed", "5", "--out", "out"]

    rejected = subprocess.run([*command, "train.threads=3"], capture_output=True, text=True)
    assert (rejected.returncode, "no node of the cluster" in rejected.stderr) == (2, True), rejected.stderr

    slow_marker.touch()
    driver, run = subprocess.Popen(command), source / "out/runs/world-Pole-dies-false-dqn/seed-5"
    wait_until(lambda: any(run.glob("checkpoints/last-[1-9]*")) or driver.poll() is not None)
    assert any("_train_on_node" in str(process.info) for process in psutil.process_iter(["cmdline"]))
    driver.kill()
    wait_until(
        lambda: not any("_train_on_node" in str(process.info) for process in psutil.process_iter(["cmdline"])), 30
    )
    assert 0 < load_checkpoint_part(run)["step"] < 240

    slow_marker.unlink()
    (run / "notes.txt").write_text("mine")
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "1 of 2 runs failed" in result.stderr) == (1, True), result.stderr
    assert "The Ray task failed" in result.stdout
    assert (run / "notes.txt").read_text() == "mine"
    assert str(private / "world.py") in (run / "config.yaml").read_text()
    os.chdir(source)
    assert_same_run(run, noisyrl.train("dqn", [*cli_arguments[1:], "train.seed=5"], "local", progress=False))


if __name__ == "__main__":
    main()
    print("checked")
