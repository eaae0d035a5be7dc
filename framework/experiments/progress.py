"""Shows a grid's progress on standard error: one line per completed run, and a progress bar in a terminal."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress

from rich.progress import BarColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from noisyrl.framework.console import make_progress_bar
from noisyrl.framework.experiments.grid import PendingRun
from noisyrl.framework.processes.jobs import JobResult

log = logging.getLogger(__name__)

_TAIL_BYTES = 4096


class GridProgress:
    def __init__(self, runs: Sequence[PendingRun], is_shown: bool) -> None:
        self._runs, self._is_shown = runs, is_shown
        self.remaining_indices = set(range(len(runs)))
        self._logged_warnings: set[str] = set()
        self._bar = make_progress_bar(
            *(BarColumn(bar_width=24), TextColumn("{task.percentage:.0f}% {task.description}"), TimeElapsedColumn()),
            *(TextColumn("so far,"), TimeRemainingColumn(), TextColumn("left")),
            is_shown=is_shown,
            auto_refresh=False,  # a refresh thread could hold a lock when a worker is forked
            transient=True,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task("", total=len(runs), completed=sum(map(_read_progress, runs)))  # type: ignore[arg-type]
        self._bar.start()

    def refresh(self) -> None:
        if not self._bar.disable:
            ended_count = len(self._runs) - len(self.remaining_indices)
            completed = ended_count + sum(_read_progress(self._runs[index]) for index in self.remaining_indices)
            description = f"({ended_count}/{len(self._runs)} runs)"
            self._bar.update(self._task, completed=completed, description=description, refresh=True)

    def report_result(self, result: JobResult) -> None:
        run = self._runs[result.key]
        self.remaining_indices.remove(result.key)
        title = f"{run.plan.agent} on {run.plan.task}, seed {run.seed}"
        counter = f"[{len(self._runs) - len(self.remaining_indices)}/{len(self._runs)}]"
        for warning in result.warnings:
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                log.warning("%s: %s", title, warning)
        if result.error:
            log.warning("%s %s failed: %s", counter, title, result.error)
        elif self._is_shown:
            self._bar.console.print(f"{counter} {title} finished", soft_wrap=True)

    def close(self) -> None:
        self._bar.stop()


def _read_progress(run: PendingRun) -> float:
    with suppress(OSError, ValueError, IndexError), (run.directory / "metrics.csv").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        step = int(file.read().split(b"\n")[-2].partition(b",")[0])
        return min(1.0, step / run.plan.config["train"]["total_steps"])
    return 0.0
