import re

import pytest

from noisyrl.framework.components import tester
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.data import Episode
from noisyrl.framework.engine.activity import notify_observers
from noisyrl.framework.recorders.progress import ProgressRecorder
from noisyrl.framework.training.events import EpisodesEnded, Evaluated, Tick


@pytest.fixture
def capture_progress(tmp_path, capsys, monkeypatch):
    """Returns the stderr of a run that resumes at step 5,000 and takes 100 steps every `seconds`."""

    def capture(is_terminal, seconds=1, build_seconds=0):
        for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
        clock = [0.0]
        monkeypatch.setattr("rich.console.monotonic", lambda: clock[0])
        recorder = ProgressRecorder(load_config("dqn", ["train.total_steps=12300"]), tmp_path)
        recorder.record(EpisodesEnded(5000, [Episode(5000, 12_000.0, 9, 0), Episode(5000, 13_000.0, 9, 1)]))
        if build_seconds:
            recorder.record(Tick(4900))
            with notify_observers("the update"):
                clock[0] += build_seconds
        for step in (5000, 5100, 5200):
            recorder.record(Tick(step))
            clock[0] += seconds
        recorder.record(Evaluated(5300, 3.0, tester.Score([1.0, 2.0], [1, 2]), True, {}))
        recorder.record(Tick(5300))
        recorder.close()
        out, err = capsys.readouterr()
        assert out == ""
        return err

    return capture


def test_a_terminal_shows_a_bar_and_the_cursor_is_restored(capture_progress):
    text = capture_progress(is_terminal=True)
    last = re.sub(r"\x1b\[[\d;?]*\w", "", text).strip().splitlines()[-1]
    assert re.fullmatch(r"[━╸╺ ]+5,300/12,300 01:10 left +100 steps/s  return 12,500  eval 1\.5", last)
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


def test_a_terminal_shows_a_build_and_then_a_speed_without_it(capture_progress):
    text = capture_progress(is_terminal=True, build_seconds=7)
    assert "Compiling the update: 7 s. train.engine=traced skips this." in text
    assert "100 steps/s" in text.strip().splitlines()[-2]
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


def test_speed_is_estimated_for_a_slow_simulator(capture_progress):
    assert "2 steps/s" in capture_progress(is_terminal=False, seconds=50)


def test_a_log_gets_a_plain_line_per_evaluation(capture_progress):
    assert capture_progress(is_terminal=False) == "step 5,300/12,300  100 steps/s  return 12,500  eval 1.5  70 s left\n"
