import shutil
from pathlib import Path

import pytest
from tiny_runs import USER_MODULE_SOURCE, read_files, resume, train

import noisyrl
from noisyrl import UsageError

pytestmark = pytest.mark.usefixtures("no_curves")

SHORT_RUN = {"train.total_steps": 16}
CODE_SETTINGS = {
    "plugin": "plugins: [untrusted.py]",
    "module plugin": "plugins: untrusted",
    "wrapper": "env.wrappers: [{name: 'untrusted:Wrap'}]",
    "class": "env.id: untrusted:Pole",
    "module id": "env.id: untrusted:untrusted-v0",
    "file": "env.id: untrusted.py:Pole",
}
OPERATIONS = {
    "evaluate": lambda **trust: noisyrl.evaluate("run", 1, **trust),
    "load": lambda **trust: noisyrl.load("run", **trust),
    "resume": lambda **trust: resume("run", {"train.total_steps": 32}, **trust),
    "train": lambda **trust: noisyrl.train("run/config.yaml", out="new", progress=False, **trust),
    "view": lambda **trust: noisyrl.train(noisyrl.Run("run").config, out="new", progress=False, **trust),
    "extends": lambda **trust: noisyrl.train("custom.yaml", out="new", progress=False, **trust),
}


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), SHORT_RUN).path


@pytest.fixture
def make_untrusted_run(plain_run, tmp_path, monkeypatch, unload_modules):
    """Creates `run`, another user's run with a Python file, and returns the marker that importing it creates."""
    monkeypatch.chdir(tmp_path)
    Path("custom.yaml").write_text("extends: run/config.yaml")

    def make_run(lines):
        config = shutil.copytree(plain_run, tmp_path / "run") / "config.yaml"
        text = config.read_text()
        default_lines = {"plugins": "plugins: []", "env.wrappers": "  wrappers: []", "env.id": "  id: "}
        for key, default in (default_lines | {"runtime.address": "  address: "}).items():
            text = text.replace(default, "#") if f"{key}:" in lines else text
        config.write_text(f"{text}{lines}\n")
        config.with_name("untrusted.py").write_text(USER_MODULE_SOURCE)
        return config.with_name("untrusted.imported")

    return make_run


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("code_setting", CODE_SETTINGS)
def test_untrusted_code_is_imported_only_with_trust(make_untrusted_run, code_setting, operation):
    marker = make_untrusted_run(CODE_SETTINGS[code_setting])
    before = read_files("run")
    with pytest.raises(UsageError, match=r"untrusted.*--trust"):
        OPERATIONS[operation]()
    assert read_files("run") == before
    assert not Path("new").exists()
    OPERATIONS[operation](trust=True)
    assert marker.exists()


@pytest.mark.parametrize(
    "lines",
    [
        "env.id: ${env.kwargs.a}\nenv.kwargs.a: CartPole-v1",
        "env.kwargs.entry: ['untrusted:Pole']",
        "extends: other.yaml",
        "runtime.address: localhost",
    ],
)
def test_indirect_names_require_trust(make_untrusted_run, lines):
    make_untrusted_run(lines)
    with pytest.raises(UsageError, match="--trust"):
        noisyrl.evaluate("run", 1)


@pytest.mark.parametrize("code_setting", CODE_SETTINGS)
def test_init_from_an_untrusted_run_imports_nothing(make_untrusted_run, code_setting):
    marker = make_untrusted_run(CODE_SETTINGS[code_setting])
    assert train("new", SHORT_RUN | {"train.init_from": "run", "train.init_replay": True}).summary["steps"] == 16
    assert not marker.exists()


def test_run_that_names_no_code_needs_no_trust(plain_run, switch_user):
    switch_user()
    assert len(noisyrl.evaluate(plain_run, 2).returns) == 2


def test_trust_record_is_per_user_and_excludes_an_edited_config(tmp_path, unload_modules, switch_user):
    for name in ("custom.py", "other.py"):
        (tmp_path / name).write_text(USER_MODULE_SOURCE)
    run = train(tmp_path / "run", SHORT_RUN | {"plugins": [tmp_path / "custom.py"]})
    edited = shutil.copytree(run, tmp_path / "edited") / "config.yaml"
    assert len(noisyrl.evaluate(edited.parent, 1).returns) == 1
    edited.write_text(edited.read_text().replace("custom.py", "other.py"))
    with pytest.raises(UsageError, match="--trust"):
        noisyrl.evaluate(edited.parent, 1)
    switch_user()
    with pytest.raises(UsageError, match="--trust"):
        noisyrl.evaluate(run, 1)


def test_config_yaml_outside_a_run_needs_no_trust(make_untrusted_run):
    marker = make_untrusted_run(CODE_SETTINGS["plugin"])
    for file in [*Path("run").glob("*.csv"), *Path("run/checkpoints").iterdir()]:
        file.unlink()
    OPERATIONS["train"]()
    assert marker.exists()
