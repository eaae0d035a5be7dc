import gc
import os
import signal
import sys

import psutil
import pytest
import torch

from noisyrl.framework.processes import pool
from noisyrl.framework.processes.jobs import Job
from noisyrl.framework.processes.pool import ProcessPool


def run_jobs(max_job_count, *jobs):
    with ProcessPool(max_job_count) as executor:
        for job in jobs:
            executor.submit(job)
        return {result.key: result for result in executor.iterate_results()}


def test_a_failed_job_does_not_affect_other_jobs():
    results = run_jobs(
        2,
        Job("raises", int, ("x",)),
        Job("exits", sys.exit, (3,)),
        Job("dies", signal.raise_signal, (signal.SIGKILL,)),
        Job("works", abs, (-4,)),
    )
    assert results["raises"].error.startswith("ValueError: invalid literal")
    assert "Traceback" in results["raises"].trace
    assert results["exits"].error == "SystemExit: 3"
    assert "signal 9" in results["dies"].error
    assert (results["works"].value, results["works"].error) == (4, "")


def test_jobs_share_a_process_only_if_their_code_keys_are_equal():
    results = run_jobs(1, *(Job(key, os.getpid, code_key=key[0]) for key in ("a1", "b1", "a2")))
    assert results["a1"].value == results["a2"].value != results["b1"].value
    assert not any(psutil.pid_exists(result.value) for result in results.values())


def test_a_worker_can_use_threads_after_its_parent_has():
    program = "import signal, torch; signal.alarm(20); torch.set_num_threads(2); torch.ones(10**6).exp()"
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(10**6).exp()
    torch.set_num_threads(thread_count)
    assert run_jobs(1, Job(0, exec, (program, {})))[0].error == ""


@pytest.mark.parametrize(("cores", "gigabytes", "expected"), [(1, 1, 8), (3, 1, 2), (1, 5, 3), (9, 1, 1), (1, 99, 1)])
def test_the_job_count_is_limited_by_cores_and_memory(monkeypatch, cores, gigabytes, expected):
    monkeypatch.setattr(pool, "count_cores", lambda: 8)
    monkeypatch.setattr(pool, "get_memory_bytes", lambda: 20e9)
    assert pool.count_parallel_jobs(cores, gigabytes * 1e9) == expected


class FinaliserMarker:
    """Cyclic garbage, like an emulator whose destructor joins threads that a fork does not inherit."""

    def __init__(self, file):
        self.file, self.cycle = file, self

    def __del__(self):
        self.file.write_text(str(os.getpid()))


def test_forked_worker_does_not_finalise_the_parents_garbage(tmp_path):
    gc.disable()
    try:
        FinaliserMarker(tmp_path / "pid")
        assert not run_jobs(1, Job("collects", gc.collect, ()))["collects"].error
        assert not (tmp_path / "pid").exists()
    finally:
        gc.enable()
    gc.collect()
    assert (tmp_path / "pid").read_text() == str(os.getpid())
