"""Trains the missing runs of a comparison, and writes its tables, plot and report."""

import inspect
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noisyrl.errors import RunError, UsageError, require_count
from noisyrl.framework.config.layers import Overrides
from noisyrl.framework.experiments.cells import Cell, Source, Sweep, is_directory_source, make_cells
from noisyrl.framework.experiments.grid import Grid, open_manifest, slugify
from noisyrl.framework.experiments.migrations import rehash_finished_runs
from noisyrl.framework.experiments.plans import Plan, make_plan, preload_torch, train_seed
from noisyrl.framework.experiments.progress import GridProgress
from noisyrl.framework.experiments.remote import RayExecutor, make_remote_plan
from noisyrl.framework.machine import count_cores
from noisyrl.framework.processes.cluster import connect_to_ray
from noisyrl.framework.processes.jobs import Job
from noisyrl.framework.processes.pool import ProcessPool, count_parallel_jobs
from noisyrl.framework.runs import manifest
from noisyrl.framework.runs.entries import Entry, read_entries
from noisyrl.framework.runs.identity import compute_fingerprint
from noisyrl.framework.runs.run import lock_directory

if TYPE_CHECKING:  # the reports import pandas and scipy, which is slow
    from noisyrl.framework.reports.comparison import Comparison
    from noisyrl.framework.reports.normalising import Bounds
    from noisyrl.framework.reports.seeds import Threshold

log = logging.getLogger(__name__)

_MAX_SEED_COUNT = 10_000
_MIN_TYPO_SIMILARITY = 0.85


def compare(
    *sources: Source,
    overrides: Overrides | None = None,
    sweep: Sweep | None = None,
    seeds: int = 10,
    first_seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    address: str | None = None,
    metric: str | None = None,
    goal: str | None = None,
    threshold: "Threshold" = None,
    bounds: "Bounds | None" = None,
    clips: int = 0,
    progress: bool = True,
    trust: bool = False,
) -> "Comparison":
    """Trains the runs that are missing, and compares all runs. A failed run has the status `failed`.

    Args:
        sources: presets, algorithm names or YAML files to train, and directories of existing runs; or a single saved
            runs.csv. A function from an observation to an action is a baseline on each task of the others.
        overrides: settings for every agent, as for `train`.
        sweep: `{"algo.lr": [1e-3, 3e-4]}` or `["algo.lr=1e-3,3e-4"]`. Every combination is trained.
        seeds: the number of runs per agent and task, with seeds starting at `first_seed`.
        out: a new or empty directory, or an earlier comparison to add to. By default it is named after the sources,
            under `runs/`, and nothing is written if there is nothing to train.
        jobs: the maximum number of concurrent runs. The default depends on the cores and the memory.
        address: the host:port of a Ray cluster to train on.
        metric, goal, threshold, bounds: as for `Comparison`. By default, those of the saved comparison.
        clips: the maximum number of video clips to record for the report.
        progress: show progress on standard error.
        trust: import the code named by an untrusted run, if a source is or extends that run's config.yaml.
    """
    _check_arguments(sources, seeds, first_seed, jobs, clips)
    options: dict[str, Any] = {"metric": metric, "goal": goal, "threshold": threshold, "bounds": bounds}
    classified = [(source, is_directory_source(source)) for source in sources]
    agent_sources = [source for source, is_directory in classified if not is_directory]
    if tables := [Path(source) for source in agent_sources if not callable(source) and Path(source).suffix == ".csv"]:
        if len(sources) > 1 or overrides or sweep or out is not None:
            raise UsageError(f"{tables[0]} must be the only argument. To extend it, pass its directory.")
        from noisyrl.framework.reports.comparison import Comparison

        return Comparison(tables[0], **options)
    directories = [
        Path(source).expanduser() for source, is_directory in classified if is_directory and not callable(source)
    ]
    cells = make_cells(agent_sources, overrides or (), sweep or (), trust)
    existing_entries = read_entries(*directories)
    if out is None and not cells:
        options["saved"] = _load_saved_comparison(directories[0]) if len(directories) == 1 else None
        return _make_comparison(existing_entries, options)
    root = _get_default_directory(cells) if out is None else Path(out).expanduser()
    _check_output_directory(root)
    options["saved"] = saved = _load_saved_comparison(root)
    seed_range = range(first_seed, first_seed + seeds)
    with ExitStack() as lock_stack:
        with ProcessPool(jobs or count_cores()) as pool, ExitStack() as cluster_stack:
            plans = _make_plans(pool, cells, seed_range, address is not None)
            _check_metric(metric or (saved.metric if saved else "mean_return"), plans)
            executor: ProcessPool | RayExecutor = pool
            if address is not None and plans:
                ray = cluster_stack.enter_context(connect_to_ray(address, 0, "--address"))
                executor = cluster_stack.enter_context(RayExecutor(ray))
                executor.check_cluster_resources(plans)
            rehash_finished_runs(open_manifest(root), plans, pool)
            if not plans or any(value is not None for value in (goal, threshold, bounds)):
                _check_options(Grid(root, plans, seed_range, directories), options, bool(plans))
            lock_stack.enter_context(lock_directory(root))
            grid = Grid(root, plans, seed_range, directories)
            grid.prepare_directories()
            if grid.pending_runs:
                _warn_of_unpaired_agents(grid.list_entries())
                _train_runs(grid, executor, jobs, progress, root)
        comparison = _make_comparison(read_entries(root), options)
        _write_results(comparison, root, clips)
    return comparison


