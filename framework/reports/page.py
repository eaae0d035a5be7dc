"""`noisyrl.report`: a self-contained HTML page without scripts or network requests."""

import base64
import io
import os
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib import rc_context
from omegaconf import OmegaConf

from noisyrl.errors import UsageError
from noisyrl.framework.reports import formatting, seeds
from noisyrl.framework.reports.clips import record_clip, select_median_runs
from noisyrl.framework.reports.comparison import Comparison, compare_with_saved_options, load_saved_comparison
from noisyrl.framework.reports.curve_table import RunLogs, track_progress
from noisyrl.framework.reports.drawing import draw_curves, get_metric_label, group_into_panels
from noisyrl.framework.reports.tables import Table
from noisyrl.framework.runs.entries import Entry, find_differing_settings, read_entries
from noisyrl.framework.runs.files import write_text
from noisyrl.framework.runs.identity import HISTORY_PREFIX, find_differing_keys, format_value
from noisyrl.framework.runs.output_file import require_output_file
from noisyrl.framework.runs.run import Run

_TEMPLATE = Path(__file__).with_name("page.html.template")
_GENERATOR_TAG = b'<meta name="generator" content="noisyrl'
_MAX_DETAILED_TASKS = 4  # with more, each task gets only the curve of the metric
_PANEL_INCHES = 3.4


def report(
    path: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    goal: str | None = None,
    threshold: seeds.Threshold = None,
    clips: int = 4,
    trust: bool = False,
) -> Path:
    """Write report.html in the directory of a run or a comparison, and return its path.

    Args:
        metric, goal, threshold: as for `Comparison`. They default to those of the saved comparison in `path`.
        clips: the maximum number of video clips. If recording fails, the page shows the error instead.
        trust: allow importing the code that another user's run refers to, which recording requires.
    """
    directory = Path(path).expanduser()
    if clips < 0:
        raise UsageError(f"clips must be at least 0, not {clips}.")
    entries = read_entries(directory)
    file = directory / "report.html" if out is None else Path(out).expanduser()
    check_output_path(file)
    if len(entries) == 1:
        if goal is not None or threshold is not None:
            raise UsageError(f"{directory} is a single run; goal and threshold apply only to a comparison.")
        context, clip_candidates = _build_run_context(entries[0]), entries
        metric = metric or entries[0].settings.get("eval.metric", seeds.DEFAULT_METRIC)
    else:
        comparison = compare_with_saved_options(load_saved_comparison(directory), entries, metric, goal, threshold)
        context, metric = _build_comparison_context(directory, comparison), comparison.metric
        signed_scores = comparison.runs["score"] * (1 if comparison.goal == "max" else -1)
        clip_candidates = select_median_runs(entries, dict(zip(entries, signed_scores, strict=True)))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        context,
        version=version("noisyrl"),
        is_comparison=len(entries) > 1,
        failures=[entry for entry in entries if entry.status == "failed"],
        images=_render_images(entries, metric),
        versions=_build_versions_table(entries),
        max_clips=clips,
        candidate_count=len(clip_candidates),
        clips=[record_clip(entry, trust) for entry in clip_candidates[:clips]],
    )
    write_text(file, page.encode(errors="replace").decode())  # a path may contain surrogates
    return file


def check_output_path(file: Path) -> None:
    require_output_file(file, (".html",))
    if file.exists():
        with file.open("rb") as page:
            if _GENERATOR_TAG not in page.read(1000):
                raise UsageError(f"{file} is not a noisyrl report and would be lost. Choose another --out.")


def _build_run_context(entry: Entry) -> dict[str, Any]:
    outcome = {"failed": ["This run failed."], "unfinished": ["This run has not finished."]}.get(entry.status)
    if outcome is None:
        try:
            outcome = Run(entry.path).describe().removesuffix(str(entry.path)).splitlines()[:-1]  # omit the path
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{entry.path / 'summary.json'} is not a valid run summary ({error!r}).") from None
    for key, value in entry.settings.items():
        if key.startswith(HISTORY_PREFIX):
            step, _, name = key.removeprefix(HISTORY_PREFIX).partition(".")
            outcome.append(f"Before step {step}, {entry.sources.get_display_name(name)} was {format_value(value)}.")
    return {
        "title": f"{entry.agent} on {entry.task}",
        "subtitle": f"Seed {entry.seed}. One run cannot show how much seeds vary.",
        "outcome": outcome,
        "config": _read_config_text(entry.path / "config.yaml"),
    }


