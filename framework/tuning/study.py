"""`study.json`, which marks a study directory and stores the study's identity and ended trials."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from noisyrl.errors import UsageError
from noisyrl.framework.config.kwargs import seal_settings
from noisyrl.framework.runs.files import write_text
from noisyrl.framework.runs.identity import Settings, Sources, describe_changes
from noisyrl.framework.runs.run import check_output_directory
from noisyrl.framework.tuning.objective import Objective

_FILE_NAME = "study.json"
_FORMAT_VERSION = 1

Status = Literal["running", "complete", "pruned", "failed"]


@dataclass
class Trial:
    number: int  # trial 0 uses the source config unchanged
    values: dict[str, Any]
    status: Status = "running"
    value: float | None = None  # the objective's mean over the seeds, once it is complete
    by_seed: list[float] = field(default_factory=list)
    progress: list[float] = field(default_factory=list)  # intermediate values for pruning, over all seeds
    seconds: float = 0.0
    error: str = ""


@dataclass
class Study:
    directory: Path
    identity: Settings  # the settings that must match for trials to be comparable
    trials: list[Trial] = field(default_factory=list)
    best_yaml: str = ""  # the text last written, to detect user edits

    @classmethod
    def open(cls, directory: Path, identity: Settings, sources: Sources) -> "Study":
        """The caller must hold the lock on `directory`. A study in which every trial failed is restarted."""
        existing = cls._read_file(directory) if (directory / _FILE_NAME).exists() else None
        if existing is None or all(trial.status == "failed" for trial in existing.trials):
            return cls(directory, identity)
        if changes := describe_changes(existing.identity, identity, sources):
            raise UsageError(
                f"{directory} contains a study with different settings: {changes}. "
                "Repeat the original command, or choose another --out."
            )
        return existing

    @classmethod
    def _read_file(cls, directory: Path) -> "Study":
        try:
            stored = json.loads((directory / _FILE_NAME).read_bytes())
            if stored["format_version"] > _FORMAT_VERSION:
                raise ValueError(f"format_version {stored['format_version']} requires a newer noisyrl")
            trials = [Trial(**trial) for trial in stored["trials"]]
            for trial in trials:
                has_value = isinstance(trial.value, float) == (trial.status == "complete")
                if not (has_value and trial.status in get_args(Status) and isinstance(trial.values, dict)):
                    raise ValueError(f"trial {trial.number} is malformed")
            return cls(directory, seal_settings(dict(stored["identity"])), trials, stored["best_yaml"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"Cannot read {directory / _FILE_NAME} as a study: {error}.") from None

    def write(self) -> None:
        stored = {"format_version": _FORMAT_VERSION, "identity": self.identity, "best_yaml": self.best_yaml}
        stored["trials"] = list(map(asdict, self.trials))
        write_text(self.directory / _FILE_NAME, json.dumps(stored, indent=1) + "\n")

    def add_trial(self, trial: Trial) -> None:
        self.trials = sorted([*self.trials, trial], key=lambda trial: trial.number)
        self.write()

    @property
    def source_trial(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.number == 0), None)

    def find_best_trial(self, objective: Objective) -> Trial | None:
        """Ties resolve to the lower trial number, and therefore to the source config."""
        complete = [trial for trial in self.trials if trial.status == "complete"]
        return max(complete, key=lambda trial: objective.sign * (trial.value or 0.0), default=None)


def check_study_directory(directory: Path) -> None:
    if not (directory / _FILE_NAME).exists():
        check_output_directory(directory, "study")
