import json
import logging
import os
import signal
from pathlib import Path

import pytest
from tiny_runs import USER_MODULE_SOURCE, WALK_SETTINGS, make_cli_arguments, train

import noisyrl


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_resume_eval_and_plot(cli):
    trained = cli("train", *make_cli_arguments(), "--out", "a")
    assert (trained.status, trained.out.splitlines()[-1]) == (0, "Run directory: a")
    assert "step 240/240" in trained.err
    assert Path("a/curves.png").read_bytes().startswith(b"\x89PNG")

    assert cli("resume", "a", "train.total_steps=320").out.startswith("320 steps")

    score = noisyrl.evaluate("a", 4, seed=2, checkpoint="last")
    evaluated = cli("eval", "a", "--episodes", 4, "--seed", 2, "--checkpoint", "last")
    assert f"Mean return {score.mean_return:g} over 4 episodes of the last checkpoint" in evaluated.out

    Path("a/curves.png").unlink()
    assert Path(cli("plot", "a").out.strip()).samefile("a/curves.png")
    assert Path(cli("plot", "a", "a", "--out", "both.svg").out.strip()).samefile("both.svg")


def test_eval_json_writes_only_json_to_stdout(cli, hooks, no_curves):
    score = noisyrl.evaluate(train("a", WALK_SETTINGS), 3)

    def write_to_stdout():
        print("from Python")
        os.write(1, b"from native code\n")

    hooks["step"] = write_to_stdout
    result = cli("eval", "a", "--episodes", 3, "--json")
    printed = json.loads(result.out)
    assert [printed[name] for name in ("mean_return", "returns", "lengths")] == [
        *(score.mean_return, score.returns, score.lengths)
    ]
    assert "from Python" in result.err
    assert "from native code" in result.err


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("train dqn algo.lrr=0.1", "algo.lrr"),
        ("train cartpole/nothing", "cartpole/nothing"),
        ("train missing.yaml", "missing.yaml"),
        ("train dqm", "dqm"),
        ("train dqn env.id=CartPol-v1", "CartPol-v1"),
        ("train dqn algo.gamma=1.5", "algo.gamma"),
        ("train dqn algo.lr=.nan", "algo.lr"),
        ("train a3c algo.buffer_size=100", "algo.buffer_size"),
        ("train noisy_dqn algo.epsilon_end=0.1", "algo.epsilon_end"),
        ("train dqn env.id=Pendulum-v1", "action space of Pendulum-v1"),
        ("train dqn env.kwargs.colour=red", "colour"),
        ("train dqn algo.buffer_size=1e13", "GB"),
        ("train dqn train.device=gpu", "train.device"),
        ("train dqn plugins=missing.py", "missing.py"),
        ("train dqn recorders=[missing]", "missing"),
        ("train dqn components.policy=missing", "missing"),
        ("train dqn train.seed 3", "train.seed"),
        ("train dqn --seed 3", "--seed"),
        ("train", "SOURCE"),
        ("trian dqn", "trian"),
        ("resume missing", "missing"),
        ("eval missing --json", "missing"),
        ("eval missing --episodes many", "many"),
        ("eval missing --baseline nowhere:rule", "nowhere:rule"),
        ("plot missing", "missing"),
        ("check dqm", "dqm"),
        ("check dqn algo.lrr=1", "algo.lrr"),
        ("check dqn env.id=Acrobot-v1", "Cannot override env.id"),
        ("check dqn --only learn", "Did you mean 'learns'"),
        ("new My-DQN", "lower-case"),
        ("new ../mine", "lower-case"),
        ("new lambda", "is reserved"),
        ("new none", "is reserved"),
        ("new setup", "is reserved"),
        ("new rainbow", "already registered"),
        ("new random", "shadow"),
        ("new torch", "shadow"),
    ],
)
def test_invalid_input_exits_with_status_2_one_error_line_and_no_files(cli, line, expected_text):
    result = cli(*line.split())
    assert (result.status, result.out) == (2, "")
    (message,) = result.err.splitlines()
    assert message.startswith("noisyrl: error: ")
    assert expected_text in message
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("hook", "status"),
    [(lambda: {"reward": float("nan")}, 1), (lambda: signal.raise_signal(signal.SIGINT), 130)],
    ids=["nan", "ctrl-c"],
)
def test_stopped_run_prints_the_resume_command(cli, hooks, hook, status):
    pending = [hook, *[dict] * 20]
    hooks["step"] = lambda: pending.pop()() if pending else None
    result = cli("train", *make_cli_arguments(overrides=WALK_SETTINGS), "--out", "my run")
    assert result.status == status
    assert "To continue: noisyrl resume 'my run'" in result.err


