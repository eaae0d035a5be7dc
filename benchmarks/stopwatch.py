"""Times an interval of training that starts once every collector and the learner have warmed up."""

import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

import noisyrl
from noisyrl.framework.components.replay import UniformReplay
from noisyrl.framework.config.schema import Config
from noisyrl.framework.data import Fragment
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.training.events import EpisodesEnded, Event, Measured

_WARMUP_SECONDS = 1.0


@dataclass(frozen=True)
class Reading:
    wall_time: float
    cpu_seconds: float  # of the driver, all its threads
    step: int
    fragment_count: int  # added to a `counting` replay


@dataclass(frozen=True)
class TimedInterval:
    first: Reading
    last: Reading

    @property
    def steps_per_second(self) -> float:
        return (self.last.step - self.first.step) / (self.last.wall_time - self.first.wall_time)


class MeasurementComplete(BaseException):
    """Not an Exception, so that no checkpoint is written for it."""


@noisyrl.register("replay", "counting")
class CountingReplay(UniformReplay):
    fragment_count: ClassVar[int] = 0

    def add(self, fragment: Fragment) -> None:
        CountingReplay.fragment_count += 1
        super().add(fragment)


@noisyrl.register("recorder", "stopwatch")
class Stopwatch(Recorder):
    seconds: ClassVar[float] = 0.0
    readings: ClassVar[list[Reading]] = []

    def __init__(self, config: Config, directory: Path, state: Any = None) -> None:
        self._env_count = config.env.num_envs
        self._cold_workers = set(range(config.runtime.workers))
        self._warmup_end_time: float | None = None
        self._step = 0

    def record(self, event: Event) -> None:
        now = time.time()
        if isinstance(event, EpisodesEnded):
            self._cold_workers -= {episode.stream // self._env_count for episode in event.episodes}
        elif isinstance(event, Measured) and event.updates and not self._cold_workers and self._warmup_end_time is None:
            self._warmup_end_time = now + _WARMUP_SECONDS
        if (
            self._warmup_end_time is not None and now > self._warmup_end_time and event.step > self._step
        ):  # just after a fragment
            self.readings.append(Reading(now, time.process_time(), event.step, CountingReplay.fragment_count))
            if now - self.readings[0].wall_time > self.seconds:
                raise MeasurementComplete
        self._step = max(self._step, event.step)


def time_noisyrl(source: str, overrides: dict[str, Any], seconds: float) -> TimedInterval:
    """Time an ordinary run, which writes its CSV files, and stop it after `seconds`."""
    Stopwatch.seconds, Stopwatch.readings = seconds, []
    defaults = {"train.total_steps": 10**7, "train.seed": 100, "eval.episodes": 0, "recorders": ["stopwatch"]}
    with tempfile.TemporaryDirectory() as directory, suppress(MeasurementComplete):
        noisyrl.train(source, defaults | overrides, directory, progress=False)
    return TimedInterval(Stopwatch.readings[0], Stopwatch.readings[-1])


def format_spread(values: list[float]) -> str:
    return f"{median(values):,.0f}" + (f" ({min(values):,.0f}-{max(values):,.0f})" if len(values) > 1 else "")


def print_row(*cells: object, is_header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * is_header, flush=True)
