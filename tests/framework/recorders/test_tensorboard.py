"""The event files are read back with TensorBoard's own reader."""

import configparser
import math
import signal
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_runs import WALK_SETTINGS, load_checkpoint_part, resume, train

from noisyrl import UsageError
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.data import Episode
from noisyrl.framework.recorders import tensorboard
from noisyrl.framework.training.events import EpisodesEnded, Evaluated, Measured, Tick

pytestmark = pytest.mark.usefixtures("no_curves")

RECORDED = WALK_SETTINGS | {"recorders": ["tensorboard", "hooked"]}


def read_events(run):
    return EventAccumulator(str(Path(run, "tensorboard")), {"scalars": 0}, purge_orphaned_data=False).Reload()


def read_curves(run):
    events = read_events(run)
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def drop_timing_curves(curves):
    return {tag: points for tag, points in curves.items() if "second" not in tag}


def read_configs(run):
    return [
        yaml.safe_load(event.tensor_proto.string_val[0]) for event in read_events(run).Tensors("config/text_summary")
    ]


def test_event_files_contain_every_csv_column_and_the_config(tmp_path):
    overrides = {"env.id": "FrozenLake-v1", "env.info_keys": ["prob"], "recorders": ["tensorboard"]}
    run = train(tmp_path, overrides)
    curves = read_curves(run)
    assert {"evals/mean_prob", "episodes/prob", "metrics/loss"} < curves.keys()
    for name, table in {"evals": run.evals, "metrics": run.metrics}.items():
        for column in table.columns.drop("step"):
            expected = table[["step", column]].dropna()
            np.testing.assert_allclose(curves[f"{name}/{column}"], expected, rtol=1e-4, atol=1e-3)
    by_step = run.episodes.groupby("step")
    for column in ("return", "length", "prob"):
        np.testing.assert_allclose(curves[f"episodes/{column}"], list(by_step[column].mean().items()), rtol=1e-5)
    assert read_configs(run) == [yaml.safe_load((run.path / "config.yaml").read_text())]


def test_episodes_are_averaged_into_a_bounded_number_of_points(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "MAX_EPISODE_POINTS", 4)
    config = load_config("dqn", {"train.total_steps": 1000})
    recorder = tensorboard.TensorBoardRecorder(config, tmp_path)
    for step in range(1, 1001):
        recorder.record(EpisodesEnded(step, [Episode(step, step, 1, 0, {"won": 1.0 if step > 900 else math.nan})]))
        if step == 600:
            recorder = tensorboard.TensorBoardRecorder(config, tmp_path, recorder.state_dict())
    recorder.record(Measured(1000, 0, 1.0, {}))
    recorder.record(Tick(1000))
    curves = read_curves(tmp_path)
    assert curves["episodes/return"] == [(1, 1), (251, 126.5), (501, 376.5), (751, 626.5), (1000, 876)]
    assert curves["episodes/won"] == [(1000, 1)]


def expect_interrupt(hooks, step, signal_count):
    """One SIGINT saves a checkpoint. A second one stops immediately."""

    def hook(event):
        if isinstance(event, Evaluated) and event.step == step:
            for _ in range(signal_count):
                signal.raise_signal(signal.SIGINT)

    hooks["event"] = hook
    return pytest.raises(KeyboardInterrupt)


def test_a_resumed_run_has_the_points_of_an_uninterrupted_one(tmp_path, hooks):
    expected_run, interrupted_run = train(tmp_path / "expected", RECORDED), tmp_path / "interrupted"
    with expect_interrupt(hooks, 160, signal_count=2):
        train(interrupted_run, RECORDED)
    with expect_interrupt(hooks, 80, signal_count=1):
        resume(interrupted_run)
    with expect_interrupt(hooks, 160, signal_count=2):
        resume(interrupted_run)
    assert (
        load_checkpoint_part(interrupted_run)["step"],
        read_curves(interrupted_run)["evals/mean_return"][-1][0],
    ) == (80, 160)
    hooks.clear()
    with min(interrupted_run.glob("tensorboard/*")).open("ab") as file:
        file.write(b"half a record")
    resume(interrupted_run)
    assert drop_timing_curves(read_curves(interrupted_run)) == drop_timing_curves(read_curves(expected_run))
    assert len(read_configs(interrupted_run)) == 1
    resume(interrupted_run, {"train.total_steps": 320})
    assert [step for step, _ in read_curves(interrupted_run)["evals/mean_return"]] == [80, 160, 240, 320]
    assert [config["train"]["total_steps"] for config in read_configs(interrupted_run)] == [240, 320]


def test_the_recorder_can_be_disabled_and_enabled_between_sessions(tmp_path, hooks):
    run = train(tmp_path, RECORDED | {"train.total_steps": 80})
    resume(run, {"train.total_steps": 160, "recorders": []})
    enabling_overrides = {"train.total_steps": 320, "recorders": RECORDED["recorders"]}
    with expect_interrupt(hooks, 240, signal_count=2):
        resume(run, enabling_overrides)
    hooks.clear()
    resume(run, enabling_overrides)
    assert [step for step, _ in read_curves(run)["evals/mean_return"]] == [80, 240, 320]


def test_the_entry_point_exists_and_a_missing_extra_names_its_install_command(monkeypatch):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[3] / "setup.cfg")
    assert f"recorder.tensorboard = {tensorboard.__name__}" in setup["options.entry_points"]["noisyrl.plugins"]
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.delitem(sys.modules, tensorboard.__name__)
    with pytest.raises(UsageError, match=r"pip install 'noisyrl\[tensorboard\]'"):
        import_module(tensorboard.__name__)
