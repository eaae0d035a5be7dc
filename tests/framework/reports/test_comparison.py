import math
import sys
from pathlib import Path

import pandas as pd
import pytest
from written_runs import write_run

from noisyrl.errors import UsageError
from noisyrl.framework.reports.comparison import Comparison
from noisyrl.framework.runs.entries import Entry

pytestmark = pytest.mark.filterwarnings("error")


def make_run_table(task="T", **agents):
    """A string instead of a score is the status of a run without a score."""
    rows = [
        {"agent": agent, "task": task, "seed": seed}
        | ({"status": score, "score": None} if isinstance(score, str) else {"status": "finished", "score": score})
        for agent, scores in agents.items()
        for seed, score in enumerate(scores)
    ]
    return pd.DataFrame(rows)


@pytest.fixture
def make_entry(tmp_path):
    """Writes a run that evaluates every 100 steps (2 seconds). Its score is the last of `values`."""

    def write(agent, seed, values, status="finished", column="mean_return", **config):
        evals = {100 * count: value for count, value in enumerate(values, 1)}
        summary = {"best_return": values[-1], "best_score": {column: values[-1]}} if values else {}
        options = {
            "env": "CartPole-v1",
            "seconds_per_step": 0.02,
            "column": column,
            "config": config,
            "summary": summary,
        }
        path = write_run(tmp_path / "runs" / f"{agent}-{seed}", evals, algo=agent, seed=seed, **options)
        if status != "finished":
            (path / "summary.json").unlink(missing_ok=True)
        return Entry(agent, "T", seed, path, status)

    return write


def test_the_verdict_is_independent_of_agent_order():
    verdict = "On T, b is better than a (probability of improvement 1.00, p = 0.029)."
    comparison = Comparison(make_run_table(a=[1, 2, 3, 4], b=[5, 6, 7, 9]))
    assert comparison.verdicts == Comparison(make_run_table(b=[5, 6, 7, 9], a=[1, 2, 3, 4])).verdicts == [verdict]
    assert list(comparison.table["iqm"]) == [2.5, 6.5]
    assert list(comparison.pairs.loc[0, ["probability", "p_value", "better"]]) == [0, pytest.approx(2 / 70), "b"]
    assert comparison.aggregate.empty


@pytest.mark.parametrize(
    ("a", "b", "suffix"),
    [
        ([1, 2, 3], [7, 8, 9], "(p = 0.1). That takes at least 4 seeds of each."),
        ([1], [9], "(p = 1). That takes at least 4 seeds of each."),
        ([500] * 5, [500] * 3, "(p = 1). Their scores are all the same."),
        ([1, 3, 5, 7], [2, 4, 6, 8], "(p = 0.69)."),
    ],
)
def test_an_insignificant_verdict_gives_the_reason(a, b, suffix):
    comparison = Comparison(make_run_table(a=a, b=b))
    assert comparison.verdicts == [f"On T, these seeds cannot tell a and b apart {suffix}"]
    assert "nan" not in comparison.describe()


def test_p_values_are_adjusted_for_multiple_comparisons():
    pairs = Comparison(make_run_table(a=[1, 2, 3, 4], b=[5, 6, 7, 8], c=[9, 10, 11, 12])).pairs
    assert list(pairs["p_adjusted"]) == pytest.approx([3 * 2 / 70] * 3)
    assert set(pairs["better"]) == {""}


@pytest.mark.parametrize(
    ("a", "b", "better"),
    [
        ([7, 8, 9, 10, 11], [1, 2, 3, 4, 5], "a"),
        ([7, 8, 9, 10, 11, "failed", "failed"], [1, 2, 3, 4, 5], ""),
        ([7, 8, 9, 10, 11, math.nan, math.inf], [1, 2, 3, 4, 5], ""),
        ([7, 8, 9, 10, 11, "unfinished", "unfinished"], [1, 2, 3, 4, 5], ""),
        ([7, 8, 9, 10, 11], [1, 2, 3, 4, 5, "unfinished", "unfinished"], ""),
        ([7, 8, 9, 10, 11], [1, 2, 3, 4, 5, "failed", "failed"], "a"),
        ([7, 8, 9, 10, 11], [1, *["failed"] * 6], ""),
        ([*range(10, 19), "failed"], range(10), "a"),
    ],
)
@pytest.mark.parametrize(("goal", "sign"), [("max", 1), ("min", -1)])
def test_missing_scores_cannot_produce_a_winner(a, b, better, goal, sign):
    runs = make_run_table(a=a, b=b)
    assert Comparison(runs.assign(score=sign * runs["score"]), goal=goal).pairs["better"][0] == better


def test_significant_verdicts_are_listed_first():
    verdicts = Comparison(make_run_table(a=range(7), b=range(7), best=range(10, 17))).verdicts
    assert ["is better" in verdict for verdict in verdicts] == [True, True, False]


