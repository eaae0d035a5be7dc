"""Kills training with SIGKILL at random moments, resumes it each time, and compares it with an uninterrupted run."""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.synchronize import Event as ProcessEvent
from pathlib import Path
from typing import Any, ClassVar

import cyclopts
import numpy as np

import noisyrl
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.runs.checkpoints import Checkpoints
from noisyrl.framework.training.events import Event, Measured

STEPS_PER_KILL = 2000
MAX_DELAY_SECONDS = 0.2  # two checkpoint intervals
SETTINGS = (
    "checkpoint.every_seconds=0",
    "recorders=[trigger]",
    "train.engine=traced",
    "train.stop_at_return=null",
    "eval.every_steps=2000",
    "eval.episodes=3",
)


@dataclass(frozen=True)
class KillPlan:
    """Kill `delay` seconds after `step` or, if `operation` is set, at that checkpoint file operation after `step`."""

    step: int  # 0 counts from the start of the process, so the kill can occur while the run is being reopened
    delay: float
    operation: int | None


@noisyrl.register("recorder", "trigger")
class KillTrigger(Recorder):
    pending_kill: ClassVar[tuple[KillPlan, ProcessEvent] | None] = None

    def __init__(self, config: Any, directory: Path, state: Any = None) -> None:
        self._total_steps = config.train.total_steps

    def record(self, event: Event) -> None:
        if self.pending_kill is not None:
            plan, reached = self.pending_kill
            if event.step >= plan.step:
                reached.set()
            if isinstance(event, Measured) and event.step >= self._total_steps:
                kill_self()  # so that the run cannot finish before its last kill


def kill_self() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def kill_during_save(operation: int, reached: ProcessEvent) -> None:
    remaining_count = operation

    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal remaining_count
        if event in ("os.rename", "os.remove") and reached.is_set():
            file = Path(arguments[0])
            if file.parent.name == "checkpoints" and file.name != "previous.json" and file.exists():
                remaining_count -= 1
                if remaining_count < 0:
                    kill_self()

    sys.addaudithook(audit_hook)


def train_or_resume(
    directory: Path, source: str, overrides: list[str], pending_kill: tuple[KillPlan, ProcessEvent] | None = None
) -> None:
    KillTrigger.pending_kill = pending_kill
    if pending_kill is not None and pending_kill[0].operation is not None:
        kill_during_save(pending_kill[0].operation, pending_kill[1])
    if (directory / "config.yaml").exists():
        noisyrl.resume(directory, progress=False)
    else:
        noisyrl.train(source, overrides, directory, progress=False)


def kill_once(plan: KillPlan, directory: Path, source: str, overrides: list[str]) -> None:
    context = multiprocessing.get_context("forkserver")
    reached = context.Event()
    process = context.Process(target=train_or_resume, args=(directory, source, overrides, (plan, reached)))
    process.start()
    if plan.operation is None:
        while plan.step and process.is_alive() and not reached.wait(0.1):
            pass
        time.sleep(plan.delay)
        process.kill()
    process.join()
    if process.exitcode != -signal.SIGKILL:
        sys.exit(f"Training exited with status {process.exitcode}; expected SIGKILL.")


def plan_kills(kills: int, steps: int, rng: random.Random) -> list[KillPlan]:
    """Of every five kills, two occur during a save, two at a random time in training, and one at start-up."""
    plans = []
    for index, step in enumerate(sorted(rng.randrange(1, steps) for _ in range(kills))):
        operation = rng.randrange(8) if index % 5 in (0, 3) else None
        plans.append(KillPlan(0 if index % 5 == 2 else step, rng.uniform(0, MAX_DELAY_SECONDS), operation))
    return plans


def find_orphaned_files(directory: Path) -> set[str]:
    """Return the files that no manifest references. Only an interrupted save leaves any."""
    manifests = [file for file in directory.glob("checkpoints/*.json") if not file.name.startswith(".")]
    referenced = {part["file"] for file in manifests for part in json.loads(file.read_bytes())["parts"].values()}
    return {file.name for file in directory.glob("checkpoints/*") if file not in manifests} - referenced


def compare_runs(one: Path, other: Path) -> dict[str, bool]:
    matches = {}
    for name in ("last", "best"):
        first, second = (Checkpoints(directory).load(name, "weights")["network"] for directory in (one, other))
        matches[f"{name} weights"] = all(np.array_equal(first[key], second[key]) for key in first)
    matches["episodes.csv"] = (one / "episodes.csv").read_bytes() == (other / "episodes.csv").read_bytes()
    for name in ("evals", "metrics"):
        first, second = (
            getattr(noisyrl.Run(directory), name).drop(columns=["train_seconds", "steps_per_second"], errors="ignore")
            for directory in (one, other)
        )
        matches[f"{name}.csv, excluding timings"] = first.equals(second)
    return matches


def main(source: str = "noisy_dqn", /, *overrides: str, kills: int = 50, seed: int = 0) -> None:
    """Kill a run repeatedly, and exit with status 1 unless its results equal those of an uninterrupted run.

    Args:
        source: A preset, an algorithm's name, or a YAML file.
        overrides: Settings to change, each as key=value. The script sets train.total_steps itself.
        kills: How many times to kill the run.
        seed: Seeds the run and the kill times.
    """
    # Each process is forked from one that has imported torch, and has never trained.
    multiprocessing.set_forkserver_preload(["noisyrl.framework.launch.launch", "torch._dynamo"])
    steps = STEPS_PER_KILL * kills
    settings = [*SETTINGS, f"train.seed={seed}", *overrides, f"train.total_steps={steps}"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        uninterrupted, killed = Path(temporary_directory, "uninterrupted"), Path(temporary_directory, "killed")
        train_or_resume(uninterrupted, source, [*settings, "checkpoint.every_seconds=3600"])
        interrupted_save_count, resume_steps = 0, set()
        for plan in plan_kills(kills, steps, random.Random(seed)):
            earlier = find_orphaned_files(killed)
            kill_once(plan, killed, source, settings)
            interrupted_save_count += bool(find_orphaned_files(killed) - earlier)
            if Checkpoints(killed).exists("last"):
                resume_steps.add(Checkpoints(killed).load("last", "weights")["step"])
        train_or_resume(killed, source, settings)
        matches = compare_runs(uninterrupted, killed)
        print(f"{source}: {steps:,} steps, {len(noisyrl.Run(uninterrupted).episodes):,} episodes")
    print(f"{kills} kills, {interrupted_save_count} during a save; resumed from {len(resume_steps)} different steps")
    for name, is_same in matches.items():
        print(f"{name}: {'identical' if is_same else 'DIFFERENT'}")
    sys.exit(not all(matches.values()))


if __name__ == "__main__":
    cyclopts.run(main)
