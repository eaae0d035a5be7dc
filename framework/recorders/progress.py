"""Shows progress on standard error: a bar in a terminal, and a line per evaluation in a log."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from noisyrl.framework.config.schema import Config
from noisyrl.framework.console import make_progress_bar
from noisyrl.framework.engine.activity import observe_compilations
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.training.events import EpisodesEnded, Evaluated, Event, Tick

_SPEED_WINDOW_SECONDS = 10.0
_SKIP_HINT = "train.engine=traced skips this."


class ProgressRecorder(Recorder):
    def __init__(self, config: Config, run_directory: Path, state: Any = None) -> None:
        self._bar = make_progress_bar(
            BarColumn(bar_width=14),
            TextColumn("{task.completed:,.0f}/{task.total:,.0f}"),
            TimeRemainingColumn(compact=True, table_column=Column(no_wrap=True)),
            TextColumn("left "),
            TextColumn("{task.description}", table_column=Column()),  # wraps in a narrow terminal
            auto_refresh=False,  # a refresh thread would compete with training for the GIL
        )
        self._bar.add_task("", total=config.train.total_steps, start=False)
        (self._task,) = self._bar.tasks
        self._recent_returns: deque[float] = deque(maxlen=20)
        self._evaluation_text, self._is_speed_stale = "", True
        self._updated_at = self._bar.get_time()
        self._resources = ExitStack()
        self._resources.enter_context(observe_compilations(self._show_compilation))

    def record(self, event: Event) -> None:
        match event:
            case EpisodesEnded():
                self._recent_returns.extend(episode.score for episode in event.episodes)
            case Evaluated():
                self._evaluation_text = f"eval {_format_score(event.score.mean_return)}"
                if self._bar.disable:
                    self._update_bar(event.step)
                    line = f"step {event.step:,}/{self._task.total:,}  {self._task.description}"
                    if self._task.time_remaining:
                        line += f"  {self._task.time_remaining:,.0f} s left"
                    self._bar.console.print(line, soft_wrap=True)
            case Tick():
                self._update_bar(event.step)
                self._bar.refresh()

    def close(self) -> None:
        self._resources.close()
        if not self._bar.disable:
            self._bar.stop()

    @contextmanager
    def _show_compilation(self, label: str) -> Iterator[None]:
        if self._bar.disable:
            self._bar.console.print(f"Compiling {label}. {_SKIP_HINT}", soft_wrap=True)
            yield
        else:
            # A terminal shows one live display at a time. The next event shows the bar again.
            self._bar.live.transient = True
            self._bar.live.stop()
            self._bar.live.transient = False
            text = TextColumn(f"Compiling {label}: {{task.elapsed:.0f}} s. {_SKIP_HINT}", table_column=Column())
            status = make_progress_bar(SpinnerColumn(), text, transient=True, refresh_per_second=4)
            status.add_task("")
            with status:
                yield
        self._is_speed_stale = True

    def _update_bar(self, step: int) -> None:
        if self._is_speed_stale:  # neither a resumed run's earlier steps nor a build may affect the speed
            self._is_speed_stale = False
            self._bar.reset(self._task.id, completed=step)
            self._bar.start()
        previous_time, self._updated_at = self._updated_at, self._bar.get_time()
        # The estimate needs two updates within the period, so a slow simulator needs a longer one.
        self._bar.speed_estimate_period = max(_SPEED_WINDOW_SECONDS, 2 * (self._updated_at - previous_time))
        self._bar.update(self._task.id, completed=step)
        speed = f"{self._task.speed:,.0f} steps/s" if self._task.speed else ""
        recent = f"return {_format_score(fmean(self._recent_returns))}" if self._recent_returns else ""
        self._bar.update(self._task.id, description="  ".join(filter(None, (speed, recent, self._evaluation_text))))


def _format_score(score: float) -> str:
    return f"{score:,.0f}" if 1000 <= abs(score) < 1e9 else f"{score:.4g}"
