"""The runs in a comparison, plot or report. Reading them imports neither torch nor the code that they name."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from safetensors import SafetensorError, safe_open

from noisyrl.errors import UsageError
from noisyrl.framework.runs import manifest
from noisyrl.framework.runs.identity import (
    ABSENT,
    HISTORY_PREFIX,
    PROVENANCE_PREFIXES,
    SCRIPT,
    SYNTAX_HASH_PREFIX,
    Settings,
    Sources,
    compute_fingerprint,
    extract_history,
    extract_settings,
    find_differing_keys,
    format_qualified_name,
    format_setting,
    format_value,
    is_task_key,
)
from noisyrl.framework.runs.run import Run, is_run_config

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_MAX_SEARCH_DEPTH = 4  # directory levels
_RUN_FILES = ("summary.json", "evals.csv")  # these identify a partly copied run


@dataclass(frozen=True)
class Entry:
    """Entries with the same `agent` and `task` have the same settings, code and history, and differ only in seed."""

    agent: str
    task: str
    seed: int
    path: Path  # does not exist if the run has not started or failed before creating it
    status: Literal["finished", "failed", "unfinished"]
    error: str = ""
    settings: Settings = field(default_factory=dict, compare=False, repr=False)
    sources: Sources = field(default_factory=Sources, compare=False, repr=False)


def read_entries(*paths: str | os.PathLike[str]) -> list[Entry]:
    """Each path is a run, a comparison, or a directory of those. Each (agent, task, seed) is listed once."""
    found: list[Entry] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.is_dir():
            raise UsageError(f"{path} is not a run: it is not a directory.")
        if not (entries := list(_find_entries(path, (), _MAX_SEARCH_DEPTH))):
            raise UsageError(f"{path} is not a run: it has no config.yaml, and no runs inside it.")
        found += entries
    return name_entries(found)


def name_entries(found: list[Entry]) -> list[Entry]:
    """Names each entry's agent and task from its settings, and drops duplicate seeds."""
    entries = _assign_agent_names(_assign_task_names(_deduplicate_runs(found)))
    for message in describe_code_differences(entries):
        _warn_once(message)
    return entries


def describe_code_differences(entries: Sequence[Entry]) -> list[str]:
    """Returns a warning for each difference in code between runs on the same environment."""
    known = [entry for entry in entries if "env.id" in entry.settings]
    env_hashes: dict[tuple[str, str], set[str]] = defaultdict(set)
    agent_versions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for entry in known:
        for name, digest in _get_env_hashes(entry).items():
            env_hashes[str(entry.settings["env.id"]), name].add(digest)
        for key, value in entry.settings.items():
            if key.startswith(PROVENANCE_PREFIXES) and key not in ("code.script", "code.init_from"):
                agent_versions[entry.task, entry.sources.get_display_name(key)].add(format_value(value))
    return [
        _describe_env_versions(env, name, digests) for (env, name), digests in env_hashes.items() if len(digests) > 1
    ] + [
        f"The agents on {task} ran different code: {name} is {' or '.join(sorted(values))}."
        for (task, name), values in agent_versions.items()
        if len(values) > 1
    ]


def _describe_env_versions(env: str, name: str, digests: set[str]) -> str:
    if name == SCRIPT and len({digest.startswith(SYNTAX_HASH_PREFIX) for digest in digests}) > 1:
        return (
            f"Some runs on {env} have a script hash from an earlier release, which cannot be compared with a new one, "
            "so they form a separate task. To update the hash, call noisyrl.resume on each from its unedited script."
        )
    return (
        f"The runs on {env} had different versions of {name}, which is part of the environment. "
        "Each version is a separate task, and runs are ranked only within a task."
    )


