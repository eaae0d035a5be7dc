"""Runs the checks, for each kind of action that the algorithm supports."""

import os
import tempfile
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter

from noisyrl.errors import RunError, UsageError, suggest_name
from noisyrl.framework.action_layout import find_supported_kinds
from noisyrl.framework.config.layers import Overrides
from noisyrl.framework.conformance.agreement import check_engine_agreement
from noisyrl.framework.conformance.learning import check_learning, check_learning_with_worker
from noisyrl.framework.conformance.report import CheckFailed, ConformanceFailure, Outcome, Report
from noisyrl.framework.conformance.resuming import check_exact_resume
from noisyrl.framework.conformance.tasks import TASKS
from noisyrl.framework.conformance.trial import AgentUnderTest, Trial
from noisyrl.framework.console import suppress_log_warnings

CHECKS: dict[str, Callable[[Trial], str]] = {
    "learns": check_learning,
    "engines": check_engine_agreement,
    "resume": check_exact_resume,
    "worker": check_learning_with_worker,
}


def check(
    source: str | os.PathLike[str],
    overrides: Overrides | None = None,
    only: str | Iterable[str] | None = None,
    *,
    progress: Callable[[Outcome], object] | None = None,
    trust: bool = False,
) -> Report:
    """Checks an algorithm on toy tasks. Returns the report, or raises CheckFailed, which says what failed and why.

    Args:
        source: an algorithm's name, a preset, or a YAML file. Only its agent is used, scaled down.
        overrides: as for `train`. `train.engine=compiled` checks that engine too.
        only: a subset of "learns", "engines", "resume" and "worker". The default is all four.
        progress: called with each outcome as soon as it is known.
        trust: import the code that an untrusted run names, if `source` is or extends that run's config.yaml.
    """
    names = _select_checks(only)
    agent = AgentUnderTest.from_source(source, overrides or (), trust)
    outcomes, first_error = [], None
    temporary_directory = tempfile.TemporaryDirectory(prefix="noisyrl-check-", ignore_cleanup_errors=True)
    # The runs' warnings would refer to temporary directories.
    with temporary_directory as directory, suppress_log_warnings("noisyrl"):
        for trial in [Trial(agent, kind, Path(directory)) for kind in _get_action_kinds(agent)]:
            for name in names:
                start_time = perf_counter()
                try:
                    passed, detail = True, CHECKS[name](trial)
                except Exception as error:  # a plugin can raise anything, and the remaining checks must still run
                    passed, detail = False, _describe_error(error)
                    first_error = first_error or (None if isinstance(error, ConformanceFailure) else error)
                outcomes.append(Outcome(name, trial.action_kind, passed, detail, perf_counter() - start_time))
                if progress is not None:
                    progress(outcomes[-1])
    report = Report(agent.config.algo.name, tuple(outcomes))
    if report.failures:
        raise CheckFailed(report) from first_error
    return report


def _select_checks(only: str | Iterable[str] | None) -> list[str]:
    requested = list(CHECKS if only is None else only.split(",") if isinstance(only, str) else only)
    for name in requested or [""]:
        if name not in CHECKS:
            raise UsageError(f"Unknown check '{name}'. {suggest_name(name, CHECKS)}")
    return [name for name in CHECKS if name in requested]


def _get_action_kinds(agent: AgentUnderTest) -> list[str]:
    name, supported = agent.config.algo.name, find_supported_kinds(agent.config)
    if not (kinds := set(supported[name])) or kinds - TASKS.keys():
        raise UsageError(f"{name}.action_kinds must be a non-empty subset of {set(TASKS)}, not {kinds or 'none'}.")
    # With no kind in common, the checks fail with a message that names the component.
    return [kind for kind in TASKS if kind in (kinds.intersection(*supported.values()) or kinds)]


def _describe_error(error: Exception) -> str:
    """Returns one line. A worker's error contains its whole traceback, which ends with the cause."""
    lines = str(error).strip().splitlines() or [""]
    if isinstance(error, ConformanceFailure | UsageError | RunError):
        return lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1]}"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "-packages" not in frame.filename), frames[-1])
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {lines[0]}"
