"""The `checkpoints/` directory: JSON manifests, each listing the safetensors files of one checkpoint.

New files get new names and the manifest is replaced last, so saving is atomic.
"""

import copy
import json
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from noisyrl.errors import UsageError
from noisyrl.framework.runs.files import PARTIAL, report_write_errors, write_text
from noisyrl.framework.runs.migrations import FORMAT_VERSION, migrate_part
from noisyrl.framework.runs.tree_file import compute_checksum, read_tree, write_tree

_CHECKPOINT_NAMES = ("best", "last", "previous")
_PART_FILE = re.compile(r"(best|last)-\d+-[a-z]+-[0-9a-f]{8}\.safetensors")


class CorruptCheckpointError(UsageError):
    """A file of the checkpoint is missing, truncated or modified."""


class Checkpoints:
    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory / "checkpoints"

    def at_step(self, step: int) -> "Checkpoints":
        """Returns the store whose "last" checkpoint has the weights that were kept at `step`."""
        store = copy.copy(self)
        store.directory = self.directory / f"step-{step}"
        return store

    def list_steps(self) -> list[int]:
        names = [path.parent.name.removeprefix("step-") for path in self.directory.glob("step-*/last.json")]
        return sorted(int(name) for name in names if name.isdecimal())

    def exists(self, name: str) -> bool:
        return self._get_manifest_path(name).exists()

    def save(self, name: str, step: int, parts: dict[str, Any], keep_previous: bool = False) -> None:
        """With `keep_previous`, the replaced checkpoint is kept as "previous", in case the new one is corrupted."""
        with report_write_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
        if name == "last":
            self.discard("previous")  # first, so that at most two are on disk
        manifest_path = self._get_manifest_path(name)
        try:
            entries = {}
            for part, tree in parts.items():
                file = f"{name}-{step}-{part}-{secrets.token_hex(4)}.safetensors"
                entries[part] = {"file": file, "crc32": write_tree(self.directory / file, tree)}
            if keep_previous and self.exists(name):
                write_text(self._get_manifest_path("previous"), manifest_path.read_text(encoding="utf-8"))
            manifest = {"format_version": FORMAT_VERSION, "step": step, "parts": entries}
            write_text(manifest_path, json.dumps(manifest, indent=2) + "\n")
        finally:
            self._delete_unreferenced_files()

    def load(self, name: str, part: str) -> Any:
        """Returns None if the checkpoint has no such part."""
        manifest = self._read_manifest(name)
        entry = manifest["parts"].get(part)
        if entry is None:
            return None
        path = self.directory / entry["file"]
        try:
            if not path.is_file() or compute_checksum(path) != entry["crc32"]:
                raise ValueError("it is missing, or its checksum does not match")
            return migrate_part(part, read_tree(path), manifest["format_version"])
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise CorruptCheckpointError(f"The checkpoint file {path} is corrupt: {error}.") from None

    def fall_back_to_previous(self) -> None:
        self._get_manifest_path("previous").replace(self._get_manifest_path("last"))

    def discard(self, name: str) -> None:
        self._get_manifest_path(name).unlink(missing_ok=True)
        self._delete_unreferenced_files()

    def _get_manifest_path(self, name: str) -> Path:
        return self.directory / f"{name}.json"

    def _read_manifest(self, name: str) -> dict[str, Any]:
        path = self._get_manifest_path(name)
        if not path.is_file():
            raise CorruptCheckpointError(f"There is no '{name}' checkpoint in {self.directory}.")
        try:
            manifest = json.loads(path.read_bytes())
            is_newer = manifest["format_version"] > FORMAT_VERSION
            if not is_newer and not all(_PART_FILE.fullmatch(entry["file"]) for entry in manifest["parts"].values()):
                raise ValueError("it lists an invalid part file name")
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CorruptCheckpointError(f"The checkpoint file {path} is corrupt: {error!r}.") from None
        if is_newer:
            raise UsageError(
                f"{path} has format version {manifest['format_version']}, and this noisyrl reads up to version "
                f"{FORMAT_VERSION}. Upgrade noisyrl to open it."
            )
        return manifest

    def _delete_unreferenced_files(self) -> None:
        """Deletes replaced parts and the temporary files of interrupted saves."""
        referenced: set[str] = set()
        for name in _CHECKPOINT_NAMES:
            with suppress(CorruptCheckpointError):
                referenced |= {entry["file"] for entry in self._read_manifest(name)["parts"].values()}
        for path in self.directory.glob("*"):
            is_temporary = path.name.startswith((PARTIAL, ".tmp"))  # safetensors writes through its own ".tmp" file
            if is_temporary or (_PART_FILE.fullmatch(path.name) and path.name not in referenced):
                with suppress(OSError):  # Windows cannot delete a mapped file; a later call retries
                    path.unlink()
