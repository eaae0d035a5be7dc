"""Environment variables and literal secrets in kwargs."""

import pickle
import shutil
import traceback

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from tiny_runs import make_settings, read_files, resume, train

import noisyrl
from noisyrl import RunError, UsageError
from noisyrl.framework.config import references
from noisyrl.framework.config.kwargs import decode_kwargs
from noisyrl.framework.config.resolve import load_config, to_yaml
from noisyrl.framework.experiments.remote import serialise_user_code

pytestmark = pytest.mark.usefixtures("no_curves")

SECRET = "xq7-Zk2w9"
REMOTE = {"env.id": "Remote-v0", "train.total_steps": 16}


@pytest.fixture(autouse=True)
def clear_secret_cache(monkeypatch):
    """Returns a function that clears this process's cached secrets."""

    def clear():
        monkeypatch.setattr(references, "_values_by_reference", {})
        monkeypatch.setattr(references, "_references_by_text", {})

    clear()
    return clear


@pytest.fixture(autouse=True)
def received_tokens():
    tokens = []

    def connect(token, host="lab"):
        tokens.append(token)
        if host != "lab":
            raise {"offline": ConnectionError, "typo": ValueError}[host](f"{host} rejected {token}")
        return CartPoleEnv()

    gym.register("Remote-v0", lambda **kwargs: connect(**kwargs), max_episode_steps=10)
    yield tokens
    del gym.registry["Remote-v0"]


def find_leaks(directory):
    return [str(path) for path, content in read_files(directory).items() if SECRET.encode() in bytes(path) + content]


def test_variable_is_stored_by_name_and_read_at_env_creation(tmp_path, monkeypatch, received_tokens):
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    run = train(tmp_path, REMOTE | {"env.kwargs.token": "Bearer ${oc.env:LAB_TOKEN}"})
    assert set(received_tokens) == {f"Bearer {SECRET}"}
    assert "token: Bearer ${oc.env:LAB_TOKEN}\n" in (tmp_path / "config.yaml").read_text()
    assert find_leaks(tmp_path) == []
    monkeypatch.setenv("LAB_TOKEN", "rotated")
    assert resume(run, {"train.total_steps": 32}).summary["steps"] == 32
    assert received_tokens[-1] == "Bearer rotated"
    monkeypatch.delenv("LAB_TOKEN")
    assert noisyrl.load(run).config.env.kwargs == {"token": "Bearer ${oc.env:LAB_TOKEN}"}
    with pytest.raises(UsageError, match=r"env\.kwargs\.token reads the environment variable LAB_TOKEN"):
        noisyrl.evaluate(run, 1)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"password": SECRET},
        {"auth": {"apiKey": SECRET}},
        {"credentials": ("me", SECRET)},
        {"url": f"postgres://me:{SECRET}@lab/db"},
        {"url": f"https://lab/rig?mode=1&access_token={SECRET}"},
        {"password": 90817263},
    ],
    ids=str,
)
def test_literal_secret_reaches_constructors_but_not_the_config(kwargs, clear_secret_cache):
    config = load_config("dqn", {"env.kwargs": kwargs, "env.wrappers": [{"name": "a:B", "kwargs": kwargs}]})
    assert SECRET not in to_yaml(config) and "90817263" not in to_yaml(config)
    clear_secret_cache()
    env_kwargs, (wrapper,) = decode_kwargs(config.env.kwargs, [vars(config.env.wrappers[0])])
    assert env_kwargs == wrapper["kwargs"] == kwargs


def test_non_secret_values_are_not_replaced():
    kwargs = {"max_tokens": 4096, "eos_token": "</s>", "token": 2, "use_password": True, "token_file": "a.txt"}
    assert load_config("dqn", {"env.kwargs": kwargs}).env.kwargs == kwargs


def test_literal_secret_is_stored_per_user(tmp_path, received_tokens, clear_secret_cache, switch_user):
    run = train(tmp_path, REMOTE | {"env.kwargs.token": SECRET})
    clear_secret_cache()
    noisyrl.report(resume(run, {"train.total_steps": 32}), clips=0)
    assert set(received_tokens) == {SECRET}
    assert find_leaks(tmp_path) == []
    clear_secret_cache()
    switch_user()
    with pytest.raises(UsageError, match=r"env\.kwargs\.token is a secret.*Pass it again"):
        noisyrl.evaluate(run, 1, trust=True)
    noisyrl.evaluate(run, 1, overrides={"env.kwargs.token": "replacement"}, trust=True)
    assert received_tokens[-1] == "replacement"


