"""The cache of builds, and builds that fail. A fake replaces Inductor, since a real build is slow."""

import pytest
import torch
import toys

from noisyrl import UsageError
from noisyrl.framework.engine import cache, native_library
from noisyrl.framework.engine.dry_run import make_repeatable
from noisyrl.framework.engine.routine import Engine, Routine


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "noisyrl" / "graphs"


@pytest.fixture
def builds(monkeypatch):
    modules = {}

    def compile_(module, state, package):
        name = str(len(modules))
        modules[name] = module
        package.write_text(name)

    def load(package, state):
        if package.read_text() not in modules:
            raise RuntimeError("not a package")
        return make_repeatable(lambda: modules[package.read_text()](*state))

    monkeypatch.setattr(native_library, "write_build", compile_)
    monkeypatch.setattr(native_library, "load_build", load)
    return modules


def run_routine(x, factor=2, may_fall_back=False):
    routine = Routine(lambda: [x * factor], Engine("compiled", may_fall_back), torch.Generator(), "the update", {})
    return routine()[0].tolist(), routine.engine.name


def test_cache_key_depends_on_shapes_and_constants_but_not_values(builds, cache_directory):
    assert [run_routine(torch.ones(1)), run_routine(torch.full((1,), 4.0))] == [([2], "compiled"), ([8], "compiled")]
    assert len(builds) == 1
    assert [run_routine(torch.ones(2))[0], run_routine(torch.ones(1), factor=3)[0]] == [[2, 2], [3]]
    assert len(builds) == 3
    assert cache_directory.stat().st_mode & 0o077 == 0


def test_cache_key_depends_on_the_torch_version(builds, monkeypatch):
    run_routine(torch.ones(1))
    monkeypatch.setattr(torch, "__version__", "99")
    run_routine(torch.ones(1))
    assert len(builds) == 2


def test_corrupt_build_is_recompiled(builds, cache_directory):
    run_routine(torch.ones(1))
    next(cache_directory.glob("*.so")).write_text("corrupt")
    assert run_routine(torch.ones(1)) == ([2], "compiled")
    assert len(builds) == 2


@pytest.mark.parametrize("corruption", ["zeroed block", "no checksum"])
def test_build_that_fails_its_checksum_is_never_loaded(corruption, builds, cache_directory, monkeypatch):
    content, loaded = b"native code " * 1000, []
    monkeypatch.setattr(
        native_library,
        "write_build",
        lambda module, state, package: builds.update({len(builds): package.write_bytes(content)}),
    )
    monkeypatch.setattr(
        native_library,
        "load_build",
        lambda package, state: loaded.append(package.read_bytes()) or (lambda count=1: [state[0] * 2]),
    )
    run_routine(torch.ones(1))
    if corruption == "zeroed block":
        next(cache_directory.glob("*.so")).write_bytes(content[:4096] + bytes(4096) + content[8192:])
    else:
        next(cache_directory.glob("*.sha256")).unlink()
    assert [run_routine(torch.ones(1)) for _ in range(2)] == [([2], "compiled")] * 2
    assert loaded == [content] * 3
    assert len(builds) == 2


def test_build_with_incorrect_results_is_not_used(builds):
    run_routine(torch.ones(1))
    builds["0"] = lambda x: [x * 3]
    assert run_routine(torch.ones(1), may_fall_back=True) == ([2], "traced")


@pytest.mark.parametrize("error", [RuntimeError("C++ compile error\nand its output"), AssertionError()])
def test_failed_build_falls_back_under_auto_and_raises_otherwise(error, monkeypatch, caplog):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(native_library, "write_build", fail)
    assert run_routine(torch.ones(1), may_fall_back=True) == ([2], "traced")
    (line,) = toys.get_log_messages(caplog)
    assert f"could not be compiled: {type(error).__name__}" in line
    assert "\n" not in line
    with pytest.raises(UsageError, match=r"Use train\.engine=traced"):
        run_routine(torch.ones(1))


def test_unloadable_package_falls_back_under_auto(monkeypatch):
    monkeypatch.setattr(
        native_library, "write_build", lambda module, state, package: package.write_text("not native code")
    )
    assert run_routine(torch.ones(1), may_fall_back=True) == ([2], "traced")


def test_full_cache_disk_falls_back_under_auto(monkeypatch, caplog):
    def raise_disk_full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache.tempfile, "TemporaryDirectory", raise_disk_full)
    assert run_routine(torch.ones(1), may_fall_back=True) == ([2], "traced")
    assert "No space left" in caplog.text
