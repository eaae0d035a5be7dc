"""Trains each run of a grid as a Ray task. Code and files are sent through Ray, so no shared file system is needed."""

import os
import pickle
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym

from noisyrl.envs.lookup import find_spec
from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.config.references import export_references, import_references
from noisyrl.framework.config.schema import Config
from noisyrl.framework.experiments.cells import Cell
from noisyrl.framework.experiments.plans import Plan, make_plan
from noisyrl.framework.machine import limit_run_cores
from noisyrl.framework.processes.exit_command import register_exit_command
from noisyrl.framework.processes.jobs import POLL_SECONDS, Job, JobExecutor, JobResult, call_and_capture_errors
from noisyrl.framework.runs import code, trust
from noisyrl.framework.runs.files import PARTIAL, report_write_errors
from noisyrl.framework.runs.run import Run
from noisyrl.framework.user_code.outline import is_from_script
from noisyrl.framework.user_code.transfer import SourceFile, UserCode

_CHUNK_BYTES = 16 * 2**20
_MAX_BUFFERED_CHUNKS = 4
_END_OF_SNAPSHOT = "end"  # follows the last chunk of a snapshot of the run directory
_TRANSIENT_PATTERNS = (".lock", f"{PARTIAL}*", ".tmp*")

_exit_pipes: list[object] = []  # kept open until the process exits


class _Chunk(NamedTuple):
    file: str
    content: bytes


def make_remote_plan(cell: Cell, seed: int) -> Plan:
    plan = make_plan(cell, seed, is_remote=True)
    return replace(plan, serialised_user_code=serialise_user_code(plan.resolve_config()))


def serialise_user_code(config: Config) -> bytes:
    """Pickles the user's files, what the user's script has registered, and the values of the config's references."""
    user_code = UserCode.collect(config.plugins)
    sources = {name: SourceFile(file, file.read_bytes()) for name, file in code.find_local_dependencies(config).items()}
    classes = {key: component for key, component in code.find_components(config).items() if is_from_script(component)}
    spec = find_spec(config.env.id, config.env.backend)
    try:
        registrations = cloudpickle.dumps((classes, spec if spec.id in gym.registry else None))
    except Exception as error:
        raise UsageError(f"--address: the environment or a plugin cannot be pickled: {error}") from None
    references = export_references(str(config.env))
    return pickle.dumps((replace(user_code, sources=sources | user_code.sources), registrations, references))


