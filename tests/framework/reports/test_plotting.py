from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from tiny_runs import read_files
from written_runs import write_run

import noisyrl
from noisyrl.framework.reports.series import downsample_curve

STORED_RUNS = Path(__file__).parents[2] / "stored_runs/v1"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, evals in enumerate([{10: 0, 20: 1, 30: 7}, {10: 2, 20: 2}, {10: 4, 20: 6}, {10: 100}]):
        write_run(Path(f"runs/plain-{seed}"), evals, seed=seed)
    write_run(Path("runs/noisy"), {10: 5, 20: 6}, algo="noisy_dqn", metrics={"sigma/head": [0.5, 0.25]})
    return Path("runs")


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_seeds_of_unequal_length_are_aligned_by_step_and_counted(runs):
    table = noisyrl.curve_table(runs, metric="mean_return").query("agent == 'dqn'")
    assert table[["step", "value", "seeds"]].to_numpy().tolist() == [[10, 3, 4], [20, 3, 3], [30, 7, 1]]
    assert table[["low", "high"]].to_numpy()[1].tolist() == [1, 6]  # 1 in 27 resamples has only the min or max
    assert table[["low", "high"]].iloc[2].isna().all()

    figure = noisyrl.plot(runs, metric="mean_return")
    panel, strip = figure.axes
    assert strip.lines[1].get_xydata().tolist() == [[10, 4], [20, 3], [30, 1]]
    assert get_legend_labels(figure) == ["noisy_dqn (1 seed)", "dqn (1\N{EN DASH}4 seeds)"]
    opaque, faded = panel.lines[1:]
    assert (list(opaque.get_xdata()), list(faded.get_xdata())) == ([10, 20], [10, 20, 30])
    assert panel.get_xlim()[0] == 0 and panel.get_xlim()[1] >= 30


def test_by_seconds_interpolates_each_seed_within_its_duration(tmp_path):
    write_run(tmp_path / "fast", {10: 0, 30: 4}, seconds_per_step=0.1)
    write_run(tmp_path / "slow", {10: 10, 30: 50}, seconds_per_step=0.2, seed=1)
    table = noisyrl.curve_table(tmp_path, metric="mean_return", by="seconds")
    np.testing.assert_allclose(table[["seconds", "value", "seeds"]], [[1, 0, 1], [2, 6, 2], [3, 12, 2], [6, 50, 1]])


def test_a_seed_is_included_after_its_last_complete_episode(tmp_path):
    write_run(tmp_path / "a", {100: 0}, episodes={10: 1, 20: 3})
    write_run(tmp_path / "b", {100: 0}, episodes={10: 1, 90: 9}, seed=1)
    table = noisyrl.curve_table(tmp_path, metric="return")
    assert table[["step", "value", "seeds"]].to_numpy().tolist() == [[10, 1, 2], [20, 2.5, 2], [90, 6, 2]]


def test_dense_values_are_averaged_in_equal_bins():
    x, value = downsample_curve(np.array([0.0, 1, 2, 3, 9, 10]), np.array([1, 2, np.inf, 6, 10, 20]), points=2)
    assert (x.tolist(), value.tolist()) == ([4 / 3, 9.5], [3, 15])


def test_runs_with_different_settings_are_not_pooled_and_each_task_has_a_panel(tmp_path):
    for name, changes in {"a": {"lr": 1}, "b": {"lr": 2, "seed": 1}, "c": {"lr": 2, "env": "Other-v0"}}.items():
        write_run(tmp_path / name, {10: 1}, **changes)
    figure = noisyrl.plot(tmp_path)
    assert [(panel.get_title(), len(panel.lines)) for panel in figure.axes] == [("Mine-v0", 2), ("Other-v0", 1)]
    assert get_legend_labels(figure) == ["dqn lr=1", "dqn lr=2"]
    assert figure.axes[0].lines[1].get_color() == figure.axes[1].lines[0].get_color()


def test_stored_runs_are_drawn_with_a_panel_for_each_layer():
    figure = noisyrl.plot(STORED_RUNS, metric="noise")
    lines = {panel.get_ylabel(): panel.lines[0].get_ydata().tolist() for panel in figure.axes}
    assert lines["Noise scale, head"] == [0.5, 0.4987]
    assert get_legend_labels(figure) == ["noisy_a3c", "noisy_dueling_dqn"]