def test_describe_summarises_many_pairs():
    comparison = Comparison(make_run_table(best=range(10, 17), **{name: range(7) for name in "abcde"}))
    lines = comparison.describe().splitlines()
    assert [line for line in lines if line.startswith("On T")] == comparison.verdicts[:5]
    assert "name a better agent in 5 of 15 pairs, and cannot tell the others apart" in comparison.describe()


def test_runs_without_a_score_are_reported(make_entry, tmp_path):
    never_started = Entry("b", "T", 0, tmp_path / "none", "failed", "Traceback\nValueError: bad lr")
    comparison = Comparison([make_entry("a", 0, [9]), make_entry("a", 1, [], "unfinished"), never_started])
    assert comparison.table[["seeds", "scored", "failed", "unfinished"]].to_numpy().tolist() == [
        [2, 1, 0, 1],
        [1, 0, 1, 0],
    ]
    assert comparison.verdicts == ["On T, a and b cannot be compared: b has no run with a score."]
    assert comparison.notes[:2] == ["a on T, seed 1: unfinished.", "b on T, seed 0: failed (ValueError: bad lr)."]
    assert "0 of 1" in Comparison([never_started]).describe()


def test_a_duplicate_seed_is_counted_once():
    runs = make_run_table(a=[1, 2, 3], b=[7, 8, 9])
    comparison = Comparison(pd.concat([runs, runs]))
    assert comparison.verdicts == Comparison(runs).verdicts
    assert "a on T, seeds 0, 1, 2: given again, and counted once." in comparison.notes


def test_seeds_that_never_reach_the_threshold_are_censored(make_entry):
    entries = [
        *(make_entry("a", seed, values) for seed, values in enumerate([[475, 9], [9, 9, 500], [9, 9, 9, 474]])),
        *(make_entry("b", 0, [500]), make_entry("b", 1, [9], "failed")),
    ]
    comparison = Comparison(entries)
    columns = ["threshold", "reached", "steps_to_threshold", "seconds_to_threshold"]
    assert comparison.table[columns].to_numpy().tolist() == [[475, 2, 300, 6], [475, 1, math.inf, math.inf]]
    assert "1 of 2   not reached" in comparison.describe()
    assert list(Comparison(entries, threshold={"T": 9}).table["steps_to_threshold"]) == [100, 100]


