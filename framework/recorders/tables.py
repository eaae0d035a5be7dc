"""Writes episodes.csv, evals.csv and metrics.csv."""

import csv
import io
import itertools
import logging
import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from noisyrl.framework.components.tester import replace_nan_with_none
from noisyrl.framework.config.columns import EPISODE_COLUMNS, SCORE_COLUMNS, get_mean_column, parse_info_keys
from noisyrl.framework.config.schema import Config
from noisyrl.framework.data import Episode
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.runs.files import replace_atomically, report_write_errors
from noisyrl.framework.training.events import EpisodesEnded, Evaluated, Event, Measured, Tick

log = logging.getLogger(__name__)

_get_fields = operator.itemgetter(slice(len(EPISODE_COLUMNS)))  # an episode without its info


class Table:
    """An appendable CSV file. Opening it truncates it to `row_count` rows, since a resumed run rewrites the rest."""

    def __init__(self, path: Path, columns: Sequence[str], row_count: int) -> None:
        self._path = path
        self.columns, self.row_count = list(columns), row_count
        self._buffer = io.StringIO()
        self._writer = csv.writer(self._buffer, lineterminator="\n")
        self._rewrite()
        if self.row_count < row_count:
            log.warning("%s is missing %d of its %d rows.", path, row_count - self.row_count, row_count)

    def append(self, rows: Iterable[Sequence[Any]]) -> None:
        for row in rows:
            self._writer.writerow(row)
            self.row_count += 1

    def append_mapping(self, row: Mapping[str, Any]) -> None:
        if new_columns := [name for name in row if name not in self.columns]:
            self.flush()
            self.columns += new_columns
            self._rewrite()
        self.append([[row.get(name, "") for name in self.columns]])

    def flush(self, should_fsync: bool = False) -> None:
        if self._buffer.tell() or should_fsync:
            with report_write_errors(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._buffer.getvalue())
                file.flush()
                if should_fsync:
                    os.fsync(file.fileno())
            self._buffer.seek(0)
            self._buffer.truncate()

    def _rewrite(self) -> None:
        with replace_atomically(self._path) as temp_path, temp_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(self.columns)
            max_row_count, self.row_count = self.row_count, 0
            with suppress(FileNotFoundError), self._path.open(encoding="utf-8", newline="") as old_file:
                for row in itertools.islice(filter(None, csv.reader(old_file)), 1, max_row_count + 1):
                    writer.writerow((row + [""] * len(self.columns))[: len(self.columns)])
                    self.row_count += 1


class TableRecorder(Recorder):
    is_required = True

    def __init__(self, config: Config, run_directory: Path, state: Any = None) -> None:
        self._info_keys = keys = [info_key.key for info_key in parse_info_keys(config)]
        initial = {
            "episodes": ([*EPISODE_COLUMNS, *keys], 0),
            "evals": (["step", *SCORE_COLUMNS, "train_seconds", *map(get_mean_column, keys)], 0),
            "metrics": (["step", "updates", "train_seconds"], 0),
        }
        self._tables = {name: Table(run_directory / f"{name}.csv", *(state or initial)[name]) for name in initial}

    def record(self, event: Event) -> None:
        match event:
            case EpisodesEnded():
                self._tables["episodes"].append(map(self._make_row if self._info_keys else _get_fields, event.episodes))
            case Evaluated(step, seconds, score):
                columns = {name: replace_nan_with_none(value) for name, value in score.columns.items()}
                self._tables["evals"].append_mapping({"step": step, "train_seconds": round(seconds, 3)} | columns)
            case Measured(step, updates, seconds, metrics):
                rounded = {name: float(f"{value:.6g}") for name, value in metrics.items()}
                counters = {"step": step, "updates": updates, "train_seconds": round(seconds, 3)}
                self._tables["metrics"].append_mapping(counters | rounded)
            case Tick():
                self.close()

    def state_dict(self) -> Any:
        for table in self._tables.values():
            table.flush(should_fsync=True)
        return {name: (table.columns, table.row_count) for name, table in self._tables.items()}

    def close(self) -> None:
        for table in self._tables.values():
            table.flush()

    def _make_row(self, episode: Episode) -> list[Any]:
        info = episode.info or {}  # a custom collector may omit it
        return [*_get_fields(episode), *(replace_nan_with_none(info.get(key, math.nan)) for key in self._info_keys)]