def test_a_layer_has_one_style_across_tasks_and_is_in_the_figure_legend(tmp_path):
    sigmas = {"sigma/first": [0.5, 0.4], "sigma/second": [0.3, 0.2], "sigma/head": [0.2, 0.1]}
    write_run(tmp_path / "a", {10: 1, 20: 2}, algo="noisy_dqn", metrics=sigmas)
    del sigmas["sigma/second"]
    write_run(tmp_path / "b", {10: 1, 20: 2}, algo="noisy_dqn", env="Other-v0", metrics=sigmas)
    figure = noisyrl.plot(tmp_path, metric="sigma")
    deep, shallow = ([line.get_color() for line in panel.lines] for panel in figure.axes)
    assert len(set(deep)) == 3 and shallow == [deep[0], deep[2]]
    assert get_legend_labels(figure) == ["first", "second", "head"]
    assert figure.legends[0].get_title().get_text() == "noisy_dqn"
    assert [panel.get_legend() for panel in figure.axes] == [None, None]


def test_many_agents_have_distinct_styles_and_fit_a_column_width():
    names = [f"noisy_dueling_dqn hidden=[256,256] lr=0.000{index} target_sync_updates=1000" for index in range(14)]
    point = {"task": "T", "metric": "m", "step": 1, "value": 1, "low": 0, "high": 2, "seeds": 3}
    figure = noisyrl.plot(pd.DataFrame({"agent": names} | point), width=3.25)
    figure.draw_without_rendering()
    legend, panel = figure.legends[0].get_window_extent(), figure.axes[0].get_tightbbox()
    assert figure.get_figwidth() == 3.25
    assert legend.x0 >= 0 and legend.x1 <= figure.bbox.x1 and legend.y1 <= panel.y0 and panel.height > 2 * figure.dpi
    assert len({(line.get_color(), line.get_marker()) for line in figure.axes[0].lines}) == 14


def test_a_pdf_has_no_type_3_font_even_if_the_user_saves_it(runs):
    noisyrl.plot(runs / "noisy", metric="return").savefig("a.pdf")
    assert b"/FontFile2" in Path("a.pdf").read_bytes()
    assert b"/Type3" not in Path("a.pdf").read_bytes()


def test_a_saved_table_reproduces_the_figure_and_escapes_names(tmp_path, cli):
    name = "=1+$\\frac$ --><script>\x07"
    for seed in range(2):
        write_run(tmp_path / f"runs/{seed}", {10: seed, 20: 4}, algo=name, env="NA", seed=seed)
    table, first = tmp_path / "t.csv", tmp_path / "first.SVG"
    assert cli("plot", tmp_path / "runs", "--metric", "mean_return", "--table", table, "--out", first).status == 0
    assert "\nNA,'=1+" in table.read_text()
    assert cli("plot", table, "--out", tmp_path / "again.svg").status == 0
    assert first.read_bytes() == (tmp_path / "again.svg").read_bytes()
    assert not [element for element in ElementTree.parse(first).iter() if "script" in element.tag]


HEADER = "task,agent,metric,step,value,low,high,seeds\n"
TABLES = {"valid": "T,a,m,1,2,,,1\n", "comma": 'T,a,m,1,"2,5",,,1\n', "duplicate": "T,a,m,1,2,,,1\n" * 2, "empty": ""}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone", "gone is not a run"),
        ("runs --out a.txt", "must end in"),
        ("runs --out gone/a.png", "no directory"),
        ("runs --metric retrn", "Choose from: train_seconds, mean_return"),
        ("runs/plain-0 --metric sigma", "parameter noise"),
        ("runs --width nan", "inches"),
        ("runs --points 0", "at least 2"),
        ("runs --table runs/noisy/evals.csv", "would be lost"),
        ("runs/noisy/evals.csv", "not a table of curves"),
        ("runs valid.csv", "not both"),
        ("valid.csv valid.csv", "same curve"),
        ("valid.csv --by seconds", "no column 'seconds'"),
        ("valid.csv --table valid.csv", "both an input and an output"),
        ("comma.csv", "'2,5'"),
        ("duplicate.csv", "duplicate (task, agent, metric, step) rows"),
        ("empty.csv", "at least one row"),
    ],
)
def test_invalid_input_is_rejected_without_writing_files(runs, cli, arguments, message):
    for name, rows in TABLES.items():
        Path(f"{name}.csv").write_text(HEADER + rows)
    before = read_files(".")
    result = cli("plot", *arguments.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert read_files(".") == before


def test_an_input_table_under_the_home_directory_is_not_overwritten(tmp_path, monkeypatch):
    plot = noisyrl.plot  # import Matplotlib first, because it locates its font cache through HOME
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "valid.csv").write_text(HEADER + TABLES["valid"])
    with pytest.raises(noisyrl.UsageError, match="both an input and an output"):
        plot("~/valid.csv", table="~/valid.csv")
