"""The interface and the result type for running functions in other processes."""

import logging
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from typing import Any

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.config.references import redact_text

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Job:
    """`function`, `arguments` and the return value must be picklable."""

    key: Any  # copied to the result
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    code_key: Hashable = None  # jobs share a process only if this is equal, since Python caches modules by name
    uses_ray: bool = False


@dataclass
class JobResult:
    key: Any = None
    value: Any = None
    error: str = ""  # empty on success
    trace: str = ""
    fatal_error_class: type[UsageError | RunError] | None = None  # set if a retry would fail in the same way
    log_records: list[tuple[int, str]] = field(default_factory=list)  # (level, message)

    @property
    def is_usage_error(self) -> bool:
        return self.fatal_error_class is UsageError

    @property
    def warnings(self) -> list[str]:
        return [message for level, message in self.log_records if level >= logging.WARNING]


def call_and_capture_errors(function: Callable[..., Any], *arguments: Any) -> JobResult:
    """Only for worker processes: it replaces the handlers of the `noisyrl` logger."""
    result, logger, handler = JobResult(), logging.getLogger("noisyrl"), BufferingHandler(sys.maxsize)
    logger.handlers, logger.propagate = [handler], False
    try:
        result.value = function(*arguments)
    except BaseException as error:  # an environment may call sys.exit()
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, UsageError | RunError):
            message, result.fatal_error_class = str(error), UsageError if isinstance(error, UsageError) else RunError
        result.error, result.trace = redact_text(message), redact_text(traceback.format_exc())
    result.log_records = [(record.levelno, redact_text(record.getMessage())) for record in handler.buffer]
    return result


class JobExecutor(ExitStack, ABC):
    """A context manager that runs jobs concurrently, and stops the running ones on exit. Failures are isolated."""

    def __init__(self, max_job_count: int) -> None:
        super().__init__()
        self.max_job_count = max_job_count  # the concurrency limit; may be changed at any time
        self._pending_jobs: list[Job] = []
        self._running_jobs: dict[Any, Job] = {}  # by handle: a worker process or a Ray task

    def submit(self, job: Job) -> None:
        self._pending_jobs.append(job)
        self._start_jobs()

    def iterate_results(self, on_poll: Callable[[], object] = lambda: None) -> Iterator[JobResult]:
        """Yields results as jobs complete, including jobs submitted meanwhile. Calls `on_poll` before each poll."""
        while self._pending_jobs or self._running_jobs:
            self._start_jobs()
            on_poll()
            results = self._collect_results()
            self._start_jobs()
            yield from results

    def _start_jobs(self) -> None:
        while self._pending_jobs and len(self._running_jobs) < self.max_job_count:
            self._start_next_job()

    def _collect_results(self) -> list[JobResult]:
        return [replace(result, key=self._running_jobs.pop(handle).key) for handle, result in self._poll_jobs()]

    @abstractmethod
    def _start_next_job(self) -> None:
        """Starts one job, and moves it from `_pending_jobs` to `_running_jobs`."""

    @abstractmethod
    def _poll_jobs(self) -> Iterator[tuple[Any, JobResult]]:
        """Yields the handle and result of each completed job. Blocks for at most POLL_SECONDS."""
