"""The sources that `train` accepts, and its dependence on the calling process."""

import importlib

import numpy as np
import pytest
import torch
from tiny_runs import assert_same_run, make_settings, resume, train

import noisyrl
from noisyrl import RunError, UsageError
from noisyrl.algos.dqn import DQN
from noisyrl.framework import registry
from noisyrl.framework.config.resolve import load_config

pytestmark = pytest.mark.usefixtures("no_curves")

SHORT = {"train.total_steps": 80}


def test_a_mapping_is_read_like_a_yaml_file(tmp_path):
    source = {"extends": "dqn", "env": {"id": "CartPole-v1"}} | make_settings("dqn", SHORT)
    run = noisyrl.train(source, out=tmp_path / "mapping", progress=False)
    assert_same_run(train(tmp_path / "name", SHORT, "dqn"), run)
    assert source["extends"] == "dqn"
    assert load_config({"algo": {"name": "ppo", "lr": 0.5}, "env.id": "a"}, ["algo.gamma=0"]).algo.lr == 0.5


def test_a_registered_class_resolves_like_its_name():
    assert load_config(DQN) == load_config("dqn")


def test_an_unregistered_class_trains_and_resumes_in_a_later_process(tmp_path, unload_modules, monkeypatch):
    (tmp_path / "custom.py").write_text(
        "from noisyrl.algos.dqn import DQN\n"
        "class MarkedDQN(DQN):\n"
        "    def loss(self, online, target, batch):\n"
        "        return super().loss(online, target, batch) | {'mark': 7.0}\n"
    )
    monkeypatch.setitem(registry._registered, "algorithm", dict(registry.load_components("algorithm")))
    monkeypatch.syspath_prepend(tmp_path)
    algorithm = importlib.import_module("custom").MarkedDQN
    run = noisyrl.train(algorithm, make_settings("dqn", SHORT), tmp_path / "run", progress=False)
    del registry._registered["algorithm"]["MarkedDQN"]
    unload_modules()
    resume(run, {"train.total_steps": 120})
    assert run.curve("mark")[["step", "value"]].to_numpy().tolist() == [[80, 7], [120, 7]]
    assert run.stored_config().values["plugins"] == [str(tmp_path / "custom.py")]


@pytest.mark.parametrize(("source", "message"), [(3, "instance of int"), (dict, "subclass"), ({}, "algo.name")])
def test_other_source_types_are_rejected(source, message):
    with pytest.raises(UsageError, match=message):
        noisyrl.train(source)


@pytest.mark.parametrize("hidden", [[40_000, 40_000], [65_536] * 50], ids=["wide", "deep"])
def test_a_network_that_exceeds_memory_is_rejected(tmp_path, monkeypatch, hidden):
    monkeypatch.setattr("noisyrl.framework.launch.memory_check.get_memory_bytes", lambda: 16e9)
    with pytest.raises(UsageError, match=rf"Reduce algo\.hidden=\[{hidden[0]}, "):
        train(tmp_path / "run", {"algo.hidden": hidden}, "dqn")
    assert not (tmp_path / "run").exists()


def test_a_failed_allocation_in_training_names_the_sizes(tmp_path, hooks):
    hooks["loss"] = lambda: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RunError, match=r"out of memory.*algo\.batch_size=8"):
        train(tmp_path, {"algo.name": "hooked_dqn"})


@pytest.mark.parametrize("algorithm", ["noisy_dqn", "a3c"])
def test_the_default_dtype_does_not_affect_results(tmp_path, algorithm):
    def use_run(directory):
        run = train(directory, SHORT | {"train.engine": "traced"}, algorithm)
        agent, observations = noisyrl.load(run), np.random.default_rng(0).normal(size=(8, 4))
        actions = [*map(agent.act, observations), *agent.predict(observations)[0]]
        return run, (actions, noisyrl.evaluate(run, 2).returns, {weight.dtype for weight in agent.network.parameters()})

    expected_run, expected = use_run(tmp_path / "float32")
    torch.set_default_dtype(torch.float64)
    try:
        actual_run, actual = use_run(tmp_path / "float64")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual == expected
    assert_same_run(expected_run, actual_run)
