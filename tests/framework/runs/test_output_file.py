"""A command with an unwritable output fails early, with a one-line error."""

import errno
import os
import sys

import pytest
from tiny_runs import read_files
from written_runs import write_run


@pytest.fixture
def read_only_run(tmp_path, monkeypatch):
    """Permissions do not apply to root, so the system calls fail as on a read-only mount."""
    run = write_run(tmp_path / "run", {10: 1, 20: 2})
    directories = [str(run)]

    def reject_writes(event, arguments):
        is_write = event == "os.remove" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and str(arguments[0]).startswith(tuple(directories)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    sys.addaudithook(reject_writes)
    yield run
    directories.clear()  # an audit hook cannot be removed


@pytest.mark.parametrize(
    ("command", "name"), [("plot", "curves.png"), ("report", "report.html"), ("export", "policy.onnx")]
)
def test_read_only_directory_gives_one_error_line(read_only_run, cli, command, name):
    result = cli(command, read_only_run)
    assert (result.status, result.out) == (1, "")
    assert result.err == f"noisyrl: error: Cannot write {read_only_run / name}: Read-only file system.\n"


def test_no_figure_is_written_if_its_table_is_unwritable(read_only_run, tmp_path, cli):
    before = read_files(tmp_path)
    result = cli("plot", read_only_run, "--out", tmp_path / "a.png", "--table", read_only_run / "a.csv")
    assert f"Cannot write {read_only_run / 'a.csv'}" in result.err
    assert read_files(tmp_path) == before