def test_legacy_run_with_literal_secret_loads_without_leaking_it(tmp_path, received_tokens):
    run = train(tmp_path, REMOTE | {"env.kwargs.token": SECRET})
    config = tmp_path / "config.yaml"
    config.write_text(references.REFERENCE.sub(SECRET, config.read_text()))
    noisyrl.report(run, clips=0)
    assert find_leaks(tmp_path) == ["config.yaml"]
    resume(run, {"train.total_steps": 32})
    assert set(received_tokens) == {SECRET}
    assert find_leaks(tmp_path) == []


def test_comparison_leaks_no_swept_secret(tmp_path, caplog):
    sweep = {"env.kwargs.token": [SECRET, f"{SECRET}-2"]}
    overrides = make_settings("dqn", REMOTE)
    options = {"sweep": sweep, "seeds": 1, "jobs": 1, "progress": False}
    comparison = noisyrl.compare("dqn", overrides=overrides, out=tmp_path / "a", **options)
    assert comparison.runs["task"].nunique() == 2
    with pytest.raises(RunError, match="offline rejected") as failure:
        noisyrl.compare("dqn", overrides=overrides | {"env.kwargs.host": "offline"}, out=tmp_path / "b", **options)
    assert find_leaks(tmp_path) == []
    assert SECRET not in f"{failure.value}{comparison}{caplog.text}"


@pytest.mark.parametrize("token", [SECRET, "${oc.env:LAB_TOKEN}"])
@pytest.mark.parametrize(("host", "error_class"), [("typo", UsageError), ("offline", RunError)])
def test_env_error_is_redacted(tmp_path, monkeypatch, token, host, error_class):
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    with pytest.raises(error_class, match=rf"{host} rejected \$\{{") as failure:
        train(tmp_path, REMOTE | {"env.kwargs": {"token": token, "host": host}})
    assert SECRET not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("value", [f"!{SECRET}", f"*{SECRET}", "0123456"])
def test_syntax_error_does_not_quote_a_secret(tmp_path, value):
    (file := tmp_path / "a.yaml").write_text(f"extends: dqn\nenv.kwargs:\n  password: {value}\n")
    for arguments in ([file], ["dqn", [f"env.kwargs.password={value}"]], ["dqn", [f"env.kwargs.password:{value}"]]):
        with pytest.raises(UsageError, match=r"line 3|env\.kwargs\.password") as failure:
            load_config(*arguments)
        assert value[1:] not in str(failure.value)


def test_untrusted_run_reads_no_variable(tmp_path, monkeypatch, received_tokens):
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    trusted_run = train(tmp_path / "own", REMOTE | {"env.kwargs": {"token": "${oc.env:LAB_TOKEN}", "host": "lab"}})
    config = shutil.copytree(trusted_run, tmp_path / "received") / "config.yaml"
    config.write_text(config.read_text().replace("host: lab", "host: offline"))  # the same variable, sent elsewhere
    received_tokens.clear()
    for open_run in (noisyrl.evaluate, resume, lambda run: noisyrl.train(config, out=tmp_path / "new")):
        with pytest.raises(UsageError, match=r"LAB_TOKEN.*--trust"):
            open_run(config.parent)
    assert received_tokens == []


def test_cluster_payload_contains_resolved_references(monkeypatch, clear_secret_cache, switch_user):
    monkeypatch.setenv("LAB_HOST", "lab")
    config = load_config("dqn", {"env.kwargs": {"token": SECRET, "host": "${oc.env:LAB_HOST}"}})
    *_, values = pickle.loads(serialise_user_code(config))
    monkeypatch.delenv("LAB_HOST")
    clear_secret_cache()
    switch_user()
    references.import_references(values)
    assert decode_kwargs(config.env.kwargs, [])[0] == {"token": SECRET, "host": "lab"}
