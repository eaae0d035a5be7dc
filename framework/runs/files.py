"""File error messages, and atomic writes: a crash leaves either the old content or the new."""

import csv
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from noisyrl.errors import RunError, UsageError

PARTIAL = ".partial-"


class WriteError(RunError):
    """Usually caused by a full disk."""


@contextmanager
def report_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read {file}: {getattr(error, 'strerror', None) or str(error).strip()}.") from None


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise WriteError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is synced and renamed to `path` on exit."""
    temporary_path = path.with_name(f"{PARTIAL}{secrets.token_hex(4)}-{path.name}")
    try:
        with report_write_errors(path):
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):  # on a read-only mount, even a missing file gives EROFS
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
