"""`grid.json`, the manifest of a comparison directory. It lists every run, started or not."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework.config.kwargs import seal_settings
from noisyrl.framework.config.references import redact_text
from noisyrl.framework.runs.files import write_text
from noisyrl.framework.runs.identity import Settings, Sources
from noisyrl.framework.runs.migrations import FORMAT_VERSION, migrate_part

FILE = "grid.json"


@dataclass
class Group:
    """The seeds of one agent on one task."""

    name: str
    source: str
    directory_name: str  # under runs/
    settings: Settings
    seeds: list[int] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # the cause, by seed
    sources: Sources = field(default_factory=Sources)

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Group":
        group = cls(**stored)
        group.sources = Sources.read(stored["sources"])
        types = list(map(type, (group.name, group.settings, group.failures, *group.seeds)))
        is_valid = types == [str, dict, dict, *[int] * len(group.seeds)] and "env.id" in group.settings
        directory = group.directory_name
        if not is_valid or directory in ("", "..") or Path(directory).name != directory:
            raise ValueError(f"the group {group.name!r} is invalid")
        # Version 0.1.0 stored literal secrets.
        group.settings = seal_settings(group.settings)
        group.failures = {seed: redact_text(str(cause)) for seed, cause in group.failures.items()}
        return group


@dataclass
class Manifest:
    root: Path
    groups: list[Group] = field(default_factory=list)
    included: list[str] = field(default_factory=list)  # directories of runs that were trained elsewhere

    @classmethod
    def read(cls, root: Path) -> "Manifest":
        file = root / FILE
        try:
            stored = json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer noisyrl wrote it")
            stored = migrate_part("grid", stored, stored["format_version"])
            return cls(root, list(map(Group.read, stored["groups"])), list(map(str, stored["included"])))
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"Cannot read {file} as a comparison: {error}.") from None

    def write(self) -> None:
        stored = {"format_version": FORMAT_VERSION, "groups": list(map(asdict, self.groups))}
        write_text(self.root / FILE, json.dumps(stored | {"included": self.included}, indent=2) + "\n")

    def get_run_directory(self, group: Group, seed: int) -> Path:
        return self.root / "runs" / group.directory_name / f"seed-{seed}"

    def list_finished_runs(self, group: Group) -> list[Path]:
        directories = (self.get_run_directory(group, seed) for seed in group.seeds)
        return [directory for directory in directories if (directory / "summary.json").exists()]

    def include(self, path: Path) -> None:
        """Stores a relative path, so that both directories can be moved together."""
        relative = os.path.relpath(path.resolve(), self.root.resolve())
        if relative not in (".", *self.included):
            self.included.append(relative)
