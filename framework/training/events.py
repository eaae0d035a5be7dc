"""The events that the trainer sends to recorders."""

from dataclasses import dataclass
from typing import Any

from noisyrl.framework.components.tester import Score
from noisyrl.framework.data import Episode


@dataclass(frozen=True)
class Event:
    step: int


@dataclass(frozen=True)
class Tick(Event):
    """Comes several times a second. Its timing is not reproducible, so nothing that is stored may depend on it."""


@dataclass(frozen=True)
class EpisodesEnded(Event):
    episodes: list[Episode]


@dataclass(frozen=True)
class Measured(Event):
    updates: int
    train_seconds: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Evaluated(Event):
    train_seconds: float
    score: Score
    is_best: bool
    weights: dict[str, Any]  # the ones that were scored, as a checkpoint holds them


@dataclass(frozen=True)
class CheckpointDue(Event):
    """For the session only. `step` has just reached `due_step`, a multiple of `checkpoint.every_steps`."""

    due_step: int