@cache  # the tables, the plot and the report each read the same runs
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def find_differing_settings(entries: Iterable[Entry]) -> "pd.DataFrame":
    """Returns a table of strings: a row per key in which agents differ on some task, and a column per agent."""
    import pandas as pd

    by_task: dict[str, dict[str, Settings]] = defaultdict(dict)
    agents: dict[str, None] = {}
    for entry in entries:
        agents[entry.agent] = None
        if entry.agent not in by_task[entry.task] and (entry.settings or (entry.path / "config.yaml").is_file()):
            by_task[entry.task][entry.agent] = entry.settings or read_run(entry.path).settings

    def format_cell(key: str, agent: str) -> str:
        values = {task: format_setting(group[agent], key) for task, group in by_task.items() if agent in group}
        if len(set(values.values())) > 1:
            return "; ".join(f"{task}: {value}" for task, value in values.items())
        return next(iter(values.values()), ABSENT)

    keys = sorted({key for group in by_task.values() for key in find_differing_keys(*group.values())})
    rows = [[format_cell(key, agent) for agent in agents] for key in keys]
    return pd.DataFrame(rows, index=pd.Index(keys, name="key"), columns=list(agents))


def read_run(path: Path, planned: manifest.Group | None = None) -> Entry:
    """Leaves `agent` and `task` empty. Before the first checkpoint, the code hashes come from `planned`."""
    run = Run(path)
    values = run.stored_config().values
    is_finished = (path / "summary.json").exists()
    provenance = run.summary if is_finished else _read_training_header(path)
    try:
        if provenance or is_finished:
            settings = extract_settings(values, provenance["code_hashes"], provenance["versions"]["noisyrl"])
            settings |= extract_history(provenance["changes"])
            sources = Sources.read(provenance["code_sources"])
        else:
            settings, sources = extract_settings(values, {}, version("noisyrl")), Sources()
        seed = int(values.get("train.seed", 0))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} has an invalid config.yaml or summary.json ({error}).") from None
    if planned and not provenance:
        settings |= {key: value for key, value in planned.settings.items() if key.startswith(PROVENANCE_PREFIXES)}
        sources = planned.sources
    if provenance.get("follows_error"):
        return Entry("", "", seed, path, "failed", "It stopped on an error.", settings, sources)
    return Entry("", "", seed, path, "finished" if is_finished else "unfinished", settings=settings, sources=sources)


def _read_training_header(path: Path) -> dict[str, Any]:
    """Reads only the header of the last checkpoint, since reading its tensors would import torch."""
    with suppress(OSError, ValueError, KeyError, TypeError, SafetensorError):  # absent, or being replaced
        part = json.loads((path / "checkpoints" / "last.json").read_bytes())["parts"]["training"]["file"]
        with safe_open(path / "checkpoints" / Path(part).name, framework="numpy") as file:
            training = dict(json.loads(file.metadata()["tree"]))
        return training | dict(json.loads(training["provenance"]))
    return {}


def _find_entries(directory: Path, ancestors: tuple[Path, ...], depth: int) -> Iterator[Entry]:
    if directory.resolve() in ancestors:
        return
    ancestors, config = (*ancestors, directory.resolve()), directory / "config.yaml"
    if (directory / manifest.FILE).is_file():
        yield from iterate_manifest_entries(manifest.Manifest.read(directory), ancestors)
    elif is_run_config(config) or (config.is_file() and any((directory / name).exists() for name in _RUN_FILES)):
        yield read_run(directory)
    elif depth:
        for child in sorted(directory.glob("[!.]*/")):
            yield from _find_entries(child, ancestors, depth - 1)


def iterate_manifest_entries(grid: manifest.Manifest, ancestors: tuple[Path, ...]) -> Iterator[Entry]:
    """Yields the runs of a comparison, skipping the `ancestors` that are already being read."""
    for group in grid.groups:
        for seed in group.seeds:
            path = grid.get_run_directory(group, seed)
            entry = Entry("", "", seed, path, "unfinished", settings=group.settings, sources=group.sources)
            if (path / "config.yaml").is_file():
                entry = read_run(path, group)  # it may have been resumed with other settings since
            if entry.status != "finished" and str(seed) in group.failures:
                entry = replace(entry, status="failed", error=str(group.failures[str(seed)]))
            yield replace(entry, agent=group.name)
    for relative in grid.included:
        path = (grid.root / relative).resolve()
        if not path.is_dir():
            raise UsageError(
                f'{grid.root} includes the runs of {path}, which is missing. Change "included" in its {manifest.FILE}.'
            )
        yield from _find_entries(path, ancestors, _MAX_SEARCH_DEPTH)


