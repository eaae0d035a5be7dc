"""Fixtures for all tests. They use a temporary state directory, but share the cache of compiled graphs."""

import importlib
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

LONGEST_MODULES = ("test_packaging", "test_actors", "test_built_ins", "test_supervised_actor", "test_docs")


def pytest_collection_modifyitems(items):
    """The longest modules start first, so that no process of a parallel run is left alone with one."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_MODULES)


@pytest.fixture(autouse=True, scope="session")
def state_directory(tmp_path_factory):
    """Set through the environment, so that it also holds in the processes that a test starts."""
    directory = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(directory))
        yield directory


@pytest.fixture
def switch_user(tmp_path_factory, monkeypatch):
    """After a call, no existing run is trusted."""
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="module")
def ray():
    """One private Ray for a module's tests. To the runs, it is a Ray that the user's program has started."""
    from noisyrl.framework.processes.cluster import connect_to_ray

    with connect_to_ray(None, cpu_count=2) as module:
        yield module


@pytest.fixture
def no_curves(monkeypatch):
    """Plotting takes longer than a tiny run."""
    monkeypatch.setattr("noisyrl.framework.reports.curves.save_curves", lambda run, file: None)


@pytest.fixture
def hooks(monkeypatch):
    """The hooks of tiny_plugin.py. Every iteration ticks, so that where a run stops does not depend on time."""
    plugin = importlib.import_module("tiny_plugin")
    monkeypatch.setattr("noisyrl.framework.training.trainer._SECONDS_PER_TICK", -1.0)
    yield plugin.hooks
    plugin.hooks.clear()


@pytest.fixture
def unload_modules(tmp_path, monkeypatch):
    """Unloads the modules and environment ids from `tmp_path`, when called and at the end of the test."""
    import gymnasium

    path, ids = list(sys.path), set(gymnasium.registry)
    monkeypatch.setattr(sys, "path", list(path))

    def unload():
        module_names = {
            name for name, module in list(sys.modules.items()) if str(tmp_path) in str(_get_module_file(module))
        }
        for name in module_names:
            del sys.modules[name]
        for name in set(gymnasium.registry) - ids:
            if getattr(gymnasium.registry[name].entry_point, "__module__", None) in module_names:
                del gymnasium.registry[name]
        sys.path[:] = path

    yield unload
    unload()


def _get_module_file(module):
    return getattr(module, "__dict__", {}).get("__file__")


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, and returns its `status`, `out` and `err`."""
    from noisyrl.scripts.cli import main

    def run(*arguments):
        logger = logging.getLogger("noisyrl")
        previous_state = logger.handlers, logger.level, logger.propagate
        capfd.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as system_exit:
            status = system_exit.code
        finally:
            logger.handlers, level, logger.propagate = previous_state
            logger.setLevel(level)
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def import_benchmark(monkeypatch):
    """Imports a script of benchmarks/ by its name."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module
