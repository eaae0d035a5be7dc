"""Matches the requested runs against those in a comparison's output directory, and finds the pending ones."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from noisyrl.errors import UsageError
from noisyrl.framework.experiments.migrations import adopt_script_hashes, reject_unverified_script
from noisyrl.framework.experiments.plans import Plan
from noisyrl.framework.processes.jobs import JobResult
from noisyrl.framework.runs.entries import Entry, iterate_manifest_entries, name_entries, read_run
from noisyrl.framework.runs.files import report_write_errors, write_text
from noisyrl.framework.runs.identity import (
    compute_fingerprint,
    describe_changes,
    find_bytecode_hashes,
    find_differing_keys,
    is_task_key,
)
from noisyrl.framework.runs.manifest import FILE, Group, Manifest
from noisyrl.framework.runs.run import check_output_directory

log = logging.getLogger(__name__)


class PendingRun(NamedTuple):
    plan: Plan
    group: Group
    seed: int
    directory: Path


def open_manifest(root: Path) -> Manifest:
    if (root / FILE).exists():
        return Manifest.read(root)
    check_output_directory(root, "comparison")
    return Manifest(root)


class Grid:
    """The constructor writes nothing, so a rejected request leaves the output directory unchanged."""

    def __init__(self, root: Path, plans: Sequence[Plan], seeds: range, directories: Sequence[Path]) -> None:
        self._manifest = manifest = open_manifest(root)
        self._runs_directory = root / "runs"
        self._stale_paths: list[Path] = []
        for directory in directories:
            manifest.include(directory)
        for group in manifest.groups:
            adopt_script_hashes(manifest, group)
        self._requested_fingerprints = [compute_fingerprint(plan.settings) for plan in plans]
        planned_groups = [(plan, self._find_or_add_group(plan)) for plan in plans]
        finished = [entry for entry in self._iterate_entries() if entry.status == "finished"]
        self._finished_keys = {(compute_fingerprint(entry.settings), entry.seed) for entry in finished}
        for _, group in planned_groups:  # requesting fewer seeds drops those that have not started
            group.seeds = sorted({*(seed for seed in group.seeds if self._has_started(group, seed)), *seeds})
        # Ordered by seed, so that the agents have equally many runs after an interruption.
        runs = [
            PendingRun(plan, group, seed, manifest.get_run_directory(group, seed))
            for seed in seeds
            for plan, group in planned_groups
        ]
        for run in runs:
            self._check_existing_run(run)
        self.pending_runs = [run for run in runs if not self._is_finished(run.group, run.seed)]

    def list_entries(self) -> list[Entry]:
        """Returns the entries as they will be after `prepare_directories`."""
        return name_entries([entry for entry in self._iterate_entries() if entry.path.parent not in self._stale_paths])

    def prepare_directories(self) -> None:
        for path in self._stale_paths:
            self._archive_directory(path)
        for run in self.pending_runs:
            run.group.failures.pop(str(run.seed), None)
            _get_error_file(run).unlink(missing_ok=True)
        self._manifest.write()
        for group_directory in {run.directory.parent for run in self.pending_runs}:
            with report_write_errors(group_directory):
                group_directory.mkdir(parents=True, exist_ok=True)

    def record_result(self, run: PendingRun, result: JobResult) -> None:
        if result.error:
            run.group.failures[str(run.seed)] = result.error
            self._manifest.write()
            write_text(_get_error_file(run), result.trace or f"{result.error}\n")

    def _iterate_entries(self) -> Iterator[Entry]:
        return iterate_manifest_entries(self._manifest, (self._manifest.root.resolve(),))

    def _is_finished(self, group: Group, seed: int) -> bool:
        return (compute_fingerprint(group.settings), seed) in self._finished_keys

    def _has_started(self, group: Group, seed: int) -> bool:
        has_config = (self._manifest.get_run_directory(group, seed) / "config.yaml").exists()
        return has_config or str(seed) in group.failures or self._is_finished(group, seed)

    def _find_or_add_group(self, plan: Plan) -> Group:
        groups = self._manifest.groups
        for group in groups:
            if compute_fingerprint(group.settings) == compute_fingerprint(plan.settings):
                group.name, group.source, group.sources = plan.agent, plan.source, plan.sources
                return group
        used_names = {group.directory_name.lower() for group in groups}
        for group in list(groups):
            has_same_name = (group.name, group.source) == (plan.agent, plan.source)
            is_same_task = not any(map(is_task_key, find_differing_keys(group.settings, plan.settings)))
            is_requested = compute_fingerprint(group.settings) in self._requested_fingerprints
            if has_same_name and is_same_task and not is_requested:
                if self._manifest.list_finished_runs(group):
                    reject_unverified_script(self._manifest, group, plan)
                    raise UsageError(
                        f"{self._manifest.root} holds runs of {plan.agent} on {plan.task} with different settings "
                        f"or code: {describe_changes(group.settings, plan.settings, plan.sources)}. "
                        "Choose another --out."
                    )
                groups.remove(group)
                if (group_directory := self._runs_directory / group.directory_name).exists():
                    self._stale_paths.append(group_directory)
        stem = slugify(f"{plan.task} {plan.agent}")
        names = (f"{stem}-{count}" if count > 1 else stem for count in itertools.count(1))
        unused_names = (name for name in names if name.lower() not in used_names)
        directory_name = next(name for name in unused_names if not (self._runs_directory / name).exists())
        groups.append(Group(plan.agent, plan.source, directory_name, plan.settings, sources=plan.sources))
        return groups[-1]

    def _check_existing_run(self, run: PendingRun) -> None:
        if not (run.directory / "config.yaml").exists():
            return
        entry = read_run(run.directory, run.group)
        stored, requested = entry.settings | {"train.seed": entry.seed}, run.plan.settings | {"train.seed": run.seed}
        if entry.status != "finished" and find_bytecode_hashes(stored):  # no score to verify the script against
            self._stale_paths.append(run.directory)
        elif find_differing_keys(stored, requested):
            raise UsageError(
                f"{run.directory} was modified after this comparison created it: "
                f"{describe_changes(stored, requested, run.plan.sources)}. Move it elsewhere to retrain that seed."
            )
        elif entry.status == "failed":  # resuming after an error could restart episodes and change the results
            self._stale_paths.append(run.directory)

    def _archive_directory(self, path: Path) -> None:
        archive = self._manifest.root / "set-aside"
        name = "-".join(path.relative_to(self._runs_directory).parts)
        candidates = (archive / f"{name}-{count}" for count in itertools.count(1))
        destination = next(itertools.filterfalse(Path.exists, candidates))
        with report_write_errors(destination):
            archive.mkdir(exist_ok=True)
            path.rename(destination)
        log.warning("Moved the failed or outdated run %s to %s.", path, destination)


def slugify(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip("-.")[:100]


def _get_error_file(run: PendingRun) -> Path:
    return run.directory.with_name(f"{run.directory.name}.error.txt")
