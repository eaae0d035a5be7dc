"""Runs each library in a subprocess, and interleaves their timed intervals (laps)."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from jobs import Job
from platformdirs import user_cache_path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
RESULTS = ROOT / "runs/benchmarks"
NOISYRL = Path(sys.executable).with_name("noisyrl")
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rejax": "Rejax", "rltools": "RLtools"}
_PROGRAMS = {
    "noisyrl": "ours.py",
    "sb3": "sb3_peer.py",
    "sbx": "sb3_peer.py",
    "rejax": "rejax_peer.py",
    "rltools": "rltools_peer.py",
}
_VENV_NAMES = {"sb3": ".venv-sbx", "sbx": ".venv-sbx", "rejax": ".venv-rejax", "rltools": ".venv-rltools"}
# Laps exclude compiling, so this cache only shortens their start-up.
_JAX_CACHE_VARIABLES = {
    "JAX_COMPILATION_CACHE_DIR": str(RESULTS / "jax-cache"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}


def split_arguments(
    arguments: Sequence[str], known: Collection[str], default: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """Return the names and the key=value overrides. Without names, use `default`, or else all of `known`."""
    names = [argument for argument in arguments if "=" not in argument]
    for name in set(names) - set(known):
        sys.exit(f"Unknown name '{name}'. Choose from: {', '.join(known)}.")
    return names or list(default or known), [argument for argument in arguments if "=" in argument]


class BenchmarkProcess:
    """The peers' virtual environments are in the directory PEER_VENVS, by default the repository root."""

    def __init__(self, job: Job, variables: dict[str, str] | None = None) -> None:
        self.job, python = job, Path(sys.executable)
        if job.library in PEERS:
            python = Path(os.environ.get("PEER_VENVS", ROOT), _VENV_NAMES[job.library], "bin/python")
            if not python.exists():
                sys.exit(f"{python} does not exist. Run `make peers` to install it.")
            jax_cache = _JAX_CACHE_VARIABLES if job.kind == "laps" else {}
            variables = _build_thread_limits(job.threads) | jax_cache | (variables or {})
        self._stderr = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed with the process)
        self._process = subprocess.Popen(
            [python, HERE / _PROGRAMS[job.library], json.dumps(asdict(job))],
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._stderr, "text": True},
            env=os.environ | (variables or {}),
        )

    def send_request(self, request: object = None) -> dict[str, Any]:
        """Send `request` and return the response. Without `request`, wait for the initial response."""
        if request is not None:
            print(request, file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._stderr.seek(0)
        sys.exit(f"{self._stderr.read()}\n{self.job.library} exited with status {status} on {self.job.work.env}.")

    def request_exit(self) -> None:
        """The process exits at EOF on stdin."""
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def close(self) -> None:
        self.request_exit()
        try:
            self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        self._stderr.close()


def _build_thread_limits(threads: int) -> dict[str, str]:
    variables = {"OMP_NUM_THREADS": str(threads), "PJRT_NPROC": str(threads), "JAX_PLATFORMS": "cpu"}
    if threads == 1:
        variables |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false"}
    return variables


@contextmanager
def use_empty_caches() -> Iterator[dict[str, str]]:
    """Yield environment variables that point the build caches at an empty directory."""
    with tempfile.TemporaryDirectory() as directory:
        yield {"XDG_CACHE_HOME": f"{directory}/cache", "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor"}


@dataclass
class Entry:
    name: str  # within a row, shared by the entries that differ only in threads
    job: Job
    laps: list[dict[str, float]] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def rates(self) -> list[float]:
        return [lap["steps"] / lap["seconds"] for lap in self.laps]

    @property
    def rate(self) -> float:
        return median(self.rates)

    def sum_laps(self, name: str) -> float:
        return sum(lap[name] for lap in self.laps)


def measure_interleaved(entries: list[Entry], repeats: int, seconds: float) -> dict[str, Entry]:
    """Measure `entries`, and return the fastest per name. While one process runs a lap, the others block."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            processes = list(pool.map(lambda entry: _start_warm_process(entry.job, stack), entries))
        for _ in range(repeats):
            for entry, process in zip(entries, processes, strict=True):
                if not _is_dominated(entry, entries):
                    entry.laps.append(process.send_request(seconds))
        for entry, process in zip(entries, processes, strict=True):
            entry.info = process.send_request("facts")
            process.request_exit()  # so that the processes exit in parallel
    return select_fastest(entries, repeats)


def select_fastest(entries: list[Entry], repeats: int) -> dict[str, Entry]:
    """Return the fastest entry per name, of those that ran all `repeats` laps."""
    complete = sorted((entry for entry in entries if len(entry.laps) == repeats), key=lambda entry: entry.rate)
    return {entry.name: entry for entry in complete}


def _list_cached_builds() -> set[Path]:
    return set(user_cache_path("noisyrl").rglob("*"))


def _start_warm_process(job: Job, stack: ExitStack, may_restart: bool = True) -> BenchmarkProcess:
    cached_builds = _list_cached_builds()
    process = stack.enter_context(closing(BenchmarkProcess(job)))
    process.send_request()
    has_built = "train.engine=compiled" in job.overrides and bool(_list_cached_builds() - cached_builds)
    if has_built and may_restart:  # the compiler's memory would count as the run's
        process.close()
        return _start_warm_process(job, stack, may_restart=False)
    return process


def _is_dominated(entry: Entry, entries: list[Entry]) -> bool:
    """Whether every lap of `entry` is slower than every lap of another thread count, after two laps each."""
    alternatives = [
        other
        for other in entries
        if replace(other.job, threads=entry.job.threads) == entry.job and len(other.laps) >= 2
    ]
    return len(entry.laps) >= 2 and any(max(entry.rates) < min(other.rates) for other in alternatives)
