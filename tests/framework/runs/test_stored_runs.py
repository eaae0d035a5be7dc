"""Runs of each format version. Never regenerate a released one: add a directory for each new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import noisyrl
from noisyrl.framework.runs.migrations import FORMAT_VERSION

STORED = Path(__file__).parents[2] / "stored_runs"
RUNS = sorted(STORED.glob("v*/*/config.yaml"))


def test_every_format_version_has_stored_runs():
    assert {config.parents[1].name for config in RUNS} == {f"v{version + 1}" for version in range(FORMAT_VERSION)}


@pytest.mark.parametrize("config", RUNS, ids=lambda config: f"{config.parents[1].name}-{config.parent.name}")
def test_stored_run_loads_and_resumes(config, tmp_path):
    run = noisyrl.Run(shutil.copytree(config.parent, tmp_path / "run"))
    expected = json.loads((run.path / "expected.json").read_text())
    agent = noisyrl.load(run, "last")
    assert [agent.act(observation) for observation in expected["observations"]] == expected["actions"]
    if "q_values" in expected:
        values = [agent.q_values(observation) for observation in expected["observations"]]
        np.testing.assert_allclose(values, expected["q_values"], rtol=1e-4, atol=1e-5)
    assert f"{run.summary['steps']:,} steps" in run.describe()
    episodes, (steps, updates) = run.episodes, (run.summary[name] for name in ("steps", "updates"))
    noisyrl.resume(run, {"train.total_steps": steps + 80}, progress=False)
    assert run.summary["updates"] == updates + 10  # so the replay needed no refilling
    assert run.episodes.iloc[: len(episodes)].equals(episodes)
    # Each environment's episode lengths sum to its step count, so the resume restarted no episode.
    assert len(run.episodes) > len(episodes)
    for _, rows in run.episodes.groupby("env"):
        assert (rows["length"].cumsum() * run.config.env.num_envs - rows["step"]).abs().max() < run.config.env.num_envs
