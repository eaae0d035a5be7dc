"""The MLflow recorder against a local store, and the Weights & Biases one in offline mode."""

import importlib
import signal

import numpy as np
import pytest
from tiny_runs import WALK_SETTINGS, read_files, resume, train

import noisyrl
from noisyrl.errors import UsageError
from noisyrl.framework import registry

pytestmark = pytest.mark.usefixtures("no_curves")


def test_resume_continues_the_mlflow_run_without_duplicate_points(tmp_path, hooks, monkeypatch):
    def stop_without_saving(event):
        if isinstance(event, noisyrl.Evaluated) and event.step == 160:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.chdir(tmp_path)
    hooks["event"], uri = stop_without_saving, f"sqlite:///{tmp_path}/store.db"
    settings = {"recorders": ["mlflow", "hooked"], "recorder_kwargs.mlflow": {"uri": uri, "experiment": "walks"}}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "first", WALK_SETTINGS | settings)
    hooks.clear()
    run = resume(tmp_path / "first")
    client = importlib.import_module("mlflow").MlflowClient(uri)
    (stored,) = client.search_runs([client.get_experiment_by_name("walks").experiment_id])
    assert (stored.info.run_name, stored.info.status, stored.data.params["algo.name"]) == (
        "first",
        "FINISHED",
        "noisy_dqn",
    )
    for table, column in ("evals", "mean_return"), ("metrics", "loss"):
        points = [
            (point.step, point.value) for point in client.get_metric_history(stored.info.run_id, f"{table}/{column}")
        ]
        np.testing.assert_allclose(points, getattr(run, table)[["step", column]].dropna(), rtol=1e-4)


def test_offline_wandb_run_has_the_curves_and_no_secret(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setattr("sys.argv", ["noisyrl", "env.kwargs.password=hunter22"])
    run = train(tmp_path / "run", {"recorders": ["wandb"], "recorder_kwargs.wandb.mode": "offline"})
    importlib.import_module("wandb").teardown()
    content = b"".join(read_files(run.path / "wandb").values())
    assert run.summary["recorder_failures"] == []
    assert [key in content for key in (b"evals/mean_return", b"episodes/return", b"hunter22")] == [True, True, False]


@pytest.mark.parametrize(
    ("key", "message"), [("hooked.uri", "does not fit HookedRecorder: .* 'uri'"), ("hoked.uri", "would be ignored")]
)
def test_invalid_recorder_argument_is_rejected(tmp_path, key, message):
    with pytest.raises(UsageError, match=message):
        train(tmp_path / "run", WALK_SETTINGS | {"recorders": ["hooked"], f"recorder_kwargs.{key}": "x"})
    assert not (tmp_path / "run").exists()


def test_plugin_of_a_stored_run_keeps_a_name_that_is_now_built_in(monkeypatch):
    monkeypatch.setitem(registry._registered, "recorder", dict(registry._registered["recorder"]))
    own = noisyrl.register("recorder", "mlflow")(type("Own", (noisyrl.Recorder,), {}))
    assert registry.find_component("recorder", "mlflow") is own
