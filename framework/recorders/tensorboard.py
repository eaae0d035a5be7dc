"""Writes TensorBoard's event files, in the run's `tensorboard` directory."""

import math
import os
import textwrap
import time
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from noisyrl.extras import require_extra
from noisyrl.framework.config.resolve import to_yaml
from noisyrl.framework.config.schema import Config
from noisyrl.framework.data import Episode
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.registry import register
from noisyrl.framework.runs.files import replace_atomically, report_write_errors
from noisyrl.framework.training.events import EpisodesEnded, Evaluated, Event, Measured, Tick

require_extra("The TensorBoard recorder", "tensorboard", "tensorboard")  # before the run directory exists

from tensorboard.compat.proto import event_pb2, summary_pb2  # noqa: E402
from tensorboard.summary.writer.record_writer import RecordWriter  # noqa: E402
from torch.utils.tensorboard.summary import text  # noqa: E402

MAX_EPISODE_POINTS = 2000
_PREFIX = "events.out.tfevents."


class EventFiles:
    """One file per training session, named after its first step.

    Unlike TensorBoard's append-only writer, this discards the events written after `state` was checkpointed.
    """

    def __init__(self, directory: Path, state: Any) -> None:
        self._directory, self._state = directory, state
        self._path: Path | None = None
        self._buffer = bytearray()
        self._records = RecordWriter(self)
        if state is not None:
            self._drop_files_after(state["file"])
            last = directory / state["file"]
            if last in self._list_files() and last.stat().st_size > state["bytes"]:
                with replace_atomically(last) as temporary_path:
                    temporary_path.write_bytes(last.read_bytes()[: state["bytes"]])

    def add(self, step: int, summary: Any) -> None:
        if self._path is None:
            name = f"{_PREFIX}{step:015d}"
            if self._state is None:  # an earlier session may have been killed before its first checkpoint
                self._drop_files_after(name)
            else:  # readers sort the files by name
                name = max([name, *(file.stem for file in self._list_files())])
            self._path = self._directory / f"{name}.{time.time_ns()}"
            self._add_event(file_version="brain.Event:2")
        self._add_event(step=step, summary=summary)

    def write(self, record: bytes) -> None:
        self._buffer += record

    def flush(self, should_fsync: bool = False) -> None:
        if self._path is not None and (self._buffer or should_fsync):
            with report_write_errors(self._path):
                self._directory.mkdir(exist_ok=True)
                with self._path.open("ab") as file:
                    file.write(self._buffer)
                    file.flush()
                    if should_fsync:
                        os.fsync(file.fileno())
                    self._state = {"file": self._path.name, "bytes": file.tell()}
            self._buffer.clear()

    def state_dict(self) -> Any:
        self.flush(should_fsync=True)
        return self._state

    def _add_event(self, **fields: Any) -> None:
        self._records.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())

    def _list_files(self) -> list[Path]:
        return list(self._directory.glob(f"{_PREFIX}{'[0-9]' * 15}.*"))

    def _drop_files_after(self, name: str) -> None:
        for file in self._list_files():
            if file.name > name:
                file.unlink()


@register("recorder", "tensorboard")
class TensorBoardRecorder(Recorder):
    """Each `episodes/` point averages the episodes since the previous point, which bounds the point count."""

    def __init__(self, config: Config, run_directory: Path, state: Any = None) -> None:
        state = state or {"files": None, "config": None, "sums": {}, "due": 0}
        self._files = EventFiles(run_directory / "tensorboard", state["files"])
        self._config, self._logged_config = to_yaml(config), state["config"]
        self._step_interval = config.train.total_steps / MAX_EPISODE_POINTS
        self._sums: dict[str, list[float]] = state["sums"]  # each curve's total and count since its last point
        self._next_step = state["due"]

    def record(self, event: Event) -> None:
        if self._logged_config != self._config:
            self._logged_config = self._config
            self._files.add(event.step, text("config", textwrap.indent(self._config, "    ")))  # Markdown's code block
        match event:
            case EpisodesEnded():
                # Group by `episode.step`, since the number of episodes per event depends on timing.
                for step, episodes in groupby(event.episodes, lambda episode: episode.step):
                    for episode in episodes:
                        self._accumulate_episode(episode)
                    if step >= self._next_step:
                        self._add_episode_means(step)
            case Evaluated():
                self._add_scalars("evals", event.step, event.score.columns | {"train_seconds": event.train_seconds})
            case Measured():
                self._add_episode_means(event.step)  # a run ends with a Measured event
                counters = {"updates": event.updates, "train_seconds": event.train_seconds}
                self._add_scalars("metrics", event.step, counters | event.metrics)
            case Tick():
                self._files.flush()

    def state_dict(self) -> Any:
        files = self._files.state_dict()
        return {"files": files, "config": self._logged_config, "sums": self._sums, "due": self._next_step}

    def close(self) -> None:
        self._files.flush()

    def _accumulate_episode(self, episode: Episode) -> None:
        for name, value in {"return": episode.score, "length": episode.length, **(episode.info or {})}.items():
            if not math.isnan(value):
                total, count = self._sums.get(name, (0.0, 0))
                self._sums[name] = [total + value, count + 1]

    def _add_episode_means(self, step: int) -> None:
        if self._sums:
            self._add_scalars("episodes", step, {name: total / count for name, (total, count) in self._sums.items()})
            self._sums, self._next_step = {}, step + self._step_interval

    def _add_scalars(self, table: str, step: int, row: Mapping[str, float]) -> None:
        values = [{"tag": f"{table}/{name}", "simple_value": value} for name, value in row.items()]
        self._files.add(step, summary_pb2.Summary(value=values))
