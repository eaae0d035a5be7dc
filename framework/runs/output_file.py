"""Checks that an output file is writable before its content is computed."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from noisyrl.errors import UsageError
from noisyrl.framework.runs.files import report_write_errors


def require_output_file(file: Path, suffixes: Sequence[str]) -> None:
    if file.suffix.lower() not in suffixes:
        raise UsageError(f"{file}: the name must end in {', '.join(suffixes)}.")
    with report_write_errors(file):
        if not file.parent.is_dir():
            raise UsageError(f"{file}: there is no directory {file.parent}.")
        if file.is_dir():
            raise UsageError(f"{file} is a directory.")
        tempfile.TemporaryFile(dir=file.parent).close()  # permission bits do not show a read-only mount
