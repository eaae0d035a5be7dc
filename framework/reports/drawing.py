"""Draws curves as a figure with one panel per task and metric, and one line per agent."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from rich.cells import cell_len

from noisyrl.framework.reports.series import CHANGED_ACTIONS, SIGMA_PREFIX, Curve
from noisyrl.framework.reports.style import FONT_SIZE, STYLE, PaperFigure, get_line_style
from noisyrl.framework.reports.text import replace_unprintable

_METRIC_LABELS = {
    "mean_return": "Evaluation return",
    "return": "Training return",
    SIGMA_PREFIX: "Noise scale (mean |sigma|)",
    CHANGED_ACTIONS: "Actions changed by noise",
}
# In inches.
_PANEL_WIDTH, _MIN_PANEL_WIDTH, _PANEL_HEIGHT, _STRIP_HEIGHT = 3.25, 2.1, 2.3, 0.5
_CHAR_WIDTH, _LINE_HEIGHT, _HANDLE_WIDTH = 0.6 * FONT_SIZE / 72, 1.6 * FONT_SIZE / 72, 0.6
_MARKERS_PER_LINE, _MAX_MARKED_POINTS = 6, 25


def group_into_panels(curves: Sequence[Curve]) -> dict[tuple[str, str], list[Curve]]:
    """Group by (task, metric). The layers' sigma curves share a panel if only one agent has noise."""
    layers = [curve for curve in curves if curve.metric.startswith(SIGMA_PREFIX)]
    merge_layers = len({curve.agent for curve in layers}) == 1 and len({curve.metric for curve in layers}) > 1
    panels: dict[tuple[str, str], list[Curve]] = {}
    for curve in curves:
        metric = SIGMA_PREFIX if merge_layers and curve.metric.startswith(SIGMA_PREFIX) else curve.metric
        panels.setdefault((curve.task, metric), []).append(curve)
    return panels


def get_metric_label(metric: str) -> str:
    default = f"Noise scale, {metric.removeprefix(SIGMA_PREFIX)}" if metric.startswith(SIGMA_PREFIX) else metric
    return _METRIC_LABELS.get(metric, default)


def draw_curves(
    curves: Sequence[Curve],
    x: str = "step",
    width: float | None = None,
    height: float | None = None,
    title: str | None = None,
    agents: Sequence[str] | None = None,
) -> Figure:
    """`agents` fixes the line styles across related figures. An empty `title` omits the title."""
    panels = group_into_panels(curves)
    plotted_agents, tasks = (
        _deduplicate_names(curve.agent for curve in curves),
        _deduplicate_names(curve.task for curve in curves),
    )
    styles = {agent: get_line_style(index) for index, agent in enumerate(agents or plotted_agents)}
    column_count = _count_columns(len(panels), len(tasks), 4 if width is None else int(width / _MIN_PANEL_WIDTH))
    row_count, width = math.ceil(len(panels) / column_count), width or _PANEL_WIDTH * column_count
    group_sizes = {(curve.task, curve.agent, int(seeds)) for curve in curves for seeds in curve.seeds}
    has_strips = len(group_sizes) > len({(curve.task, curve.agent) for curve in curves})  # a seed count varies along x
    seed_counts = {seeds for _, _, seeds in group_sizes}
    is_aggregated = max(seed_counts, default=1) > 1
    if title is None and len(tasks) == 1:
        title = tasks[0] if len(plotted_agents) > 1 or is_aggregated else f"{plotted_agents[0]} on {tasks[0]}"
    legend_items = [
        (_format_agent_label(agent, curves, len(seed_counts) > 1, width), styles[agent]) for agent in plotted_agents
    ]
    seeds_text = f" of {max(seed_counts)} seeds" if len(seed_counts) == 1 else ""
    notes = [f"Interquartile mean{seeds_text}, 95% interval"] * is_aggregated
    layer_styles = _get_layer_styles(curves, styles)
    only_layers = {metric for _, metric in panels} == {SIGMA_PREFIX}
    if only_layers:  # list the layers in the figure legend, which covers no line
        notes.insert(0, legend_items[0][0])
        legend_items = [(_get_layer_name(metric), style) for metric, style in layer_styles.items()]
    elif len(styles) == 1 and not is_aggregated:
        legend_items = []
    note = _wrap_text(". ".join(notes), 1.15 * width)
    legend_columns, legend_height = _measure_legend([label for label, _ in legend_items], width)
    panel_height = min(_PANEL_HEIGHT, 0.85 * width / column_count) + _STRIP_HEIGHT * has_strips
    height = height or row_count * panel_height + legend_height + _LINE_HEIGHT * (bool(title) + len(note.splitlines()))

    with rc_context(STYLE):
        figure = PaperFigure(figsize=(width, height), layout="constrained")
        height_ratios = ([4.5, 1] if has_strips else [1]) * row_count
        grid = figure.add_gridspec(len(height_ratios), column_count, height_ratios=height_ratios)
        for index, ((task, metric), lines) in enumerate(panels.items()):
            row, column = divmod(index, column_count)
            panel = bottom = figure.add_subplot(grid[row * (1 + has_strips), column])
            line_styles = [
                layer_styles[line.metric] if metric == SIGMA_PREFIX else styles[line.agent] for line in lines
            ]
            _draw_panel(panel, metric, lines, line_styles, len(lines) == len(styles) == 1, panel_height)
            if metric == SIGMA_PREFIX and not only_layers:
                layers = [_get_layer_name(line.metric) for line in lines]
                legend = panel.legend(_make_handles(line_styles), layers, fontsize=FONT_SIZE - 1, labelspacing=0.2)
                legend.set_in_layout(False)
            if len(tasks) > 1:
                panel.set_title(_wrap_text(task, 0.75 * width / column_count))
            if has_strips:
                bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=panel)
                panel.tick_params(labelbottom=False)
                _draw_seed_counts(bottom, lines, styles)
            ends = [curve.x[-1] for curve in curves if curve.task == task and len(curve.x)]
            _format_x_axis(bottom, x, max(ends, default=0), width / column_count)
        if title:
            figure.suptitle(_wrap_text(title, 0.75 * width))
        if legend_items:
            labels, handle_styles = zip(*legend_items, strict=True)
            handles = _make_handles(handle_styles)
            figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, title=note or None)
    return figure


