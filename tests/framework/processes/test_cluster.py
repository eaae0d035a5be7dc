"""Runs complete programs, each in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_runs import train

from noisyrl import UsageError
from noisyrl.framework.processes.cluster import _override_environ

PROGRAMS = Path(__file__).with_name("isolated_programs.py")
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]


def run_isolated(directory, *arguments):
    if sys.platform != "linux" or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("needs Linux user namespaces")
    command = [*UNSHARE, sys.executable, PROGRAMS, *arguments]
    with (directory / "output.txt").open("w") as output:  # a leaked process would keep a pipe open
        subprocess.run(command, cwd=directory, stdout=output, stderr=output, timeout=300, check=False)
    text = (directory / "output.txt").read_text()
    assert text.rstrip().endswith("checked"), text


def test_the_default_start_listens_on_loopback_only_and_needs_its_token(tmp_path):
    run_isolated(tmp_path, "check_private_start")


@pytest.mark.slow
def test_concurrent_runs_leak_no_process_however_their_drivers_terminate(tmp_path):
    run_isolated(tmp_path, "check_driver_termination")


@pytest.mark.slow
def test_a_two_node_cluster_trains_with_a_plugin_file_that_only_the_driver_has(tmp_path):
    run_isolated(tmp_path, "check_two_nodes")


@pytest.mark.parametrize("address", ["auto", "ray://127.0.0.1:10001", "127.0.0.1", "127.0.0.1:port"])
def test_an_address_that_is_not_host_and_port_is_rejected(tmp_path, address):
    with pytest.raises(UsageError, match=r"runtime\.address must be the host:port"):
        train(tmp_path / "run", {"runtime.workers": 1, "runtime.address": address})
    assert not (tmp_path / "run").exists()


def test_an_environ_override_also_reverts_variables_that_were_set_inside_it(monkeypatch):
    monkeypatch.setenv("NOISYRL_TEST_A", "original")
    expected = dict(os.environ)
    with _override_environ({"NOISYRL_TEST_A": "overridden"}):
        assert os.environ["NOISYRL_TEST_A"] == "overridden"
        os.environ["NOISYRL_TEST_B"] = "added"
    assert dict(os.environ) == expected
