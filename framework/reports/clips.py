"""Selects runs for a report and records their video clips."""

import logging
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.inference.video_file import require_video_file
from noisyrl.framework.runs.entries import Entry
from noisyrl.framework.runs.run import Run
from noisyrl.framework.runs.trust import require_trust

log = logging.getLogger(__name__)

CLIP_SECONDS = 10.0


@dataclass(frozen=True)
class Clip:
    """The content of an MP4 file, or the error that prevented recording."""

    entry: Entry
    video: bytes = b""
    error: str = ""


def select_median_runs(entries: Sequence[Entry], scores: Mapping[Entry, float]) -> list[Entry]:
    """Return each agent's median run (the best is biased), ordered by the agent's rank on its task, then by input."""
    by_task: dict[str, dict[str, list[Entry]]] = {}
    for entry in sorted((entry for entry in entries if math.isfinite(scores[entry])), key=scores.__getitem__):
        by_task.setdefault(entry.task, {}).setdefault(entry.agent, []).append(entry)
    ranked: list[tuple[int, Entry]] = []
    for agents in by_task.values():
        medians = [runs[(len(runs) - 1) // 2] for runs in agents.values()]
        ranked += enumerate(sorted(medians, key=scores.__getitem__, reverse=True))
    return [entry for _, entry in sorted(ranked, key=lambda pair: (pair[0], entries.index(pair[1])))]


def record_clip(entry: Entry, trust: bool) -> Clip:
    with tempfile.TemporaryDirectory(prefix="noisyrl-report-") as directory:
        file = Path(directory, "clip.mp4")
        try:
            require_video_file(file)
            if not trust:
                require_trust(Run(entry.path).stored_config())
            from noisyrl.framework.inference.video import record  # imports torch, so validate first

            record(entry.path, file, seconds=CLIP_SECONDS, trust=trust)
        except Exception as error:  # a user environment may raise any type; the report must still be written
            reason = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
            log.warning("Cannot record a clip of %s: %s", entry.path, reason)
            return Clip(entry, error=reason)
        return Clip(entry, file.read_bytes())
