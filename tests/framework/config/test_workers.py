import pytest

from noisyrl import UsageError
from noisyrl.framework.config.resolve import load_config, to_yaml


@pytest.mark.parametrize(
    ("algorithm", "gigabytes", "overrides", "workers"),
    [
        ("dqn", 64, [], 7),
        ("dqn", 64, ["train.threads=3"], 5),
        ("a3c", 64, [], 8),  # its driver only applies gradients
        ("dqn", 2, [], 2),
        ("dqn", 64, ["env.num_envs=2", "env.max_instances=6"], 2),
        ("dqn", 64, ["train.threads=8"], 0),
    ],
)
def test_auto_worker_count_respects_cores_memory_and_max_instances(
    monkeypatch, algorithm, gigabytes, overrides, workers
):
    monkeypatch.setattr("noisyrl.framework.config.workers.count_cores", lambda: 8)
    monkeypatch.setattr("noisyrl.framework.config.workers.get_memory_bytes", lambda: gigabytes * 10**9)
    assert f"workers: {workers}\n" in to_yaml(load_config(algorithm, ["runtime.workers=auto", *overrides]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.max_instances=32", "runtime.workers=2"], "need 32 environments, and evaluation at least one more"),
        (["env.max_instances=15", "eval.episodes=0"], "env.num_envs=16"),
        (["env.index_kwarg=port", "env.kwargs.port=3"], "env.kwargs sets port"),
        (["runtime.address=127.0.0.1:1"], "runtime.address would be ignored"),
        (["runtime.workers=auto", "runtime.address=127.0.0.1:1"], "specify a number"),
    ],
)
def test_invalid_worker_settings_are_rejected(overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config("dqn", overrides)
