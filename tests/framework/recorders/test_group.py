import pytest
from tiny_runs import assert_same_run, resume, train

import noisyrl
from noisyrl.framework.recorders.recorder import Recorder

pytestmark = pytest.mark.usefixtures("no_curves")

SHORT = {"train.total_steps": 80}


@noisyrl.register("recorder", "unreliable")
class UnreliableRecorder(Recorder):
    failing_method = ""
    error = ConnectionError("the server is down")
    last_step = 0

    def __init__(self, config, run_directory, state=None):
        self.fail_in("__init__")

    def fail_in(self, method):
        if method == self.failing_method:
            raise self.error

    def record(self, event):
        self.fail_in("record")
        type(self).last_step = event.step

    def state_dict(self):
        self.fail_in("state_dict")
        return object() if self.failing_method == "state" else None

    def close(self):
        self.fail_in("close")


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), SHORT)


@pytest.mark.parametrize("method", ["__init__", "record", "state_dict", "state", "close"])
def test_a_failed_recorder_is_detached_and_reported(tmp_path, monkeypatch, caplog, baseline_run, method):
    monkeypatch.setattr(UnreliableRecorder, "failing_method", method)
    run = train(tmp_path, SHORT | {"recorders": ["unreliable"]})
    assert_same_run(baseline_run, run)
    (failure,) = run.summary["recorder_failures"]
    assert failure["error"].startswith("TypeError" if method == "state" else "ConnectionError: the server is down")
    assert caplog.text.count("The recorder unreliable failed") == run.describe().count("unreliable failed") == 1


def test_resume_reattaches_the_recorder_and_keeps_its_failures(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(UnreliableRecorder, "failing_method", "record")
        run = train(tmp_path, SHORT | {"recorders": ["unreliable"]})
    assert len(resume(run, {"train.total_steps": 96}).summary["recorder_failures"]) == 1
    assert UnreliableRecorder.last_step == 96


def test_a_usage_error_in_a_constructor_aborts_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(UnreliableRecorder, "failing_method", "__init__")
    monkeypatch.setattr(UnreliableRecorder, "error", noisyrl.UsageError("no project name"))
    with pytest.raises(noisyrl.UsageError, match="no project name"):
        train(tmp_path, SHORT | {"recorders": ["unreliable"]})


def test_a_failure_of_the_csv_tables_ends_the_run(tmp_path, monkeypatch):
    def raise_error(*arguments):
        raise OSError("the volume is unmounted")

    monkeypatch.setattr("noisyrl.framework.recorders.tables.Table.append", raise_error)
    with pytest.raises(OSError, match="the volume is unmounted"):
        train(tmp_path, SHORT)
    assert not (tmp_path / "summary.json").exists()