def _check_arguments(sources: Sequence[Source], seeds: int, first_seed: int, jobs: int | None, clips: int) -> None:
    if not sources or not all(
        inspect.isfunction(source) or (isinstance(source, str | os.PathLike) and source != "") for source in sources
    ):
        raise UsageError(
            "Pass presets, algorithms, YAML files, directories of runs or functions, each as a separate argument."
        )
    require_count("seeds", seeds, 1, _MAX_SEED_COUNT)
    require_count("first-seed", first_seed, 0, 2**62)
    require_count("clips", clips, 0, 1000)
    if jobs is not None:
        require_count("jobs", jobs, 1, _MAX_SEED_COUNT)


def _check_output_directory(root: Path) -> None:
    """Raises before training if the results could not be written afterwards."""
    open_manifest(root)
    if (root / manifest.FILE).exists():  # otherwise `root` is empty, and these slow imports are unnecessary
        from noisyrl.framework.reports import comparison, page

        comparison.check_output_path(root)
        page.check_output_path(root / "report.html")


def _get_default_directory(cells: Sequence[Cell]) -> Path:
    """Depends only on the sources, so that the same command resumes after an interruption."""
    names = dict.fromkeys(cell.source.removesuffix(".yaml") for cell in cells)
    return Path("runs", slugify(f"compare {' vs '.join(names)}"))


def _make_plans(pool: ProcessPool, cells: Sequence[Cell], seeds: range, is_remote: bool) -> list[Plan]:
    for index, cell in enumerate(cells):
        pool.submit(Job(index, make_remote_plan if is_remote else make_plan, (cell, seeds[0]), cell.plugins))
    worker_count = 0 if is_remote else min(pool.max_job_count, count_parallel_jobs(1, 1e9), len(cells) * len(seeds))
    for index in range(worker_count - len(cells)):  # the remaining workers import torch concurrently
        pool.submit(Job(None, preload_torch, (), cells[index % len(cells)].plugins))
    plans: dict[int, Plan] = {}
    warnings: dict[str, None] = {}
    for result in pool.iterate_results():
        if result.key is not None:
            cell = cells[result.key]
            if result.is_usage_error:
                raise UsageError(f"{cell.title}: {result.error}{cell.suggest_sweep(result.error)}")
            if result.error:
                raise RunError(f"{cell.title} cannot start: {result.error}\n{result.trace}".strip())
            plans[result.key] = result.value
            warnings |= dict.fromkeys(result.warnings)
    for warning in warnings:
        log.warning("%s", warning)
    first_indices: dict[str, int] = {}
    for index, cell in enumerate(cells):
        if (first := first_indices.setdefault(compute_fingerprint(plans[index].settings), index)) != index:
            raise UsageError(f"{cells[first].title} and {cell.title} have the same settings, so they are one agent.")
    return [plans[index] for index in range(len(cells))]


