"""Migrates a comparison stored by the first release, whose script hashes cannot be recomputed."""

import logging
from collections.abc import Sequence
from pathlib import Path

from noisyrl.errors import UsageError
from noisyrl.framework.experiments.plans import Plan
from noisyrl.framework.processes.jobs import Job, JobExecutor
from noisyrl.framework.runs.entries import read_run
from noisyrl.framework.runs.identity import compute_fingerprint, find_bytecode_hashes, find_differing_keys
from noisyrl.framework.runs.manifest import Group, Manifest

log = logging.getLogger(__name__)


def rehash_finished_runs(manifest: Manifest, plans: Sequence[Plan], executor: JobExecutor) -> None:
    """A run whose score is not reproduced keeps its hash, which `reject_unverified_script` then reports."""
    plugins_by_env = {plan.settings["env.id"]: plan.plugins for plan in plans}
    for group in manifest.groups:
        if _is_verifiable(group) and (env_id := group.settings["env.id"]) in plugins_by_env:
            for directory in manifest.list_finished_runs(group):
                executor.submit(Job(None, _rehash_run, (directory.absolute(),), plugins_by_env[env_id]))
    if run_count := len(list(executor.iterate_results())):
        log.info("Checked the script against the final scores of %d runs from an earlier release.", run_count)


def adopt_script_hashes(manifest: Manifest, group: Group) -> None:
    """Gives `group` the script hashes of its finished runs, if those all agree."""
    if outdated := find_bytecode_hashes(group.settings):
        runs = [read_run(directory).settings for directory in manifest.list_finished_runs(group)]
        hashes = [{key: settings.get(key, digest) for key, digest in outdated.items()} for settings in runs]
        if len(set(map(compute_fingerprint, hashes))) == 1:
            group.settings |= hashes[0]


def reject_unverified_script(manifest: Manifest, group: Group, plan: Plan) -> None:
    """Raises UsageError if `group` differs from `plan` only in its outdated script hashes."""
    if not set(find_differing_keys(group.settings, plan.settings)) <= find_bytecode_hashes(group.settings).keys():
        return
    cause = "This script does not repeat their final scores, so it seems to have been edited."
    if not _is_verifiable(group):
        cause = (
            "Their scores cannot show whether the script is still the same. If it is, call noisyrl.resume on each "
            "from that script, which updates the hash."
        )
    raise UsageError(
        f"The runs in {manifest.get_run_directory(group, 0).parent} have a script hash from an earlier release. "
        f"{cause} To train an edited script, choose another output directory."
    )


def _is_verifiable(group: Group) -> bool:
    """A score shows whether a script is unedited only if the script defines nothing but the environment."""
    digests = list(find_bytecode_hashes(group.settings).values())
    return len(digests) == 2 and digests[0] == digests[1] and group.settings["eval.episodes"] > 0


def _rehash_run(directory: Path) -> None:
    from noisyrl.framework.launch.launch import resume  # imports torch

    resume(directory, progress=False)  # a finished run takes no further step
