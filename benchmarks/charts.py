"""Plots the figures of the docs from the result files of scores.py and speed.py."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from contenders import PEERS, RESULTS
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter
from workloads import ALL_WORK

DOCS = Path(__file__).parents[1] / "docs"
_BAR_HEIGHT = 0.42
_BAR_COLOURS = {"Against the fastest peer": "C0", "Against Stable-Baselines3": "0.7"}
_GROUP_TITLES = {
    "Gymnasium": "Gymnasium environments (Rejax has compiled copies)",
    "tensor": "Tensor environments (compiled on both sides)",
}
rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "font.size": 9})
app = cyclopts.App(help=__doc__)


@app.command(name="curves")
def plot_curves(results: Path = RESULTS / "scores.jsonl") -> None:
    """Write one image per algorithm, with a panel per preset. The latest run of each seed is used."""
    runs = defaultdict(lambda: defaultdict(dict))
    for run in map(json.loads, results.read_text().splitlines()):
        if run["task"].partition("/")[2] == run["algorithm"]:
            runs[run["algorithm"]][run["task"]][run["seed"]] = run["curve"]
    (DOCS / "algorithms/curves").mkdir(exist_ok=True)
    for algorithm, tasks in runs.items():
        figure = Figure(figsize=(0.6 + 3 * len(tasks), 2.6), layout="constrained")
        panels = figure.subplots(1, len(tasks), squeeze=False)[0]
        for panel, (task, seeds) in zip(panels, sorted(tasks.items()), strict=True):
            for curve in seeds.values():
                panel.plot(curve["step"], curve["mean_return"], color="C0", alpha=0.25, lw=1)
            panel.plot(
                curve["step"], np.median([curve["mean_return"] for curve in seeds.values()], 0), color="C0", lw=2
            )
            panel.set(title=f"{task}\nseeds {min(seeds)}-{max(seeds)} and their median", xlabel="Steps", xlim=0)
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panels[0].set_ylabel("Evaluation return")
        figure.savefig(DOCS / f"algorithms/curves/{algorithm}.png", dpi=100)


def draw_ratios(panel: Axes, rows: dict[str, dict[str, Any]]) -> None:
    """Draw each row's ratio to its fastest peer and, if it has that measurement, to Stable-Baselines3."""
    for index, row in enumerate(rows.values()):
        rates = {name: result["median"] for name, result in row["contenders"].items()}
        bars = [(row["fastest_peer"], f" ({PEERS[row['fastest_peer']]})")] + [("sb3", "")] * ("sb3" in rates)
        for bar_index, (peer, suffix) in enumerate(bars):
            ratio, y = rates["compiled"] / rates[peer], index + _BAR_HEIGHT * (bar_index - (len(bars) - 1) / 2)
            panel.barh(y, ratio, _BAR_HEIGHT, color=list(_BAR_COLOURS.values())[bar_index])
            # A label starts to the right of the line at 1, which would otherwise cross it.
            label = f"{ratio:.{1 if ratio >= 1 else 2}f}x{suffix}"
            panel.annotate(label, (max(ratio, 1), y), (3, 0), textcoords="offset points", va="center", fontsize=8)
    panel.axvline(1, color="black", lw=0.8, zorder=0)
    panel.set_yticks(range(len(rows)), [f"dqn, {name}" if ALL_WORK[name].algorithm == "dqn" else name for name in rows])
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.margins(x=0.2)


@app.command(name="speed")
def plot_speed(results: Path = RESULTS / "speed.json", out: Path = DOCS / "speed.png") -> None:
    """Plot the compiled engine's throughput relative to the peers, with one panel per kind of environment."""
    rows, groups = json.loads(results.read_text()), defaultdict(dict)
    for name, work in ALL_WORK.items():
        if "compiled" in rows.get(name, {}).get("ratios", ()):
            groups[work.env_kind][name] = rows[name]
    if not groups:
        sys.exit(f"{results} has no row with both the compiled engine and a peer.")
    row_counts = [len(group) for group in groups.values()]
    figure = Figure(figsize=(7.5, 1.6 + 0.32 * sum(row_counts)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=row_counts)[:, 0]
    for panel, (kind, group) in zip(panels, groups.items(), strict=True):
        draw_ratios(panel, group)
        panel.set_title(_GROUP_TITLES[kind], loc="left", fontweight="bold", fontsize=9)
        panel.tick_params(labelbottom=True)
    panels[-1].set_xlabel("Steps per second at equal work, as a multiple of the peer's")
    handles = [Patch(color=colour, label=title) for title, colour in _BAR_COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    app()
