"""Plots a hyperparameter search: the objective by trial number and against each searched key."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from noisyrl.framework.reports.style import STYLE, PaperFigure, get_line_style
from noisyrl.framework.reports.text import replace_unprintable
from noisyrl.framework.runs.identity import format_value

_MAX_COLUMNS = 4
_BLUE, _RED, _GREEN = (get_line_style(index)["color"] for index in range(3))
# Trials without a value are drawn below the others, at these y positions in axes coordinates.
_STRIP_HEIGHTS = {"pruned": 0.08, "failed": 0.03}
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": _BLUE, "alpha": 0.6},
    "pruned": {"marker": "|", "color": "grey", "markersize": 5},
    "failed": {"marker": "x", "color": "black"},
    "source": {"marker": "s", "color": _GREEN, "markersize": 6},
    "winner": {"marker": "*", "color": _RED, "markersize": 10},
}


def draw_search(
    trials: pd.DataFrame, best_trial: int, goal: str, title: str, scales: Mapping[str, str | Collection[Any]]
) -> PaperFigure:
    """`scales` maps each key to "linear", "log" or its choices."""
    row_count = math.ceil(len(scales) / _MAX_COLUMNS)
    column_count = math.ceil(len(scales) / row_count)
    with rc_context(STYLE):
        figure = PaperFigure(figsize=(7, 2.6 + 1.6 * row_count), layout="constrained")
        grid = figure.add_gridspec(1 + row_count, column_count, height_ratios=[1.4, *[1] * row_count])
        history = figure.add_subplot(grid[0, :])
        _draw_trials(history, trials, trials["trial"], best_trial)
        running_best = (trials["value"].cummax() if goal == "max" else trials["value"].cummin()).ffill()
        history.step(trials["trial"], running_best, where="post", color=_RED, linewidth=0.8, label="best so far")
        history.set(xlabel="trial", title=replace_unprintable(title))
        history.xaxis.set_major_locator(MaxNLocator(integer=True))
        low, high = history.get_ylim()
        bottom_margin = 0.2 if trials["value"].isna().any() else 0.05
        history.set_ylim(low - bottom_margin * (high - low), high + 0.05 * (high - low))
        figure.legend(loc="outside lower center", ncols=len(_MARKER_STYLES) + 1, handlelength=1.5)
        for index, (key, scale) in enumerate(scales.items()):
            panel = figure.add_subplot(grid[1 + index // column_count, index % column_count], sharey=history)
            _draw_key_panel(panel, trials, key, scale, best_trial)
            panel.tick_params(labelleft=index % column_count == 0)
    return figure


def _draw_key_panel(panel: Axes, trials: pd.DataFrame, key: str, scale: str | Collection[Any], best_trial: int) -> None:
    if isinstance(scale, str):
        x_values = pd.to_numeric(trials[key], errors="coerce")
        panel.set_xscale(scale)
        if scale == "log":
            tick_multiples = (1.0,) if x_values.max() > 100 * x_values.min() else (1.0, 3.0)
            panel.xaxis.set_major_locator(LogLocator(subs=tick_multiples))
            panel.xaxis.set_major_formatter("{x:g}")  # the default is TeX, which the style shows as text
            panel.xaxis.set_minor_formatter("")
    else:
        choices = list(scale)
        x_values = pd.Series([choices.index(value) if value in choices else math.nan for value in trials[key]])
        labels = [replace_unprintable(format_value(choice))[:24] for choice in choices]
        panel.set_xticks(range(len(choices)), labels, rotation=30 * (len("".join(labels)) > 20))
        panel.set_xlim(-0.5, len(choices) - 0.5)
    _draw_trials(panel, trials, x_values, best_trial)
    panel.set_xlabel(replace_unprintable(key))


def _draw_trials(panel: Axes, trials: pd.DataFrame, x_values: pd.Series, best_trial: int) -> None:
    masks = {status: trials["status"] == status for status in ("complete", *_STRIP_HEIGHTS)}
    masks |= {"source": masks["complete"] & (trials["trial"] == 0), "winner": trials["trial"] == best_trial}
    for name, mask in masks.items():
        if mask.any():
            y_values = [_STRIP_HEIGHTS[name]] * mask.sum() if name in _STRIP_HEIGHTS else trials["value"][mask]
            transform = panel.get_xaxis_transform() if name in _STRIP_HEIGHTS else panel.transData
            panel.plot(x_values[mask], y_values, linestyle="", label=name, transform=transform, **_MARKER_STYLES[name])
