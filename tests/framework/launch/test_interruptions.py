import itertools
import shutil
import signal

import numpy as np
import pytest
from tiny_runs import WALK_SETTINGS, assert_same_run, load_checkpoint_part, resume, train

from noisyrl import RunError
from noisyrl.framework.training.events import Evaluated, Tick

pytestmark = pytest.mark.usefixtures("no_curves")

HOOKED = WALK_SETTINGS | {"recorders": ["hooked"]}


def trigger_on_call(call_number, action):
    calls = itertools.count(1)
    return lambda: action() if next(calls) == call_number else None


def trigger_on_event(event_class, step, action):
    return lambda event: action() if isinstance(event, event_class) and event.step == step else None


def raise_simulator_error():
    raise OSError("the simulator disconnected")


def make_signal_sender(*signal_numbers):
    def action():
        for number in signal_numbers:
            signal.raise_signal(number)

    return action


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("noisy_dqn", {"train.engine": "traced", "algo.noise_hold": "episode", "env.id": "CartPole-v1"}),
        ("dqn", {"env.frame_stack": 2, "algo.n_step": 3}),
        ("noisy_a3c", {"train.engine": "traced"}),
        ("a3c", {}),
    ],
)
def test_a_signalled_and_moved_run_matches_an_uninterrupted_run(tmp_path, hooks, algorithm, overrides):
    expected_run = train(tmp_path / "expected", HOOKED | overrides, algorithm)
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    hooks["event"] = trigger_on_event(Tick, 48, make_signal_sender(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "interrupted", HOOKED | overrides, algorithm)
    assert load_checkpoint_part(tmp_path / "interrupted")["step"] == 48
    moved = shutil.move(tmp_path / "interrupted", tmp_path / "moved")

    hooks["event"] = trigger_on_event(Evaluated, 160, make_signal_sender(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        resume(moved)
    assert load_checkpoint_part(moved)["step"] == 160
    assert not (moved / "summary.json").exists()

    hooks.clear()
    assert resume(moved).summary["best_return"] == expected_run.summary["best_return"]
    assert_same_run(expected_run, moved)
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))


def test_a_second_sigint_stops_immediately_and_resume_does_not_duplicate_rows(tmp_path, hooks):
    expected_run = train(tmp_path / "expected", WALK_SETTINGS)
    hooks["step"] = trigger_on_call(200, make_signal_sender(signal.SIGINT, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "interrupted", WALK_SETTINGS)
    assert load_checkpoint_part(tmp_path / "interrupted")["step"] == 0
    assert len((tmp_path / "interrupted/episodes.csv").read_text().splitlines()) > 10
    assert_same_run(expected_run, resume(tmp_path / "interrupted"))


def test_sigint_in_the_last_iteration_finishes_the_run_and_then_propagates(tmp_path, hooks):
    hooks["event"] = trigger_on_event(Evaluated, 240, make_signal_sender(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, HOOKED)
    assert (tmp_path / "summary.json").exists()


@pytest.mark.parametrize("every_seconds", [0, 60])
@pytest.mark.parametrize(
    ("algorithm", "hook_name", "make_hook"),
    [
        ("noisy_dqn", "step", lambda: trigger_on_call(150, raise_simulator_error)),
        ("noisy_a3c", "step", lambda: trigger_on_call(150, raise_simulator_error)),
        ("noisy_dqn", "step", lambda: trigger_on_call(83, raise_simulator_error)),  # in the first evaluation
        ("hooked_dqn", "loss", lambda: trigger_on_call(9, raise_simulator_error)),
        ("a3c", "event", lambda: trigger_on_event(Evaluated, 240, raise_simulator_error)),
    ],
)
def test_a_run_resumed_after_an_error_matches_an_uninterrupted_run(
    tmp_path, hooks, algorithm, hook_name, make_hook, every_seconds
):
    overrides = HOOKED | {"checkpoint.every_seconds": every_seconds}
    expected_run = train(tmp_path / "expected", overrides | {"checkpoint.every_seconds": 60}, algorithm)
    hooks[hook_name] = make_hook()
    with pytest.raises(OSError, match="simulator"):
        train(tmp_path / "interrupted", overrides, algorithm)
    assert load_checkpoint_part(tmp_path / "interrupted")["step"] >= 80
    hooks.clear()
    assert_same_run(expected_run, resume(tmp_path / "interrupted", {"checkpoint.every_seconds": 60}))


def test_a_recurring_error_restarts_the_episodes(tmp_path, hooks, caplog):
    hooks["step"] = trigger_on_call(150, raise_simulator_error)
    with pytest.raises(OSError, match="simulator"):
        train(tmp_path, WALK_SETTINGS | {"eval.episodes": 0})
    hooks["step"] = trigger_on_call(150, raise_simulator_error)
    with pytest.raises(OSError, match="simulator"):
        resume(tmp_path)
    assert "Resuming from 'previous', at step 0" in caplog.text
    hooks["step"] = trigger_on_call(150, raise_simulator_error)
    assert resume(tmp_path).summary["steps"] == 240
    assert "restart, because an error" in caplog.text


def test_resume_does_not_roll_back_beyond_the_time_limit(tmp_path, hooks, monkeypatch):
    monkeypatch.setattr("noisyrl.framework.launch.saver.MAX_ROLLBACK_SECONDS", 0)
    hooks["step"] = trigger_on_call(150, raise_simulator_error)
    with pytest.raises(OSError, match="simulator"):
        train(tmp_path, HOOKED | {"eval.episodes": 0})
    checkpoint_step, events = load_checkpoint_part(tmp_path)["step"], []
    hooks.update(step=trigger_on_call(150, raise_simulator_error), event=events.append)
    assert resume(tmp_path).summary["steps"] == 240
    assert min(event.step for event in events) >= checkpoint_step > 140


def test_an_environment_that_cannot_be_restored_restarts_only_its_episode(tmp_path, hooks, caplog):
    hooks["event"] = trigger_on_event(Tick, 104, make_signal_sender(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, HOOKED | {"eval.episodes": 0})
    rows = (tmp_path / "episodes.csv").read_text()
    hooks.clear()
    hooks["step"] = trigger_on_call(1, lambda: {"reward": 100.0})
    run = resume(tmp_path)
    assert "1 of 2 environments cannot be restored" in caplog.text
    assert (tmp_path / "episodes.csv").read_text().startswith(rows)
    assert run.summary["steps"] == 240
    assert run.episodes["return"].max() < 100


def iterate_arrays(tree):
    if isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from iterate_arrays(item)
    elif isinstance(tree, np.ndarray | float):
        yield tree


@pytest.mark.parametrize(
    ("algorithm", "hook_name", "call_number", "value", "source"),
    [
        ("noisy_dqn", "step", 150, {"reward": np.nan}, "reward is nan"),
        ("a3c", "step", 150, {"observation": np.float32([0, np.inf])}, r"observation\[1\] is inf"),
        ("noisy_dqn", "step", 83, {"reward": np.nan}, "running an evaluation"),
        ("hooked_dqn", "loss", 9, np.nan, "loss of update 9"),
    ],
)
def test_nan_stops_the_run_and_is_never_saved(tmp_path, hooks, algorithm, hook_name, call_number, value, source):
    hooks[hook_name] = trigger_on_call(call_number, lambda: value)
    with pytest.raises(RunError, match=source):
        train(tmp_path, WALK_SETTINGS, algorithm)
    arrays = list(
        iterate_arrays([load_checkpoint_part(tmp_path, "last", name) for name in ("weights", "training", "replay")])
    )
    assert load_checkpoint_part(tmp_path)["step"] >= 80
    assert arrays
    assert all(np.isfinite(array).all() for array in arrays)
    assert "nan" not in (tmp_path / "episodes.csv").read_text()
