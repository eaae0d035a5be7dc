"""The per-user cache of native code. Each file has a checksum, since corrupt code may load and then crash."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Private to the user, because a build is native code."""
    directory = user_cache_path("noisyrl") / "graphs"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def get_cache_path(key: object, suffix: str) -> Path:
    return get_cache_directory() / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)


def is_intact(path: Path) -> bool:
    try:
        return path.with_suffix(".sha256").read_bytes() == _compute_checksum(path)
    except FileNotFoundError:
        return False


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a path in a temporary directory. The file that the block writes there replaces `path`."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        output_path = Path(directory) / path.name
        yield output_path
        path.with_suffix(".sha256").write_bytes(_compute_checksum(output_path))
        output_path.replace(path)


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
