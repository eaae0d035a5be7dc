import logging

import pytest

from noisyrl import RunError, UsageError
from noisyrl.framework.processes.jobs import call_and_capture_errors
from noisyrl.framework.processes.ray_internals import ClusterLostError


@pytest.fixture
def logger(monkeypatch, caplog):
    logger = logging.getLogger("noisyrl")
    caplog.set_level(logging.INFO, "noisyrl")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", False)
    return logger


@pytest.mark.parametrize(
    ("error_class", "message", "fatal_error_class"),
    [(UsageError, "x", UsageError), (ClusterLostError, "x", RunError), (OSError, "OSError: x", None)],
)
def test_only_the_frameworks_errors_are_fatal(logger, error_class, message, fatal_error_class):
    def raise_error():
        raise error_class("x")

    result = call_and_capture_errors(raise_error)
    assert (result.error, result.fatal_error_class) == (message, fatal_error_class)
    assert result.is_usage_error == (error_class is UsageError)
    assert "in raise_error" in result.trace


def test_each_result_has_only_the_log_records_of_its_call(logger):
    first, second = call_and_capture_errors(logger.info, "a"), call_and_capture_errors(logger.warning, "b")
    assert (first.log_records, first.warnings) == ([(logging.INFO, "a")], [])
    assert (second.log_records, second.warnings) == ([(logging.WARNING, "b")], ["b"])
