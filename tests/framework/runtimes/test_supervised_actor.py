"""Workers that die, hang or raise."""

import numpy as np
import psutil
import pytest
from simulators import make_simulator_overrides, read_events
from tiny_runs import load_checkpoint_part, make_settings, train

import noisyrl
from noisyrl import RunError
from noisyrl.framework.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("ray", "no_curves")

OVERRIDES = {"runtime.workers": 2, "runtime.hang_seconds": 2, "eval.episodes": 0, "algo.buffer_size": 1000}


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("fault", "mode", "expected_message"),
    [
        ("die", "async", "Worker 0 died"),
        pytest.param("hang", "sync", "time.sleep(600)", marks=pytest.mark.slow),
        pytest.param("freeze", "sync", "Worker 0 made no progress for 2 s", marks=pytest.mark.slow),
        ("raise", "sync", "ValueError: the solver diverged"),
    ],
)
def test_a_failed_worker_restarts_with_new_seeds_and_no_transition_spans_the_restart(
    tmp_path, monkeypatch, caplog, fault, mode, expected_message
):
    trainers, weights = set(), Trainer.export_weights
    monkeypatch.setattr(Trainer, "export_weights", lambda self: trainers.add(self) or weights(self))
    # With one worker, an async run cannot finish without the restart.
    workers = {"runtime.mode": mode, "runtime.workers": 1 if mode == "async" else 2, "algo.n_step": 3}
    run = train(tmp_path / "run", OVERRIDES | workers | make_simulator_overrides(tmp_path, fault=fault, has_child=True))
    assert (run.summary["steps"], run.summary["updates"]) == (240, (240 - 60) // 8)
    assert expected_message in caplog.text
    events = read_events(tmp_path).iloc[3:]  # skips the instance that was opened to read the spaces
    opened = events.query("event == 'open'")
    assert opened.query("index == 0")["pid"].nunique() == 2
    assert events.query("event == 'reset'")["value"].is_unique
    assert not any(map(is_running, opened["value"]))
    if fault in ("hang", "raise"):
        assert len(events.query("event == 'close'")) == len(opened)
    (trainer,) = trainers
    batch = trainer.updater.replay.storage.gather(np.arange(240), n_step=3)
    seeds, steps = (batch["next_obs/part0"] - batch["obs/part0"]).T
    assert not seeds.any()
    np.testing.assert_allclose(batch["discount"], 0.99**steps, rtol=1e-5)


def test_slow_steps_cause_no_restart_even_if_the_fragment_exceeds_hang_seconds(tmp_path):
    overrides = {"runtime.workers": 1, "runtime.hang_seconds": 1, "train.total_steps": 8}
    train(tmp_path / "run", OVERRIDES | overrides | make_simulator_overrides(tmp_path, delay=0.4))
    opened = read_events(tmp_path).query("event == 'open'")
    assert list(opened["index"]) == [0, 0, 1]  # one to read the spaces, then two in a worker that is never restarted


def test_exceeding_max_restarts_ends_the_run_with_a_checkpoint_and_the_traceback(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    overrides = OVERRIDES | {"runtime.max_restarts": 1, "train.total_steps": 10_000}
    with pytest.raises(RunError, match=r'(?s)max_restarts=1.*simulators.py", line \d+, in step.*the solver diverged'):
        noisyrl.train(
            "noisy_dqn",
            make_settings("noisy_dqn", overrides | make_simulator_overrides(tmp_path, fault="raise always")),
            tmp_path / "run",
        )
    stderr = capsys.readouterr().err
    assert stderr.rindex("\x1b[?25h") > stderr.rindex("\x1b[?25l")  # the cursor is visible again
    assert load_checkpoint_part(tmp_path / "run")["step"] >= 2 * 28 * 4
    events = read_events(tmp_path)["event"].value_counts()
    assert events["open"] == events["close"] == 1 + 4 + 2


@pytest.mark.slow
def test_the_evaluator_restarts_and_repeats_its_evaluation(tmp_path, caplog):
    overrides = {"runtime.workers": 1, "runtime.mode": "async", "eval.episodes": 1}
    run = train(
        tmp_path / "run",
        OVERRIDES | overrides | make_simulator_overrides(tmp_path, fault="die", faulty_index=2, fault_step=3),
    )
    assert "The evaluator died" in caplog.text
    assert list(run.evals["step"]) == [80, 160, 240]
