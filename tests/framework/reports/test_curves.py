import subprocess
import sys

import pytest
from matplotlib.image import imread
from written_runs import write_run

import noisyrl
from noisyrl import Run, UsageError
from noisyrl.framework.reports import curves

NOISE = {"loss": [9, 9], "sigma/body": [0.5, 0.25], "sigma/head": [0.1, 0.2], "noise_changes_action": [None, 0.3]}


@pytest.fixture
def run(tmp_path):
    return Run(write_run(tmp_path / "a", {10: 1, 20: 3}, seed=3, episodes={5: 7, 15: 9}, metrics=NOISE))


def test_save_curves_draws_the_same_figure_as_plot(run, tmp_path, monkeypatch):
    figures = [noisyrl.plot(run)]
    monkeypatch.setattr(curves, "save_figure", lambda figure, file, dpi: figures.append(figure))
    curves.save_curves(run, tmp_path / "a.png")
    assert len(figures) == 2
    for figure in figures:
        assert [[line.get_xydata().tolist() for line in panel.lines] for panel in figure.axes] == [
            [[[10, 1], [20, 3]]],
            [[[5, 7], [15, 9]]],
            [[[10, 0.5], [20, 0.25]], [[10, 0.1], [20, 0.2]]],
            [[[20, 0.3]]],
        ]
        assert set(figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == {0, 2, 4}
        assert [text.get_text() for text in figure.axes[2].get_legend().get_texts()] == ["body", "head"]
        assert figure.get_suptitle() == "dqn (seed 3) on Mine-v0"


def test_save_curves_imports_neither_pandas_nor_scipy(run):
    code = (
        "import sys, noisyrl; from noisyrl.framework.reports.curves import save_curves;"
        "run = noisyrl.Run(sys.argv[1]); save_curves(run, run.path / 'curves.png');"
        "print({'pandas', 'scipy', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, run.path], text=True) == "{'matplotlib'}\n"
    image = imread(run.path / "curves.png")
    assert image.min() == 0
    assert (
        min(edge.min() for edge in (image[0], image[-1], image[:, 0], image[:, -1])) == 1
    )  # white edges: nothing is clipped


@pytest.mark.filterwarnings("error")
def test_a_run_with_no_rows_is_drawn(tmp_path):
    curves.save_curves(Run(write_run(tmp_path / "a", {})), tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_malformed_csv_error_names_the_file(run, tmp_path):
    (run.path / "episodes.csv").write_text("step;return\n5;1,5\n")
    with pytest.raises(UsageError, match=r"episodes\.csv"):
        curves.save_curves(run, tmp_path / "a.png")