def _read_config_text(file: Path) -> str:
    if not file.is_file():
        return ""
    layer = Run(file.parent).stored_config()
    if layer.unsealed_values:  # the file has literal secrets
        return OmegaConf.to_yaml(layer.values)
    return file.read_text(encoding="utf-8", errors="replace")


def _build_comparison_context(directory: Path, comparison: Comparison) -> dict[str, Any]:
    entries, runs, pairs = comparison.entries, comparison.runs, comparison.pairs
    counts = {"run": len(entries), "agent": runs["agent"].nunique(), "task": runs["task"].nunique()}
    statuses = Counter(entry.status for entry in entries if entry.status != "finished")
    subtitle_parts = [f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items()]
    differing = find_differing_settings(entries).rename_axis(index="Setting", columns="Agent")
    if len(differing.columns) > max(4, len(differing)):  # a sweep reads better with a row per agent
        differing = differing.T
    all_settings = [entry.settings for entry in entries]
    varying = set(find_differing_keys(*all_settings))
    shared = [(key, format_value(value)) for key, value in sorted(all_settings[0].items()) if key not in varying]
    per_seed = runs[["task", "agent", "seed", "status"]].astype(str).rename(columns=str.capitalize)
    for name, template in (("score", "{:.6g}"), ("steps", "{:,.0f}"), ("seconds", "{:,.1f}")):
        per_seed[name.capitalize()] = runs[name].map(template.format, na_action="ignore").astype(object).fillna("n/a")
    tables = comparison.format_tables() | {"runs": Table("Every run", per_seed, label_count=4)}
    if counts["task"] == 1:  # omit the Task column to fit narrow screens
        subtitle_parts[-1] = f"on {entries[0].task}"
        tables = {
            name: Table(table.title, table.cells.drop(columns="Task"), table.label_count - 1)
            for name, table in tables.items()
        }
    return {
        "title": directory.resolve().name,
        "subtitle": ", ".join([*subtitle_parts, *(f"{count} {status}" for status, count in statuses.items())]),
        "verdicts": comparison.verdicts,
        "decisive": set(pairs["verdict"][pairs["better"] != ""]),
        "verdict_summary": formatting.summarise_verdicts(pairs) if len(pairs) > formatting.MAX_LISTED_PAIRS else [],
        "notes": comparison.notes,
        "tables": tables,
        "differing": Table("", differing.reset_index(allow_duplicates=True), label_count=1 + len(differing.columns)),
        "shared": Table("", pd.DataFrame(shared, columns=["Setting", "Value"]), label_count=2),
    }


def _render_images(entries: Sequence[Entry], metric: str) -> dict[str, list[tuple[str, bytes]]]:
    """Return each task's (description, SVG) pairs. Each panel is an image, so that panels wrap on a narrow screen."""
    logs = RunLogs(entries)
    if not logs.tasks:
        return {}
    is_detailed = len(logs.tasks) <= _MAX_DETAILED_TASKS
    metrics = [metric, *(logs.list_overview_metrics() if is_detailed else ())]
    by_steps = group_into_panels(logs.read_curves(metrics, "step"))
    panels = [(*key, "step", curves) for key, curves in by_steps.items()]
    if is_detailed and len(entries) > 1:
        by_seconds = group_into_panels(logs.read_curves(metric, "seconds"))
        panels += [(*key, "seconds", curves) for key, curves in by_seconds.items()]
    agents = list(dict.fromkeys(entry.agent for entry in entries))
    images: dict[str, list[tuple[str, bytes]]] = {}
    for task, name, x, curves in track_progress(panels, "Drawing"):
        buffer = io.BytesIO()
        # The browser draws the text, so that it can find a font for any script.
        with rc_context({"svg.fonttype": "none"}):
            figure = draw_curves(curves, x, _PANEL_INCHES, title="", agents=agents)
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        description = f"{get_metric_label(name)} by {'steps' if x == 'step' else x} on {task}"
        images.setdefault(task, []).append((description, buffer.getvalue()))
    return images


def _build_versions_table(entries: Sequence[Entry]) -> Table:
    counts: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        if entry.status == "finished":
            code = {key.replace(".", " ", 1): value for key, value in entry.settings.items() if key.startswith("code.")}
            versions = Run(entry.path).summary["versions"]
            counts.update((name, str(value)) for name, value in (versions | code).items())
    rows = [(name, value, str(count)) for (name, value), count in sorted(counts.items())]
    cells = pd.DataFrame(rows, columns=["Software", "Version", "Runs"])
    return Table("", cells if len(entries) > 1 else cells.drop(columns="Runs"), label_count=2)
