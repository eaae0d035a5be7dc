from pathlib import Path

import numpy as np
import pytest

from noisyrl import UsageError
from noisyrl.framework.config.resolve import load_config


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text(
        "extends: dqn\nenv: {id: FrozenLake-v1, kwargs: {map_name: 8x8, is_slippery: true}}\n"
        "algo: {lr: 0.1, gamma: 0.5, hidden: [4, 4, 4]}\n"
    )


def test_later_layers_take_precedence_and_extends_is_relative_to_the_file():
    Path("sub/top.yaml").write_text("extends: base.yaml\nalgo.lr: 0.2\nalgo:\n  hidden: [6]\n  n_step: 2\ntrain:\n")
    algo = load_config("sub/top.yaml", ["algo.n_step=7"]).algo
    assert (algo.name, algo.gamma, algo.lr, algo.hidden, algo.n_step) == ("dqn", 0.5, 0.2, [6], 7)


def test_preset_works_as_source_and_base(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "noisyrl.framework.config.layers.list_presets", lambda: {"lake/dqn": tmp_path / "sub/base.yaml"}
    )
    Path("top.yaml").write_text("extends: lake/dqn\n")
    assert load_config("top.yaml") == load_config("lake/dqn") == load_config("sub/base.yaml")
    with pytest.raises(UsageError, match=r"Unknown preset 'lake/dqm'\. Did you mean 'lake/dqn'"):
        load_config("lake/dqm")


def test_kwargs_merge_by_name_and_empty_mapping_clears_them():
    merged = load_config("sub/base.yaml", ["env.kwargs.is_slippery=false"])
    assert merged.env.kwargs == {"map_name": "8x8", "is_slippery": False}
    assert load_config("sub/base.yaml", ["env.kwargs={}"]).env.kwargs == {}


def test_python_overrides_accept_nesting_and_numpy_values():
    typed = load_config("dqn", ["algo.hidden=[3,4]", "train.seed=5", "algo.lr=0.5"])
    assert typed == load_config("dqn", {"algo": {"hidden": (3, 4), "lr": np.float32(0.5)}, "train.seed": np.int64(5)})


def test_file_can_extend_an_algorithm_from_its_plugin(unload_modules, monkeypatch):
    from noisyrl.framework import registry

    monkeypatch.setitem(registry._registered, "algorithm", {})
    Path("sub/custom.py").write_text(
        "import noisyrl\n@noisyrl.register('algorithm', 'custom')\n"
        "class Custom(noisyrl.Algorithm):\n    defaults = {'algo.gamma': 0.25}\n"
    )
    Path("sub/top.yaml").write_text("extends: custom\nplugins: custom.py\nenv.id: CartPole-v1\n")
    config = load_config("sub/top.yaml")
    assert (config.algo.gamma, config.plugins) == (0.25, [str(Path("sub/custom.py").resolve())])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("extends: top.yaml", "part of a cycle"),
        ("extends: missing.yaml", "no file missing.yaml"),
        ("extends: dqm", "Unknown algorithm 'dqm'. Did you mean 'dqn'"),
        ("extends: [dqn, a3c]", "one preset or file"),
        ("extend: dqn", "algo.name is missing"),
        ("extends: dqn\nalgo.lr: 1\nalgo: {lr: 2}", "algo.lr is set twice"),
        ("extends: sub/base.yaml\nplugins: [1]", "plugins must be a list"),
        ("extends: sub/base.yaml\nalgo: {gamma: 2}", "algo.gamma must be"),
        ("# nothing yet", "is empty"),
    ],
)
def test_error_names_the_file(text, cause):
    Path("top.yaml").write_text(text)
    with pytest.raises(UsageError, match=rf"top\.yaml.*{cause}"):
        load_config("top.yaml")


def test_run_directory_is_rejected_as_source():
    Path("sub/config.yaml").write_text("extends: dqn")
    with pytest.raises(UsageError, match="noisyrl resume sub"):
        load_config("sub")
