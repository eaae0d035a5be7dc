"""Runs jobs in persistent local worker processes, so that each imports torch once."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from noisyrl.framework.machine import count_cores, get_memory_bytes, limit_run_cores
from noisyrl.framework.processes.exit_command import register_exit_command
from noisyrl.framework.processes.jobs import POLL_SECONDS, Job, JobExecutor, JobResult, call_and_capture_errors

_USABLE_MEMORY_FRACTION = 0.8
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def count_parallel_jobs(cores_per_job: int, bytes_per_job: float) -> int:
    usable_bytes = _USABLE_MEMORY_FRACTION * get_memory_bytes()
    return max(1, min(count_cores() // cores_per_job, int(usable_bytes / bytes_per_job)))


def _serve_jobs(connection: Connection, parent_connection: Connection) -> None:
    parent_connection.close()
    os.setsid()  # the pool forwards signals, and kills the process group, which includes any simulators
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    sys.stdout, sys.stderr = sys.__stderr__, sys.__stderr__  # keeps an environment's output out of the parent's stdout
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments, core_count = connection.recv()
            limit_run_cores(core_count)
            connection.send(call_and_capture_errors(function, *arguments))


def _can_fork(job: Job) -> bool:
    """A fork starts immediately and inherits what a script or notebook registered. Ray and CUDA are not fork-safe."""
    has_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.device_count() > 0
    return sys.platform == "linux" and not has_gpu and not (job.uses_ray and "ray" in sys.modules)


class _Worker:
    def __init__(self, job: Job) -> None:
        self.kind = job.code_key, _can_fork(job)
        context: Any = multiprocessing.get_context("fork" if _can_fork(job) else "spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_jobs, args=(child_connection, self.connection))
        with ThreadPoolExecutor(1) as thread:  # OpenMP hangs in a child that was forked from a thread that has used it
            # Before `_serve_jobs`, a signal would run the parent's handler, whose exception leaves the child hanging.
            thread.submit(signal.pthread_sigmask, signal.SIG_BLOCK, _STOP_SIGNALS).result()
            # A child that collected the parent's garbage would run its destructors, such as ALE's, which joins threads.
            gc.freeze()
            try:
                thread.submit(self.process.start).result()
            finally:
                gc.unfreeze()
        child_connection.close()
        self._exit_pipe = register_exit_command(f"kill -KILL {self.process.pid} -{self.process.pid}")

    def poll_result(self) -> JobResult | None:
        """Also checks the process, because a child of a dead worker can hold the pipe open."""
        result, is_alive = None, self.process.is_alive()
        try:
            result = self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            self.process.join(POLL_SECONDS)
            is_alive = False
        return result if result or is_alive else JobResult(error=_describe_exit_code(self.process.exitcode or 0))

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self._exit_pipe.close()
        self.process.join()
        self.connection.close()


def _describe_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The worker process exited with status {exit_code}."
    hint = " The machine may have run out of memory." if -exit_code == signal.SIGKILL else ""
    return f"The worker process was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)}).{hint}"


class ProcessPool(JobExecutor):
    """An early exit, as on SIGINT or SIGTERM, waits for each run to save. A second signal ends the wait."""

    def __init__(self, max_job_count: int) -> None:
        super().__init__(max_job_count)
        self._idle_workers: list[_Worker] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
            self.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
        self.callback(self._stop_workers)
        return self

    def _stop_workers(self) -> None:
        with ExitStack() as stack:
            for worker in (*self._idle_workers, *self._running_jobs):
                stack.callback(worker.close)
            for worker in self._running_jobs:
                worker.process.terminate()
            while self._running_jobs:
                self._collect_results()

    def _start_next_job(self) -> None:
        """Prefers a job that can reuse an idle worker."""
        for dead_worker in [worker for worker in self._idle_workers if not worker.process.is_alive()]:
            self._idle_workers.remove(dead_worker)
            dead_worker.close()
        kinds = [worker.kind for worker in self._idle_workers]
        index = next((i for i, job in enumerate(self._pending_jobs) if (job.code_key, _can_fork(job)) in kinds), 0)
        job = self._pending_jobs.pop(index)
        if (kind := (job.code_key, _can_fork(job))) in kinds:
            worker = self._idle_workers.pop(kinds.index(kind))
        else:
            if len(kinds) + len(self._running_jobs) >= self.max_job_count:
                self._idle_workers.pop(0).close()
            worker = _Worker(job)
        self._idle_workers.append(worker)  # until the job is sent, which fails if it cannot be pickled
        with suppress(ConnectionError):  # `poll_result` reports a dead process
            worker.connection.send((job.function, job.arguments, max(1, count_cores() // self.max_job_count)))
        self._running_jobs[self._idle_workers.pop()] = job

    def _poll_jobs(self) -> Iterator[tuple[_Worker, JobResult]]:
        wait([worker.connection for worker in self._running_jobs], POLL_SECONDS)
        for worker in list(self._running_jobs):
            if result := worker.poll_result():
                self._idle_workers.append(worker)
                yield worker, result
                if result.error:  # the failure may have corrupted the state of the process
                    self._idle_workers.pop().close()