def _deduplicate_runs(entries: list[Entry]) -> list[Entry]:
    """Also gives equal settings one name: the first from a comparison, or else `algo.name`."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[compute_fingerprint(entry.settings)].append(entry)
    unique_entries: list[Entry] = []
    for group in groups.values():
        name = next((entry.agent for entry in group if entry.agent), str(group[0].settings.get("algo.name", "agent")))
        by_seed: dict[int, Entry] = {}
        for entry in sorted(group, key=lambda entry: (entry.seed, entry.status != "finished", not entry.error)):
            first = by_seed.setdefault(entry.seed, replace(entry, agent=name))
            if first.path.resolve() != entry.path.resolve() and entry.path.exists():
                _warn_once(f"{entry.path} has the settings and the seed of {first.path}, so only the latter is used.")
        unique_entries += by_seed.values()
    return unique_entries


def _get_env_hashes(entry: Entry) -> dict[str, str]:
    """Returns the hashes of the environment's files, by file name."""
    keys = (f"code.{name}" for name in entry.sources.of_env)
    return {entry.sources.get_display_name(key): str(entry.settings[key]) for key in keys if key in entry.settings}


def _assign_task_names(entries: list[Entry]) -> list[Entry]:
    tasks = [
        {key: value for key, value in entry.settings.items() if is_task_key(key)} | _get_env_hashes(entry)
        for entry in entries
    ]
    names = _disambiguate_names([(str(task["env.id"]), "", task) for task in tasks])
    return [replace(entry, task=name) for entry, name in zip(entries, names, strict=True)]


def _assign_agent_names(entries: list[Entry]) -> list[Entry]:
    names = _disambiguate_names([(entry.agent, entry.task, entry.settings) for entry in entries])
    return [replace(entry, agent=name) for entry, name in zip(entries, names, strict=True)]


def _disambiguate_names(items: list[tuple[str, str, Settings]]) -> list[str]:
    """Takes (name, scope, settings) items, and appends the settings that distinguish equal names in a scope."""
    settings_by_name: dict[str, dict[str, list[Settings]]] = defaultdict(lambda: defaultdict(list))
    for name, scope, settings in items:
        settings_by_name[name][scope].append(settings)

    def count_variants(name: str, keys: list[str]) -> int:
        return sum(
            len({compute_fingerprint([settings.get(key, ABSENT) for key in keys]) for settings in group})
            for group in settings_by_name[name].values()
        )

    selected_keys: dict[str, list[str]] = defaultdict(list)
    for name, scopes in settings_by_name.items():
        keys = {key for group in scopes.values() for key in find_differing_keys(*group)}
        # A resume's change comes first, since the final value alone would misname the run.
        for key in sorted(keys, key=lambda key: (not key.startswith(HISTORY_PREFIX), key)):
            if count_variants(name, [*selected_keys[name], key]) > count_variants(name, selected_keys[name]):
                selected_keys[name].append(key)
    # Two names can still be equal, as for the number 1 and the string "1".
    variants: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    names = []
    for name, scope, settings in items:
        shown_keys = [key for key in selected_keys[name] if key in settings or not key.startswith(HISTORY_PREFIX)]
        qualified_name = format_qualified_name(name, {key: settings.get(key, ABSENT) for key in shown_keys})
        indices = variants[qualified_name, scope]
        index = indices.setdefault(compute_fingerprint(settings), len(indices))
        names.append(f"{qualified_name} #{index + 1}" if index else qualified_name)
    return names