def test_train_and_eval_report_episodes_truncated_at_the_step_cap(cli):
    overrides = WALK_SETTINGS | {"env.kwargs.reward": 1.0, "eval.max_episode_steps": 7, "train.total_steps": 160}
    for result in (
        cli("train", *make_cli_arguments(overrides=overrides), "--out", "run"),
        cli("eval", "run", "--episodes", 2),
    ):
        assert result.err.count("2 of 2 evaluation episodes were ended at the cap of 7 steps") == 1


@pytest.mark.parametrize(("valid_step_count", "expected_warning_count"), [(0, 0), (20, 1)])
def test_failure_logs_a_resume_warning_only_after_step_0(
    cli, hooks, monkeypatch, valid_step_count, expected_warning_count
):
    levels, results = [], iter([None] * valid_step_count)
    monkeypatch.setattr("noisyrl.scripts.cli._StderrHandler.emit", lambda _, record: levels.append(record.levelno))
    hooks["step"] = lambda: next(results, {"reward": float("nan")})
    assert cli("train", *make_cli_arguments(overrides=WALK_SETTINGS), "--out", "run").status == 1
    assert levels.count(logging.WARNING) == expected_warning_count


def test_plot_imports_no_untrusted_code_and_other_commands_require_trust(cli, switch_user, unload_modules):
    Path("untrusted.py").write_text(USER_MODULE_SOURCE)
    train("a", {"env.id": "untrusted:Pole", "env.wrappers": [{"name": "untrusted:Wrap"}], "train.total_steps": 16})
    unload_modules()
    switch_user()
    Path("untrusted.imported").unlink()
    assert cli("plot", "a").status == 0
    assert not Path("untrusted.imported").exists()
    for line in ("eval a --episodes 1", "check a/config.yaml --only resume", "resume a", "train a/config.yaml"):
        assert cli(*line.split()).status == 2
        assert cli(*line.split(), "--trust").status == 0


def test_list_shows_algorithms_and_presets(cli, monkeypatch):
    monkeypatch.setattr("noisyrl.framework.config.presets.list_presets", lambda: dict.fromkeys(["a/x", "a/y", "b/x"]))
    algorithms, presets = cli("list").out.split("Presets:\n")
    assert {"dqn", "noisy_dueling_dqn", "noisy_a3c"} <= set(algorithms.split())
    assert presets == "  a/x  a/y\n  b/x\n"


def test_check_prints_a_line_for_each_check_and_fails_with_status_1(cli, no_curves):
    passed = cli("check", "cartpole/dqn", "--only", "resume,learns")
    learns, resume, *factorised, verdict = passed.out.splitlines()
    assert (passed.status, passed.err, verdict) == (0, "", "dqn passes 4 of 4 checks.")
    assert [line.split()[2] for line in factorised] == ["(factorised)"] * 2
    assert learns.startswith("ok     learns (discrete)    return 1.00 (threshold 0.99) after ")
    assert resume.startswith("ok     resume (discrete)    identical weights")

    failed = cli("check", "dqn", "algo.gamma=0", "train.total_steps=2000", "--only", "learns,resume")
    assert failed.status == 1
    assert [line.split()[:2] for line in failed.out.splitlines()] == [
        *[["FAILED", "learns"], ["ok", "resume"]] * 2,
        ["dqn", "fails"],
    ]
    assert not list(Path().iterdir())
