import json
from pathlib import Path

import pytest

from noisyrl import Run, UsageError

STORED = Path(__file__).parents[2] / "stored_runs/v1/noisy_a3c"
FILES = {
    "config.yaml": "",
    "evals.csv": "step,mean_return,mean_length,train_seconds,mean_won,mean_cost\n100,5,7,1.0,0.5,\n200,9,8,4.0,0.25,\n",
    "metrics.csv": "step,updates,train_seconds,loss,gap\n100,0,1.0,,3\n200,10,4.0,0.5,\n",
    "episodes.csv": "step,return,length,env,won,loss,cost\n50,1,50,0,1,7,2\n150,4,100,0,0,8,\n",
    "summary.json": json.dumps(
        {"best_return": 6.5, "train_seconds": 4.0, "best_score": {"mean_won": 0.75, "mean_cost": None}}
    ),
}


@pytest.fixture
def run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return Run(tmp_path)


@pytest.mark.parametrize(
    ("metric", "rows", "score"),
    [
        ("mean_return", [[100, 1.0, 5], [200, 4.0, 9]], 6.5),
        ("mean_won", [[100, 1.0, 0.5], [200, 4.0, 0.25]], 0.75),
        ("loss", [[200, 4.0, 0.5]], 0.5),
        ("gap", [[100, 1.0, 3]], 3),
        ("return", [[50, 0.5, 1], [150, 2.5, 4]], 2.5),
        ("episodes:loss", [[50, 0.5, 7], [150, 2.5, 8]], 7.5),
    ],
)
def test_any_column_has_a_curve_and_a_score(run, metric, rows, score):
    curve = run.curve(metric)
    assert list(curve) == ["step", "seconds", "value"]
    assert curve.to_numpy().tolist() == rows
    assert run.score(metric) == score


def test_episode_score_is_the_mean_of_the_last_100(run):
    (run.path / "episodes.csv").write_text("step,return\n" + "".join(f"{n},{n}\n" for n in range(300)))
    assert run.score("return") == 249.5


def test_unknown_metric_error_lists_the_choices(run):
    for method in (run.curve, run.score):
        with pytest.raises(UsageError, match=r"no metric 'wn'\. Choose from: mean_return, .*gap, return, length, won"):
            method("wn")


def test_missing_episode_values_are_reported(run, caplog):
    assert run.curve("cost")["value"].tolist() == [2]
    assert "1 of 2 episodes have no cost" in caplog.text
    for metric in ("cost", "mean_cost"):
        with pytest.raises(UsageError, match="lack it"):
            run.score(metric)


def test_score_never_uses_checkpoint_selection_evaluations(run):
    with pytest.raises(UsageError, match="was not scored on it"):
        run.score("mean_length")
    (run.path / "summary.json").write_text('{"best_return": null, "train_seconds": 4.0, "best_score": {}}')
    with pytest.raises(UsageError, match="evaluation was off"):
        run.score()
    (run.path / "summary.json").unlink()
    with pytest.raises(UsageError, match="has not finished"):
        run.score("loss")
    assert len(run.curve()) == 2


def test_invalid_table_error_names_the_file(run):
    (run.path / "evals.csv").write_text("step,mean_return,train_seconds\n100,high,1\n")
    with pytest.raises(UsageError, match=r"Cannot read .*evals\.csv"):
        run.curve()
    (run.path / "evals.csv").write_text("step;mean_return;train_seconds\n100;5;1\n")
    with pytest.raises(UsageError, match=r"evals\.csv has no column 'step'"):
        run.curve()


def test_version_1_run_has_curve_and_score():
    assert Run(STORED).score() == 28.5
    assert Run(STORED).curve("entropy").to_numpy().tolist() == [[80, 0.049, 0.692827], [160, 0.124, 0.692773]]