def _check_metric(metric: str, plans: Sequence[Plan]) -> None:
    """The metrics of a loss are unknown before training, so only a probable typo of a known column is rejected."""
    known_columns = {column for plan in plans for column in plan.columns}
    if plans and metric not in known_columns and ":" not in metric:
        if metric == "mean_return":
            raise UsageError("With eval.episodes=0 there is no mean_return to compare. Try --metric return.")
        if nearest := get_close_matches(metric, known_columns, 1, _MIN_TYPO_SIMILARITY):
            raise UsageError(
                f"There is no metric '{metric}'. Did you mean '{nearest[0]}'? For a loss metric, use metrics:{metric}."
            )
        log.warning("'%s' is not a column of evals.csv or episodes.csv, so it must be a column of metrics.csv.", metric)


def _warn_of_unpaired_agents(entries: Sequence[Entry]) -> None:
    agents: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        agents[entry.task].add(entry.agent)
    paired = {agent for names in agents.values() if len(names) > 1 for agent in names}
    unpaired = dict.fromkeys(f"{entry.agent} on {entry.task}" for entry in entries if entry.agent not in paired)
    if unpaired and len({entry.agent for entry in entries}) > 1:
        listing = "; ".join(unpaired)
        log.warning("These agents share no task with another agent, so they will get no verdict: %s.", listing)


def _check_options(grid: Grid, options: dict[str, Any], will_train: bool) -> None:
    """Validates `options` before training. Ignores existing scores if pending runs may add a missing metric."""
    entries = grid.list_entries()
    if will_train:
        entries = [Entry(entry.agent, entry.task, entry.seed, entry.path, "unfinished") for entry in entries]
    _make_comparison(entries, options)


def _train_runs(grid: Grid, executor: ProcessPool | RayExecutor, jobs: int | None, progress: bool, root: Path) -> None:
    runs = grid.pending_runs
    cores_per_job = max(run.plan.core_count for run in runs)
    if isinstance(executor, RayExecutor):
        capacity = executor.count_parallel_jobs(cores_per_job)
    else:
        capacity = count_parallel_jobs(cores_per_job, max(run.plan.required_bytes for run in runs))
        if min(jobs or 0, len(runs)) > capacity:
            log.warning("--jobs is %d, but this machine has the cores and memory for %d of these runs.", jobs, capacity)
    jobs = jobs or capacity
    executor.max_job_count = min(jobs, len(runs))  # the cores are divided among these
    log.info("Runs to train: %d, %d at a time, in %s", len(runs), executor.max_job_count, root)

    def handle_poll() -> None:
        display.refresh()
        if len(display.remaining_indices) < max(2, jobs):  # a core is idle, so do these slow imports now
            import_module("noisyrl.framework.reports.plotting")
            import_module("noisyrl.framework.reports.page")

    try:
        with closing(GridProgress(runs, progress)) as display:
            for index, (plan, _, seed, directory) in enumerate(runs):
                uses_ray = plan.config["runtime"]["workers"] > 0
                executor.submit(Job(index, train_seed, (plan, seed, directory.absolute()), plan.plugins, uses_ray))
            for result in executor.iterate_results(handle_poll):
                grid.record_result(runs[result.key], result)
                display.report_result(result)
    except (KeyboardInterrupt, SystemExit):
        log.warning("Stopping. Run the same command to resume.")
        raise


def _load_saved_comparison(directory: Path) -> "Comparison | None":
    if not (directory / "runs.csv").exists():
        return None
    from noisyrl.framework.reports.comparison import load_saved_comparison

    return load_saved_comparison(directory)


def _make_comparison(entries: Sequence[Entry], options: dict[str, Any]) -> "Comparison":
    from noisyrl.framework.reports.comparison import compare_with_saved_options

    return compare_with_saved_options(entries=entries, **options)


def _write_results(comparison: "Comparison", root: Path, clips: int) -> None:
    from noisyrl.framework.reports.page import report
    from noisyrl.framework.reports.plotting import plot

    comparison.save(root)
    if comparison.runs["score"].notna().any():
        plot(root, metric=comparison.metric, out=root / "curves.png")
    report(root, clips=clips)
    log.info("The tables, the plot and report.html are in %s", root)
