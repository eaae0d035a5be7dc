"""Runs the notebook cell by cell, and each example file with the command in its docstring."""

import ast
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import noisyrl

EXAMPLES = Path(__file__).parents[2] / "examples"
CODE_CELLS = [
    cell for cell in json.loads((EXAMPLES / "noisy_layer.ipynb").read_text())["cells"] if cell["cell_type"] == "code"
]


def train_as_documented(cli, name, output_directory, *overrides):
    command = ast.get_docstring(ast.parse((EXAMPLES / name).read_text())).splitlines()[-1]
    program, *arguments = shlex.split(command)
    arguments = [argument.replace(name, str(EXAMPLES / name)) for argument in arguments]
    result = cli(*arguments, *overrides, "--out", output_directory)
    assert (program, result.status) == ("noisyrl", 0), result.err
    return noisyrl.Run(output_directory)


def test_the_notebook_is_stored_without_outputs():
    assert [cell for cell in CODE_CELLS if cell["outputs"] or cell["execution_count"]] == []


def test_the_notebook_trains_both_agents_and_plots_them(tmp_path):
    program = ["import matplotlib; matplotlib.use('agg')"]
    for cell in CODE_CELLS:
        program.append("".join(cell["source"]))
        if "parameters" in cell["metadata"].get("tags", ()):
            program.append("STEPS = 1200")
    program.append("print([len(line.get_xdata()) > 0 for panel in figure.axes for line in panel.lines])")
    result = subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == str([True] * 4)
    plain, noisy = (noisyrl.Run(directory) for directory in sorted((tmp_path / "runs").iterdir()))
    assert [(run.summary["steps"], run.summary["engine"]) for run in (plain, noisy)] == [(1200, "traced")] * 2
    assert [len(run.metrics.filter(like="sigma/").columns) for run in (plain, noisy)] == [0, 2]


@pytest.mark.usefixtures("no_curves")
def test_dqn_trains_the_custom_network(cli, tmp_path):
    run = train_as_documented(cli, "custom_network.py", tmp_path, "train.total_steps=1200", "eval.episodes=1")
    assert run.summary["updates"] > 0
    assert type(noisyrl.load(run).network).__name__ == "ResidualQNetwork"


@pytest.mark.usefixtures("no_curves")
def test_the_defaults_learn_the_custom_environment(cli, tmp_path):
    """A random policy scores -5/7."""
    assert train_as_documented(cli, "custom_env.py", tmp_path).summary["best_return"] > 0.5
