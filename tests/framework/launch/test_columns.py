"""Info keys and plugin metrics, as CSV columns and as `eval.metric`."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import reporting
import tiny_runs
from tiny_runs import assert_same_run, load_checkpoint_part, resume

import noisyrl
from noisyrl import UsageError
from noisyrl.framework.config.schema import EvalSettings
from noisyrl.framework.launch.session import resume_log
from noisyrl.framework.training.ranking import Ranking

pytestmark = pytest.mark.usefixtures("no_curves")

INFO_KEYS = ["even", "stats.steps", {"key": "cost", "reduce": "sum"}, {"key": "long", "default": 0}]
REPORTER = {"plugins": [reporting.__file__], "env.id": "reporting:Reporter", "env.info_keys": INFO_KEYS}
FREQUENT_EVAL = {"eval.every_steps": 40, "eval.episodes": 4, "train.schedule_steps": 240}


def train(out, overrides=None):
    return tiny_runs.train(out, REPORTER | FREQUENT_EVAL | (overrides or {}), "peaking_dqn")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("columns"), {"eval.metric": "mean_cost", "eval.goal": "min"})


def find_last_step(table, column, value):
    return table.loc[table[column] == value, "step"].iloc[-1]


def test_info_keys_are_columns_of_episodes_and_evaluations(run):
    episodes, evals = run.episodes, run.evals
    length = episodes["length"].to_numpy()
    assert list(episodes) == ["step", "return", "length", "env", "even", "stats.steps", "cost", "long"]
    np.testing.assert_equal(episodes.iloc[:, 4:].to_numpy().T, [length % 2 == 0, length, length / 2, length > 7])
    np.testing.assert_equal(evals["mean_cost"].to_numpy(), evals["mean_length"].to_numpy() / 2)
    assert run.curve("mean_long")["value"].tolist() == evals["mean_long"].tolist()


def test_eval_metric_selects_the_best_checkpoint_which_is_scored_on_held_out_episodes(run):
    evals, summary = run.evals, run.summary
    step = find_last_step(evals, "mean_cost", evals["mean_cost"].min())
    assert load_checkpoint_part(run, "best")["step"] == summary["best_step"] == step
    assert step != find_last_step(evals, "mean_return", evals["mean_return"].max())
    assert run.score("mean_cost") == run.score("mean_length") / 2 != evals["mean_cost"].min()
    assert f"by min mean_cost): mean return {run.score():.6g}, mean_even {run.score('mean_even'):g}" in run.describe()


def test_evaluate_and_the_eval_command_return_means_and_per_episode_values(run, cli):
    score = noisyrl.evaluate(run, 9)
    assert score.info["long"] == [length > 7 for length in score.lengths]
    printed = json.loads(cli("eval", run.path, "--episodes", 9, "--json").out)
    assert printed["mean_long"] == sum(length > 7 for length in score.lengths) / 9
    assert printed["info"] == score.info
    assert f"mean_long: {printed['mean_long']:.6g}\n" in cli("eval", run.path, "--episodes", 9).out


def test_evaluate_can_override_info_keys(run):
    assert noisyrl.evaluate(run, 2, overrides=["env.info_keys=[cost]"]).info == {"cost": [0.5, 0.5]}
    with pytest.raises(UsageError, match="reported no 'costs'"):
        noisyrl.evaluate(run, 2, overrides=["env.info_keys=[costs]"])


def test_resume_preserves_episode_sums_and_the_best_checkpoint(run, tmp_path):
    partial_run = train(tmp_path, {"eval.metric": "mean_cost", "eval.goal": "min", "train.total_steps": 120})
    assert_same_run(run, resume(partial_run, {"train.total_steps": 240}))


def test_info_keys_and_eval_metric_do_not_affect_training(run, tmp_path):
    baseline = train(tmp_path, {"env.info_keys": [], "eval.metric": "peak"})
    assert_same_run(run, baseline, checkpoints=["last"], tables=["metrics"])
    assert list(baseline.episodes) == ["step", "return", "length", "env"]


def test_a_key_missing_from_some_episodes_has_no_mean(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("noisyrl.envs.info._VALIDATION_GAMES", 50)
    run = train(tmp_path, {"env.info_keys": ["long"], "eval.episodes": 20, "eval.metric": "mean_long"})
    assert run.episodes["long"].isna().equals(run.episodes["length"] <= 7)
    assert run.evals["mean_long"].isna().all()
    assert run.summary["best_score"]["mean_long"] is None
    assert "An episode reported no 'long'" in caplog.text
    assert "No evaluation had a value for mean_long" in caplog.text
    assert run.summary["best_by"] is None
    assert "the last, as no evaluation had a value" in run.describe()


def test_a_default_does_not_hide_a_misspelt_key(tmp_path, caplog):
    train(tmp_path, {"env.info_keys": [{"key": "evn", "default": 0}]})
    assert "reported no 'evn'" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.info_keys": ["length"]}, "two columns named 'length'"),
        ({"env.info_keys": ["cost", {"key": "cost", "reduce": "sum"}]}, "two columns named 'cost'"),
        ({"env.info_keys": [{"key": "cost", "reduce": "total"}]}, "one of last, sum, mean, max, min"),
        ({"env.info_keys": [{"key": "cost", "defalt": 0}]}, "Did you mean 'default'"),
        ({"env.info_keys": [{"key": "cost", "default": math.nan}]}, "default must be a finite number"),
        ({"env.info_keys": [3]}, "each item must be a name"),
        ({"env.info_keys": ["=1+1"]}, "formula"),
        ({"eval.metric": "even"}, "Did you mean 'mean_even'"),
        ({"eval.metric": "mean_length", "eval.episodes": 0}, "would be ignored"),
        ({"eval.goal": "high"}, "one of max, min"),
    ],
)
def test_an_invalid_column_is_rejected_before_the_run_directory_exists(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train(tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.info_keys": ["evn"]}, r"no 'evn' in the first episodes\. It reports these numbers: cost, even.*steps\."),
        ({"env.info_keys": ["even"], "env.id": "CartPole-v1"}, "It reports no numbers"),
        ({"env.info_keys": ["mood"]}, r"'mood' is a str, not one number or flag\. It reports these numbers: cost, "),
        ({"eval.metric": "peek"}, r"Choose from: mean_return, .*mean_long, .*loss, .*peak, "),
    ],
)
def test_an_unreported_column_ends_the_run_after_the_first_episodes_or_updates(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train(tmp_path, overrides | {"train.total_steps": 10_000})
    assert tiny_runs.load_checkpoint_part(tmp_path)["step"] <= 200


def test_a_run_with_a_misspelt_metric_resumes_with_the_corrected_one(tmp_path, caplog):
    with pytest.raises(UsageError, match=r"noisyrl resume RUN eval\.metric=NAME"):
        train(tmp_path, {"eval.metric": "peek"})
    assert not [record for record in caplog.records if record.name == resume_log.name]
    assert resume(tmp_path, {"eval.metric": "peak"}).summary["best_by"]["metric"] == "peak"


@pytest.mark.parametrize(("algorithm", "metric"), [("td3", "actor/loss"), ("ppo", "entropy")])
def test_metrics_of_later_phases_and_on_policy_learners_are_valid_choices(tmp_path, algorithm, metric):
    overrides = {"env.id": "Pendulum-v1", "algo.hidden": [8], "eval.metric": "x", "train.engine": "eager"}
    with pytest.raises(UsageError, match=f"Choose from: .*{metric}"):
        noisyrl.train(algorithm, overrides, tmp_path)


def test_a_plugin_metric_is_ranked_at_each_evaluation_step(tmp_path):
    run = train(tmp_path, {"eval.metric": "peak", "train.log_every_steps": 1000})
    curve = run.curve("peak")
    assert curve["step"].tolist() == [80, 120, 160, 200, 240]  # learning starts at 60
    assert run.summary["best_step"] == curve["step"][curve["value"].idxmax()] < 200
    assert run.score("peak") == curve["value"].iloc[-1]


def test_changing_eval_metric_on_resume_reranks_the_stored_weights(run, tmp_path):
    step, overrides = run.summary["best_step"], {"train.total_steps": 280}
    for goal, select in (("max", max), ("min", min)):
        copy = shutil.copytree(run.path, tmp_path / goal)
        resumed = resume(copy, overrides | {"eval.metric": "mean_return", "eval.goal": goal})
        returns = resumed.evals.set_index("step")["mean_return"][[280, 240, step]].to_dict()
        assert resumed.summary["best_step"] == select(returns, key=returns.get)
    with pytest.raises(UsageError, match="Choose from"):
        resume(copy, {"train.total_steps": 320, "eval.metric": "peek"})
    assert noisyrl.Run(copy).summary["steps"] == 280


def test_the_best_checkpoint_of_a_v1_run_is_rescored(tmp_path):
    copy = shutil.copytree(Path(__file__).parents[2] / "stored_runs/v1/noisy_a3c", tmp_path / "run")
    run = resume(copy, {"train.total_steps": 168, "eval.max_episode_steps": 3})
    assert (run.summary["best_step"], run.summary["best_return"]) == (168, 3)  # a tie, under the new cap


def test_stop_at_return_ignores_eval_metric(tmp_path):
    run = train(tmp_path, {"eval.metric": "mean_even", "train.stop_at_return": 1.5})
    assert run.summary["steps"] == run.evals.query("mean_return >= 1.5")["step"].iloc[0] < 240


def test_ranking_prefers_the_later_tie_and_skips_missing_values():
    ranking = Ranking(EvalSettings(metric="cost", goal="min"))
    ranking.best = {"mean_return": -100.0}
    rows = [{}, {"cost": 2.0}, {"cost": 3.0}, {"cost": math.nan}, {"cost": 2.0}, {"cost": 1.0}]
    assert list(map(ranking.update_best_metrics, rows)) == [False, True, False, False, True, True]
