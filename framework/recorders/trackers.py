"""The base of the recorders that send a run to an experiment tracker, which cannot delete a point."""

from statistics import fmean
from typing import Any

from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.training.events import EpisodesEnded, Evaluated, Event, Measured

TABLES = ("episodes", "evals", "metrics")


class TrackerRecorder(Recorder):
    """A resumed run repeats the events after its checkpoint, so steps up to `logged_steps` are skipped."""

    def __init__(self, run_id: str, logged_steps: dict[str, float], state: Any) -> None:
        self.run_id, self._logged_steps = run_id, logged_steps
        self._episodes: list[dict[str, float]] = state["episodes"] if state else []

    def log_row(self, row: dict[str, float], step: int) -> None:
        """Each key is TABLE/COLUMN, and one of the columns is `step`."""
        raise NotImplementedError

    def record(self, event: Event) -> None:
        match event:
            case EpisodesEnded():
                self._episodes += [
                    {"return": episode.score, "length": episode.length, **(episode.info or {})}
                    for episode in event.episodes
                ]
            case Evaluated():
                self._log_new_row("evals", event.step, event.score.columns)
            case Measured():
                self._log_new_row("metrics", event.step, event.metrics | {"updates": event.updates})
                if episodes := self._episodes:
                    means = {name: fmean(episode[name] for episode in episodes) for name in episodes[0]}
                    self._log_new_row("episodes", event.step, means)
                    self._episodes = []

    def state_dict(self) -> Any:
        return {"run_id": self.run_id, "episodes": self._episodes}

    def _log_new_row(self, table: str, step: int, row: dict[str, float]) -> None:
        if step > self._logged_steps.get(table, -1):
            self.log_row({f"{table}/{name}": value for name, value in (row | {"step": step}).items()}, step)
