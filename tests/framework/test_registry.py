import importlib

import pytest

from noisyrl import UsageError
from noisyrl.framework import registry


@pytest.fixture(autouse=True)
def empty_explorer_registry(monkeypatch):
    monkeypatch.setitem(registry._registered, "explorer", {})


def make_component(name):
    return type(name, (), {"__module__": "custom"})


def test_registered_class_is_found_and_listed():
    custom = registry.register("explorer", "custom")(make_component("Custom"))
    assert registry.find_component("explorer", "custom") is custom
    assert registry.list_names("explorer") == ["custom"]


def test_redefining_a_class_replaces_it():
    registry.register("explorer", "custom")(make_component("Custom"))
    redefined = registry.register("explorer", "custom")(make_component("Custom"))
    assert registry.find_component("explorer", "custom") is redefined


@pytest.mark.parametrize(("kind", "name"), [("algorithm", "dqn"), ("replay", "uniform")])
def test_built_in_name_cannot_be_registered(kind, name):
    with pytest.raises(UsageError, match=f"'{name}' is taken by noisyrl"):
        registry.register(kind, name)(make_component("Custom"))
    assert registry.find_component(kind, name).__module__.startswith("noisyrl.")


def test_unknown_name_or_kind_suggests_the_closest():
    with pytest.raises(UsageError, match="Did you mean 'noisy_dqn'"):
        registry.find_component("algorithm", "NoisyDQN")
    with pytest.raises(UsageError, match="Did you mean 'algorithm'"):
        registry.register("algoritm", "custom")
    with pytest.raises(UsageError, match="none to choose from"):
        registry.find_component("explorer", "custom")


@pytest.fixture
def install_package(tmp_path, monkeypatch, unload_modules):
    """Installs a one-module package in pip's layout. By default the module registers a DQN under each name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_checked_names", set())
    registry.load_components("algorithm")  # the built-in ones register once, and must outlive the test
    monkeypatch.setitem(registry._registered, "algorithm", dict(registry._registered["algorithm"]))

    def install_package(package, *names, code=None):
        dist_info = tmp_path / f"{package}-1.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        entries = "".join(f"{name} = {package}_module\n" for name in names)
        (dist_info / "entry_points.txt").write_text(f"[noisyrl.plugins]\n{entries}")
        classes = "".join(f"@noisyrl.register('algorithm', '{name}')\nclass {name}(DQN): ...\n" for name in names)
        valid_code = f"import noisyrl\nfrom noisyrl.algos.dqn import DQN\n{classes}"
        (tmp_path / f"{package}_module.py").write_text(valid_code if code is None else code)
        importlib.invalidate_caches()
        registry._checked_names.clear()  # as in a new process

    return install_package


@pytest.fixture
def train(cli, tmp_path, no_curves):
    overrides = ("train.total_steps=16", "train.engine=eager", "eval.episodes=0")
    return lambda name: cli("train", name, *overrides, "--out", tmp_path / "runs" / name)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "fails to import: ZeroDivisionError"),
        ("import absent", "fails to import: ModuleNotFoundError: No module named 'absent'"),
        ("raise SystemExit(3)", "fails to import: SystemExit"),
        ("", "registers no algorithm of that name"),
    ],
)
def test_broken_installed_plugin_is_reported_and_isolated(install_package, cli, train, code, message):
    install_package("broken", "broken", code=code)
    install_package("valid", "valid")
    result = train("broken")
    assert result.status == 2
    assert result.err.startswith(f"noisyrl: error: The installed plugin 'broken' (broken_module) {message}")
    assert train("valid").status == 0
    assert {"dqn", "broken", "valid"} <= set(cli("list").out.split())
    assert {"dqn", "broken", "valid"} & registry.load_components("algorithm").keys() == {"dqn", "valid"}


def test_installed_plugin_reports_its_missing_extra(install_package, train):
    install_package(
        "optional", "optional", code="from noisyrl.extras import require_extra; require_extra('It', 'video', 'absent')"
    )
    assert train("optional").err.startswith("noisyrl: error: It ")


def test_conflicting_entry_point_is_rejected_and_other_names_work(install_package, train):
    install_package("first", "both", "first_only")
    install_package("second", "both", "second_only")
    for other in ("first_only", "second_only"):  # whichever has been imported so far
        result = train("both")
        assert result.status == 2
        assert "'both' is claimed by the installed packages first (first_module) and second (second_" in result.err
        assert train(other).status == 0
    assert "both" not in registry.load_components("algorithm")


def test_installed_plugin_cannot_reuse_a_built_in_name(install_package, train):
    install_package("custom", "dqn")
    assert "claimed by the installed packages custom (custom_module) and noisyrl (" in train("dqn").err
    assert train("noisy_dqn").status == 0


def test_script_cannot_reuse_the_name_of_an_installed_plugin(install_package):
    install_package("vendor", "shared")
    with pytest.raises(UsageError, match=r"'shared' is taken by vendor_module\.shared\. Rename custom\.Custom"):
        registry.register("algorithm", "shared")(make_component("Custom"))