def _get_layer_styles(curves: Sequence[Curve], styles: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A layer has the same style in every panel. With several agents, its colour is that of its agent."""
    agents = {curve.metric: curve.agent for curve in curves if curve.metric.startswith(SIGMA_PREFIX)}
    return {
        metric: get_line_style(index) | ({"color": styles[agent]["color"]} if len(styles) > 1 else {})
        for index, (metric, agent) in enumerate(agents.items())
    }


def _get_layer_name(metric: str) -> str:
    return replace_unprintable(metric.removeprefix(SIGMA_PREFIX))


def _make_handles(styles: Iterable[dict[str, Any]]) -> list[Line2D]:
    return [Line2D([], [], **style) for style in styles]


def _draw_panel(
    panel: Axes,
    metric: str,
    curves: Sequence[Curve],
    styles: Sequence[dict[str, Any]],
    is_single_line: bool,
    inches: float,
) -> None:
    for index, (curve, style) in enumerate(zip(curves, styles, strict=True)):
        stride = max(1, len(curve.x) // _MARKERS_PER_LINE)
        if is_single_line:  # markers indicate data points instead of identifying the line
            style, stride = style | {"marker": "o" if len(curve.x) <= _MAX_MARKED_POINTS else ""}, 1
        is_supported = 2 * curve.seeds >= curve.seeds.max(initial=0)
        panel.plot(curve.x[is_supported], curve.value[is_supported], markevery=(index % stride, stride), **style)
        if not is_supported.all():  # fade where under half of the seeds remain: a biased sample
            panel.plot(curve.x, curve.value, alpha=0.35, color=style["color"], linestyle=style["linestyle"])
        if np.isfinite(curve.low).any():
            alpha = 0.18 if len(curves) <= 4 else 0.08
            panel.fill_between(curve.x, curve.low, curve.high, color=style["color"], alpha=alpha, lw=0)
    name = get_metric_label(metric)
    if any(np.isfinite(curve.low[curve.seeds == 1]).any() for curve in curves):
        name += " (mean, range)"
    panel.set_ylabel(_wrap_text(name, inches))
    if not any(len(curve.x) for curve in curves):
        panel.text(0.5, 0.5, "none recorded", transform=panel.transAxes, ha="center", color="grey")
    if metric.startswith(SIGMA_PREFIX) or metric == CHANGED_ACTIONS:
        panel.set_ylim(0, 1.1 * panel.get_ylim()[1])  # the automatic margin of a flat curve is near zero
    if metric == CHANGED_ACTIONS:
        panel.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")


def _draw_seed_counts(strip: Axes, curves: Sequence[Curve], styles: dict[str, dict[str, Any]]) -> None:
    for curve in curves:
        style = styles[curve.agent]
        strip.step(curve.x, curve.seeds, where="mid", lw=1, color=style["color"], linestyle=style["linestyle"])
    max_count = max(curve.seeds.max(initial=1) for curve in curves)
    strip.set(ylabel="Seeds", ylim=(0, 1.15 * max_count), yticks=[0, max_count])


def _format_x_axis(panel: Axes, x: str, end: float, inches: float) -> None:
    panel.set_xlabel("Steps" if x == "step" else "Seconds of training")
    panel.set_xlim(0, 1.03 * end or 1)
    panel.xaxis.set_major_locator(MaxNLocator(max(3, int(inches * 1.8)), steps=[1, 2, 5, 10], integer=x == "step"))
    if x == "step":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _count_columns(panel_count: int, task_count: int, max_columns: int) -> int:
    """Use one row per task if that fits; otherwise balance the rows."""
    if 1 < task_count < panel_count and panel_count % task_count == 0 and panel_count // task_count <= max_columns:
        return panel_count // task_count
    return math.ceil(panel_count / math.ceil(panel_count / max(1, max_columns)))


def _format_agent_label(agent: str, curves: Sequence[Curve], show_seed_count: bool, width: float) -> str:
    seed_counts = np.concatenate([curve.seeds for curve in curves if curve.agent == agent])
    if show_seed_count and len(seed_counts):
        span = "\N{EN DASH}".join(
            _deduplicate_names(f"{count:.0f}" for count in (seed_counts.min(), seed_counts.max()))
        )
        agent += f" ({span} seed{'s' * (span != '1')})"
    return _wrap_text(agent, width - _HANDLE_WIDTH)


def _measure_legend(labels: Sequence[str], width: float) -> tuple[int, float]:
    """Return the legend's column count and its height in inches."""
    lines = [line for label in labels for line in label.splitlines()]
    column_width = max(map(cell_len, lines), default=0) * _CHAR_WIDTH + _HANDLE_WIDTH
    column_count = max(1, min(len(labels), int(width / column_width)))
    return column_count, math.ceil(len(lines) / column_count) * _LINE_HEIGHT


def _wrap_text(text: str, inches: float) -> str:
    text = replace_unprintable(text)
    cells_per_character = max(1, cell_len(text) / max(1, len(text)))  # CJK characters are twice as wide
    return textwrap.fill(text, int(max(10, inches / _CHAR_WIDTH) / cells_per_character))


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
