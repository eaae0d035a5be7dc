import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "benchmarks/kills.py"
OVERRIDES = ["algo.hidden=[8]", "algo.buffer_size=3000", "algo.learning_starts=200", "algo.updates_per_step=0.05"]


def test_a_run_killed_four_times_matches_an_uninterrupted_run():
    command = [sys.executable, SCRIPT, "noisy_dqn", *OVERRIDES, "env.num_envs=4", "train.engine=eager", "--kills", "4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"4 kills, [1-4] during a save", result.stdout)
    assert result.stdout.count(": identical") == 5
