import pickle
import subprocess
import sys

import pytest
from tiny_runs import read_files, resume, train

from noisyrl import Run, UsageError
from noisyrl.framework.config.resolve import load_config

pytestmark = pytest.mark.usefixtures("no_curves")

LOCKING_PROGRAM = """
import pathlib, sys
from noisyrl.framework.runs.run import lock_directory
with lock_directory(pathlib.Path(sys.argv[1])), lock_directory(pathlib.Path(sys.argv[2])):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("out", "message"),
    [("run", "noisyrl resume"), (".", "is not empty"), ("notes", "is a file"), ("notes/run", "Cannot write in")],
)
def test_out_never_overwrites(tmp_path, out, message):
    train(tmp_path / "run")
    (tmp_path / "notes").write_text("text")
    before = read_files(tmp_path)
    with pytest.raises(UsageError, match=message):
        train(tmp_path / out, {"train.seed": 1})
    assert read_files(tmp_path) == before


def test_lock_excludes_other_writers_and_is_released_on_kill(tmp_path):
    old, new = train(tmp_path / "old"), tmp_path / "new"
    command = [sys.executable, "-c", LOCKING_PROGRAM, old, new]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "held\n"
        for operation in (lambda: resume(old, {"train.total_steps": 280}), lambda: train(new)):
            with pytest.raises(UsageError, match="Another process is training"):
                operation()
        process.kill()
    assert resume(old, {"train.total_steps": 280}).summary["steps"] == 280
    assert train(new).summary["steps"] == 240


def test_error_names_the_missing_file(tmp_path):
    with pytest.raises(UsageError, match="is not a directory"):
        Run(tmp_path / "missing")
    with pytest.raises(UsageError, match=r"has no config\.yaml"):
        Run(tmp_path)
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UsageError, match="has not finished"):
        Run(tmp_path).describe()
    with pytest.raises(UsageError, match=r"Cannot read .*evals\.csv"):
        _ = Run(tmp_path).evals


def test_config_is_a_read_only_view_of_the_current_settings(tmp_path):
    run = train(tmp_path, {"algo.lr": 0.25, "env.wrappers": [{"name": "gymnasium.wrappers:OrderEnforcing"}]})
    config = run.config
    assert config.algo.lr == config["algo"]["lr"] == config["algo.lr"] == 0.25
    assert (config.plugins, config.env.kwargs) == ([], {})
    assert config.env.wrappers[0].name == "gymnasium.wrappers:OrderEnforcing"
    assert load_config(config) == load_config(tmp_path / "config.yaml")
    with pytest.raises(AttributeError, match="Did you mean 'gamma'"):
        _ = config.algo.gama
    with pytest.raises(AttributeError):
        config.algo.lr = 1
    with pytest.raises(TypeError):
        config["algo"]["lr"] = 1
    config.algo.hidden.clear()
    config.to_dict()["algo"].clear()
    assert config == run.config.to_dict() == pickle.loads(pickle.dumps(config))
    resume(run, {"train.total_steps": 280})
    assert run.config.train.total_steps == 280


def test_config_imports_no_code_and_resolves_no_reference(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_HOST", "lab")
    (tmp_path / "custom.py").write_text("raise SystemExit('imported')")
    (tmp_path / "config.yaml").write_text(
        "plugins: [custom.py]\nalgo.name: custom\nalgo: {}\n"
        "env: {id: 'custom:Env', kwargs: {a.host: '${oc.env:LAB_HOST}', token: xq7-Zk2w9}}"
    )
    program = (
        "import sys, noisyrl; config = noisyrl.Run('.').config; "
        "print(config.algo.name, config.env.kwargs['a.host'], config.env.kwargs.token[:9], 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output == "custom ${oc.env:LAB_HOST} ${secret: False\n"