class RayExecutor(JobExecutor):
    """Runs jobs whose arguments are `(plan, seed, run_directory)`, and mirrors `run_directory` from the node."""

    def __init__(self, ray: ModuleType) -> None:
        super().__init__(1)
        self._ray = ray
        # A new process for each job, because a used one may have imported the plugins of another run.
        decorator = ray.remote(max_calls=1, max_retries=0, _generator_backpressure_num_objects=_MAX_BUFFERED_CHUNKS)
        self._task = decorator(_train_on_node)
        self.callback(self._cancel_tasks)

    def check_cluster_resources(self, plans: Sequence[Plan]) -> None:
        """A task that fits on no node would stay pending forever."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        for plan in plans:
            cpus, gpus = _get_task_resources(plan).values()
            if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
                raise UsageError(f"{plan.source} needs {cpus} CPUs and {gpus} GPUs; no node of the cluster has them.")

    def count_parallel_jobs(self, cores_per_job: int) -> int:
        return max(1, int(self._ray.cluster_resources().get("CPU", 0)) // cores_per_job)

    def _cancel_tasks(self) -> None:
        for stream, job in self._running_jobs.items():
            self._ray.cancel(stream, force=True)
            shutil.rmtree(_get_staging_directory(job), ignore_errors=True)

    def _start_next_job(self) -> None:
        job = self._pending_jobs.pop(0)
        plan, _, run_directory = job.arguments
        shutil.rmtree(_get_staging_directory(job), ignore_errors=True)
        paths = {"run": run_directory, "init_from": plan.config["train"]["init_from"]}
        uploads = {name: list(map(self._ray.put, _read_chunks(Path(path)))) for name, path in paths.items() if path}
        self._running_jobs[self._task.options(**_get_task_resources(plan)).remote(job, uploads)] = job

    def _poll_jobs(self) -> Iterator[tuple[Any, JobResult]]:
        for stream in self._ray.wait(list(self._running_jobs), timeout=POLL_SECONDS)[0]:
            job = self._running_jobs[stream]
            try:
                message = self._ray.get(next(stream))
            except self._ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                message = JobResult(error=f"The Ray task failed: {cause}".splitlines()[0], trace=str(error))
            if isinstance(message, JobResult):
                shutil.rmtree(_get_staging_directory(job), ignore_errors=True)
                yield stream, message
            else:
                _receive_snapshot(job, message)


def _get_task_resources(plan: Plan) -> dict[str, int]:
    train = plan.config["train"]
    return {"num_cpus": train["threads"], "num_gpus": int(train["device"] != "cpu")}


def _get_staging_directory(job: Job) -> Path:
    return job.arguments[-1].with_name(f"{PARTIAL}{job.arguments[-1].name}")


def _receive_snapshot(job: Job, message: _Chunk | str) -> None:
    """Replaces the run directory only when the snapshot is complete."""
    plan, seed, run_directory = job.arguments
    snapshot = _get_staging_directory(job) / "new"
    with report_write_errors(run_directory):
        if isinstance(message, _Chunk):
            _append_chunk(snapshot, message)
            return
        plan.write_config(snapshot, seed)  # with this machine's paths
        with suppress(FileNotFoundError):
            run_directory.rename(snapshot.with_name("old"))
        snapshot.rename(run_directory)
        shutil.rmtree(snapshot.parent)
    trust.record_trust(Run(run_directory).stored_config())


def _read_chunks(directory: Path) -> Iterator[_Chunk]:
    for file in sorted(directory.rglob("*")):
        if file.is_file() and not any(map(file.match, _TRANSIENT_PATTERNS)):
            name = file.relative_to(directory).as_posix()
            with file.open("rb") as stream:
                yield _Chunk(name, stream.read(_CHUNK_BYTES))
                while content := stream.read(_CHUNK_BYTES):
                    yield _Chunk(name, content)


def _append_chunk(directory: Path, chunk: _Chunk) -> None:
    (directory / chunk.file).parent.mkdir(parents=True, exist_ok=True)
    with (directory / chunk.file).open("ab") as file:
        file.write(chunk.content)


def _train_on_node(job: Job, uploads: dict[str, list[Any]]) -> Iterator[Any]:
    """Yields a snapshot of the run after each checkpoint and at the end, and then the result."""
    temp_directory = Path(tempfile.mkdtemp(prefix="noisyrl-"))
    kill_command = f"kill -KILL -{os.getpid()}; " * (os.getpgrp() == os.getpid())  # includes any simulators
    _exit_pipes.append(register_exit_command(f"{kill_command}rm -rf {shlex.quote(str(temp_directory))}"))
    for name, chunks in uploads.items():
        for chunk in chunks:
            _append_chunk(temp_directory / name, sys.modules["ray"].get(chunk))
    run_directory, snapshot = temp_directory / "run", temp_directory / "snapshot"
    sent_manifests = _read_manifests(run_directory)
    with futures.ThreadPoolExecutor(1) as thread:
        training = thread.submit(call_and_capture_errors, _install_code_and_run_job, job, temp_directory)
        while not futures.wait([training], POLL_SECONDS).done:
            if (manifests := _read_manifests(run_directory)).get("last.json") != sent_manifests.get("last.json"):
                if _create_snapshot(run_directory, snapshot) and _read_manifests(run_directory) == manifests:
                    sent_manifests = manifests
                    yield from _read_chunks(snapshot)
                    yield _END_OF_SNAPSHOT
                shutil.rmtree(snapshot, ignore_errors=True)
    if (run_directory / "config.yaml").exists():
        yield from _read_chunks(run_directory)
        yield _END_OF_SNAPSHOT
    yield training.result()


def _install_code_and_run_job(job: Job, temp_directory: Path) -> None:
    plan, seed, _ = job.arguments
    user_code, registrations, references = pickle.loads(plan.serialised_user_code)
    import_references(references)
    user_code.install(temp_directory / "code")
    classes, spec = pickle.loads(registrations)
    for (kind, name), component in classes.items():
        registry.register(kind, name)(component)
    if spec is not None:
        gym.registry.setdefault(spec.id, spec)
    node_paths = {
        str(file): sys.modules[name].__file__ for name, (file, _) in user_code.sources.items() if name in sys.modules
    }
    limit_run_cores(_get_task_resources(plan)["num_cpus"])
    train = plan.config["train"]
    train = train | {"init_from": train["init_from"] and str(temp_directory / "init_from")}
    config = plan.config | {"plugins": [node_paths.get(plugin, plugin) for plugin in plan.plugins], "train": train}
    job.function(replace(plan, config=config), seed, temp_directory / "run")


def _read_manifests(run_directory: Path) -> dict[str, bytes]:
    with suppress(OSError):
        return {file.name: file.read_bytes() for file in run_directory.glob("checkpoints/[!.]*.json")}
    return {}


def _create_snapshot(run_directory: Path, snapshot: Path) -> bool:
    """Hard-links the checkpoint files, which are immutable. The tables may be ahead of them, as after a SIGKILL."""
    ignore = shutil.ignore_patterns(*_TRANSIENT_PATTERNS, "summary.json", "checkpoints")
    try:
        shutil.copytree(run_directory, snapshot, ignore=ignore)
        shutil.copytree(run_directory / "checkpoints", snapshot / "checkpoints", copy_function=os.link)
    except OSError:
        return False
    return True
