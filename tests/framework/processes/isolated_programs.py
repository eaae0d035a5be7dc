"""The programs of test_cluster.py. Each runs in an empty directory, in new network and mount namespaces."""

import atexit
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "support"))

from simulators import make_simulator_overrides, read_events
from tiny_runs import load_checkpoint_part, make_cli_arguments

from noisyrl.framework.processes import cluster

TRAIN = [sys.executable, "-m", "noisyrl.scripts.cli", "train"]


def enable_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up = 0x8914, 0x1
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_flags, struct.pack("16sH22x", b"lo", up))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_private_start():
    with cluster.connect_to_ray(None, cpu_count=1) as ray:
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
        listening = [
            connection.laddr.ip for connection in psutil.net_connections() if connection.status == psutil.CONN_LISTEN
        ]
        assert len(listening) >= 3
        assert set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, listening
        commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
        assert not any("dashboard/dashboard.py" in command for command in commands)
        address = ray.get_runtime_context().gcs_address
        program = (
            f"from ray._raylet import GcsClient; GcsClient(address='{address}').internal_kv_keys(b'', None, timeout=5)"
        )
        for token, is_authorised in ((os.environ["RAY_AUTH_TOKEN"], True), ("another", False)):
            environment = os.environ | {"RAY_AUTH_TOKEN": token}
            result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
            assert (result.returncode == 0) == is_authorised, result.stderr
        assert "auth" in result.stderr.lower(), result.stderr
    assert "RAY_AUTH_TOKEN" not in os.environ
    assert not any(map(is_alive, psutil.Process().children(recursive=True)))


def check_driver_termination():
    """A terminal and `timeout` signal the process group. A job scheduler signals every process."""
    terminators = {
        "kill": lambda driver, descendants: driver.kill(),
        "terminal": lambda driver, descendants: os.killpg(driver.pid, signal.SIGINT),
        "timeout": lambda driver, descendants: os.killpg(driver.pid, signal.SIGTERM),
        "scheduler": lambda driver, descendants: [process.terminate() for process in (driver, *descendants)],
    }
    drivers = {}
    for name in terminators:
        Path(name).mkdir()
        overrides = {"runtime.workers": 1, "runtime.mode": "sync", "eval.episodes": 0, "train.total_steps": 10**8}
        overrides |= make_simulator_overrides(Path(name).absolute(), delay=0.01, has_child=True)
        command = [*TRAIN, *make_cli_arguments("dqn", overrides), "--out", f"{name}/run"]
        drivers[name] = subprocess.Popen(command, start_new_session=True)
        atexit.register(drivers[name].kill)
    for name, driver in drivers.items():
        episodes = Path(name, "run/episodes.csv")
        wait_until(lambda file=episodes: file.exists() and len(file.read_text().splitlines()) > 5)
        descendants = psutil.Process(driver.pid).children(recursive=True)
        assert set(read_events(name).query("event == 'open'")["value"][1:]) <= {process.pid for process in descendants}
        terminators[name](driver, descendants)
        status = driver.wait(60)
        wait_until(lambda descendants=descendants: not any(map(is_alive, descendants)), 30)
        assert name == "kill" or load_checkpoint_part(f"{name}/run")["step"] > 0
        if name in ("terminal", "timeout"):
            events = read_events(name)["event"].value_counts()
            assert (status, events["close"]) == (130 if name == "terminal" else 143, events["open"])


def start_cluster(node_count, cpus_per_node):
    """Stands in for a user's cluster, with its own token."""
    os.environ.update(cluster._PRIVATE_ENVIRON | {"RAY_AUTH_TOKEN": "0f" * 32})
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    options = {"num_cpus": cpus_per_node, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 * 2**20}
    with patch.object(Node, "start_api_server", lambda *_, **__: None):
        nodes = Cluster(initialize_head=True, head_node_args=options | {"include_dashboard": False})
        for _ in range(node_count - 1):
            nodes.add_node(**options)
    return nodes


def check_two_nodes():
    nodes = start_cluster(node_count=2, cpus_per_node=1)
    Path("source").mkdir()
    Path("private").mkdir()
    Path("source/pole_length.py").write_text("STEPS = 6\n")
    Path("source/my_pole.py").write_text(f"""
import os, sys
import gymnasium as gym
import pole_length

def make():
    if "ray" in sys.modules and os.getpid() != int(os.environ.get("DRIVER", 0)):
        with open({str(Path("nodes.txt").absolute())!r}, "a") as file:
            node = sys.modules["ray"].get_runtime_context().get_node_id()
            print(node, os.path.exists({str(Path("private/my_pole.py").absolute())!r}), file=file)
    return gym.make("CartPole-v1", max_episode_steps=pole_length.STEPS)

gym.register("MyPole-v0", "my_pole:make")
""")
    overrides = {"plugins": ["private/my_pole.py"], "env.id": "MyPole-v0", "eval.episodes": 0}
    overrides |= {"runtime.workers": 2, "runtime.address": nodes.address}
    mount_script = 'mount -t tmpfs none private && cp source/* private && DRIVER=$$ exec "$@"'
    try:
        command = [*TRAIN, *make_cli_arguments("noisy_dqn", overrides), "--out", "run"]
        subprocess.run(["unshare", "--mount", "sh", "-c", mount_script, "sh", *command], check=True)
        assert all(not node.dead_processes() for node in nodes.list_all_nodes())
    finally:
        nodes.shutdown()
    node_ids, file_exists = zip(*map(str.split, Path("nodes.txt").read_text().splitlines()), strict=True)
    assert (len(set(node_ids)), set(file_exists)) == (2, {"False"})
    assert {line.split(",")[2] for line in Path("run/episodes.csv").read_text().splitlines()[1:]} == {"6"}


if __name__ == "__main__":
    enable_loopback()
    globals()[sys.argv[1]]()
    print("checked")
