"""A run reports its builds apart from its work, and Ctrl-C stops one. A fake replaces the compiler."""

import os
import select
import signal
import time
from contextlib import ExitStack, suppress

import pytest
import toys

import noisyrl
from noisyrl.framework.engine import activity, cache, native_library
from noisyrl.framework.engine.codegen.compiler import Compiler, CompilerError
from noisyrl.framework.engine.dry_run import make_repeatable


@pytest.fixture
def build_hooks(monkeypatch, tmp_path):
    """Functions that each build calls."""
    hooks, modules = [], {}

    def write_build(module, state, path):
        for hook in hooks:
            hook()
        modules[path.name] = module
        path.touch()

    def load_build(path, state):
        return make_repeatable(lambda: modules[path.name](*state))

    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr("noisyrl.framework.engine.choice.has_compiler", lambda: True)
    monkeypatch.setattr(native_library, "write_build", write_build)
    monkeypatch.setattr(native_library, "load_build", load_build)
    return hooks


def test_build_time_is_reported_apart_and_adds_up_over_resumes(build_hooks, monkeypatch, tmp_path, no_curves, capsys):
    delays = []
    monkeypatch.setattr(activity, "perf_counter", lambda: time.perf_counter() + sum(delays))
    monkeypatch.setattr(activity, "_activity", activity._Activity())
    build_hooks.append(lambda: delays.append(10_000))
    run = toys.train(tmp_path, train__engine="compiled", train__total_steps=96)
    assert len(delays) == 2  # the policy and the update
    assert "building graphs 200" in run.describe()
    for path in cache.get_cache_directory().glob("*.so"):
        path.unlink()
    summary = noisyrl.resume(run, {"train.total_steps": 192}).summary
    assert summary["build_seconds"] == pytest.approx(40_000, abs=1000)
    assert max(summary[f"{name}_seconds"] for name in ("train", "collect", "learn", "eval")) < 1000
    assert "Compiling the update. train.engine=traced skips this.\n" in capsys.readouterr().err


def test_ctrl_c_stops_a_build_and_the_run_resumes(build_hooks, tmp_path, no_curves, caplog):
    build_hooks += [lambda: signal.raise_signal(signal.SIGINT), lambda: pytest.fail("the build continued")]
    with pytest.raises(KeyboardInterrupt):
        toys.train(tmp_path, train__engine="compiled", train__total_steps=96)
    assert "The last checkpoint is at step 0" in caplog.text
    build_hooks.clear()
    assert noisyrl.resume(tmp_path / "run", progress=False).summary["steps"] == 96


@pytest.fixture
def shell_compiler():
    compiler = object.__new__(Compiler)
    compiler._executable = "sh"
    return compiler


def test_interrupt_kills_the_compiler_and_its_children(shell_compiler, tmp_path):
    os.mkfifo(fifo_path := tmp_path / "fifo")
    with ExitStack() as stack:
        with (
            suppress(KeyboardInterrupt),
            shell_compiler._start_process(["-c", f"sleep 600 > {fifo_path} & wait"], tmp_path / "out"),
        ):
            fifo = stack.enter_context(fifo_path.open())
            raise KeyboardInterrupt
        assert select.select([fifo], [], [], 60)[0]  # the end of the file, once its writer is dead


def test_compiler_error_starts_with_its_first_error_line(shell_compiler, tmp_path):
    arguments = ["-c", "echo In function; echo a.cpp: error: oops >&2; exit 1"]
    with (
        pytest.raises(CompilerError, match=r"^a\.cpp: error: oops"),
        shell_compiler._start_process(arguments, tmp_path / "out"),
    ):
        pass