@pytest.mark.parametrize(
    "env", [{"id": "CartPole-v1", "kwargs": {"sutton_barto_reward": False}}, {"id": "user_env:Env"}]
)
def test_an_env_with_kwargs_or_without_a_spec_has_no_threshold(make_entry, tmp_path, monkeypatch, env):
    (tmp_path / "user_env.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    comparison = Comparison([make_entry("a", 0, [500], env=env)])
    assert comparison.table[["threshold", "steps_to_threshold"]].isna().all(axis=None)
    assert "Reached" not in comparison.describe()
    assert "user_env" not in sys.modules


def test_goal_min_prefers_lower_scores(make_entry):
    options = {"column": "mean_cost", "eval": {"metric": "mean_cost", "goal": "min"}}
    entries = [
        make_entry(name, seed, [9, cost + seed], **options) for name, cost in [("a", 0), ("b", 4)] for seed in range(4)
    ]
    comparison = Comparison(entries, "mean_cost", threshold=3)
    assert list(comparison.pairs.loc[0, ["probability", "better"]]) == [1, "a"]
    assert list(comparison.table["reached"]) == [4, 0]
    assert Comparison(entries, "mean_cost", goal="max").pairs["better"][0] == "b"


def test_a_run_that_lacks_the_metric_has_no_score(make_entry):
    entries = [make_entry("a", 0, [1], column="mean_cost"), make_entry("b", 0, [1])]
    runs = Comparison(entries, "mean_cost", threshold=1).runs
    assert list(runs["status"]) == ["finished", "no score"]
    assert "mean_cost" in runs["error"][1] and str(entries[1].path) not in runs["error"][1]
    with pytest.raises(UsageError, match="no metric 'mean_cots'"):
        Comparison(entries, "mean_cots")


def test_stored_runs_can_be_compared():
    directory = Path(__file__).parents[2] / "stored_runs/v1"
    assert Comparison(directory).table.set_index("agent")["iqm"]["noisy_a3c"] == 28.5


TWO_TASKS = pd.concat([make_run_table("X", a=[0, 10], b=[30, 40]), make_run_table("Y", a=[-400, -300], b=[-400, -200])])


def test_scores_are_normalised_by_bounds_or_by_the_observed_range(tmp_path):
    assert list(Comparison(TWO_TASKS).aggregate["iqm"]) == [(0 + 0.25) / 2, (0.75 + 1) / 2]
    assert list(Comparison(TWO_TASKS, goal="min").aggregate["iqm"]) == [0.875, 0.125]
    assert "With no bounds given" in Comparison(TWO_TASKS).describe()
    (file := tmp_path / "bounds.yaml").write_text("X: [0, 100]\nY: [-500, 0]\nunused: [0, 1]\n")
    for bounds in (file, {"X": (0, 100), "Y": (-500, 0)}):
        comparison = Comparison(TWO_TASKS, bounds=bounds)
        assert list(comparison.aggregate["iqm"]) == pytest.approx([(0.1 + 0.2) / 2, (0.3 + 0.4) / 2])
        assert "With no bounds given" not in comparison.describe()
    assert list(comparison.pairs["probability"]) == [0, 0.375, 0.1875]


def test_a_task_with_constant_scores_is_neutral():
    runs = pd.concat([make_run_table("X", a=[0], b=[1]), make_run_table("Y", a=[500], b=[500])])
    assert list(Comparison(runs).aggregate["iqm"]) == [0.25, 0.75]


def test_agents_are_never_aggregated_over_different_tasks():
    comparison = Comparison(pd.concat([TWO_TASKS, make_run_table("Z", a=[1, 2])]))
    assert list(comparison.aggregate["iqm"].isna()) == [False, True]
    assert "b has no score across tasks, because it has none on Z." in comparison.notes
    assert comparison.verdicts[-1].startswith("Across 2 tasks (X, Y), ")


def test_a_task_with_only_failed_runs_is_not_dropped():
    tasks = [make_run_table(task, a=range(5, 10), b=range(5)) for task in "XY"]
    comparison = Comparison(pd.concat([*tasks, make_run_table("Z", a=["failed"] * 5, b=range(5))]))
    assert comparison.verdicts[-1] == "Across 3 tasks, a and b cannot be compared: a has no run with a score on Z."


def test_runs_csv_round_trips(make_entry, tmp_path):
    entries = [make_entry(agent, seed, [9, 470 + 10 * seed / 3]) for agent in ("=a", "NA") for seed in range(3)]
    entries += [Entry(entry.agent, "<b>", entry.seed, entry.path, "finished") for entry in entries]
    entries.append(Entry("NA", "T", 3, tmp_path / "none", "failed", "-1\n<b>"))
    comparison = Comparison(entries, bounds={"T": (0, 500), "<b>": (400, 600)})
    files = comparison.save(tmp_path / "a")
    round_trip_files = Comparison(tmp_path / "a/runs.csv").save(tmp_path / "b")
    assert len(files) == 8
    assert [file.read_bytes() for file in files] == [file.read_bytes() for file in round_trip_files]
    assert str(tmp_path) not in (tmp_path / "a/runs.csv").read_text()
    assert "<b>" not in comparison._repr_html_()


def test_a_csv_exported_by_a_spreadsheet_is_read(tmp_path):
    text = "Agent;Seed; Score ;Threshold;Steps to threshold\r\na ;0;1.5;1;200\r\na;1; 2.5;1;400\r\n;;;;\r\n"
    (file := tmp_path / "scores.csv").write_bytes(text.encode("utf-8-sig"))
    assert Comparison(file).table[["agent", "iqm", "steps_to_threshold"]].to_numpy().tolist() == [["a", 2, 300]]


def test_save_overwrites_only_a_saved_comparison(tmp_path):
    Comparison(TWO_TASKS).save(tmp_path / "out")
    single = Comparison(make_run_table(a=[1]))
    assert set(single.save(tmp_path / "out")) == set((tmp_path / "out").iterdir())
    assert not (tmp_path / "out/aggregate.tex").exists()
    (tmp_path / "table.tex").write_text("user text")
    for target in (tmp_path, tmp_path / "table.tex"):
        with pytest.raises(UsageError, match=r"table\.tex is"):
            single.save(target)
    assert (tmp_path / "table.tex").read_text() == "user text"


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "nothing to compare"),
        ("missing.csv", {}, "Cannot read missing.csv"),
        (TWO_TASKS, {"goal": "up"}, "max or min"),
        (TWO_TASKS, {"threshold": 3}, "requires the run directories"),
        (TWO_TASKS, {"bounds": {"X": (0, 1)}}, "no bounds for the task 'Y'"),
        (TWO_TASKS, {"bounds": {"X": (1, 1)}}, "bounds of 'X' must be two numbers"),
        (TWO_TASKS, {"bounds": {"X": (0, math.inf)}}, "bounds of 'X' must be two numbers"),
        (TWO_TASKS.drop(columns="seed"), {}, "no column 'seed'"),
        (TWO_TASKS.assign(Score=1), {}, "'score' twice"),
        (TWO_TASKS.assign(score="1,5"), {}, "'score' must be numeric"),
        (TWO_TASKS.assign(status="done"), {}, "status is 'done' in row 1"),
        (TWO_TASKS.assign(goal=["max", "min"] * 4), {}, "more than one goal"),
        ([Entry("a", "Task", 0, Path("none"), "failed")], {"threshold": {"Tsak": 1}}, "Did you mean 'Task'"),
        ([Entry("a", "Task", 0, Path("none"), "failed")], {"threshold": math.nan}, "finite number"),
    ],
)
def test_invalid_input_is_rejected(runs, options, message):
    with pytest.raises(UsageError, match=message):
        Comparison(runs, **options)
