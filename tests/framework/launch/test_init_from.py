import numpy as np
import pytest
from tiny_runs import WALK_SETTINGS, load_checkpoint_part, read_files, train, train_with_early_best

from noisyrl import UsageError

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture
def source(tmp_path):
    return train_with_early_best(tmp_path / "source")


def train_from(source, overrides, algorithm="noisy_dqn"):
    common = WALK_SETTINGS | {"train.init_from": source, "train.total_steps": 40, "train.seed": 1}
    return train(source.path.with_name("new"), common | overrides, algorithm)


def load_head_weights(run, checkpoint):
    return {
        name: array
        for name, array in load_checkpoint_part(run, checkpoint)["network"].items()
        if name.startswith("head")
    }


@pytest.mark.parametrize("checkpoint", ["best", "last"])
def test_a_new_run_starts_from_the_weights_and_an_empty_replay(source, checkpoint):
    before = read_files(source)
    run = train_from(source, {"train.init_checkpoint": checkpoint})
    assert (run.summary["steps"], run.summary["updates"]) == (40, 0)
    np.testing.assert_equal(load_head_weights(run, "last"), load_head_weights(source, checkpoint))
    with pytest.raises(AssertionError):
        np.testing.assert_equal(load_head_weights(source, "best"), load_head_weights(source, "last"))
    assert load_checkpoint_part(run, "last", "replay")["storage"]["steps"] == 40
    assert read_files(source) == before


def test_init_replay_starts_learning_immediately(source):
    run = train_from(source, {"train.init_replay": True, "algo.buffer_size": 500})
    assert run.summary["updates"] == 40 // 8
    old, new = (
        load_checkpoint_part(item, "last", "replay")["storage"]["transition_fields"]["reward"][0]
        for item in (source, run)
    )
    assert len(new) == 100 + 40
    assert set(old) < set(new)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algo.hidden": [9]}, "do not fit this network"),
        ({"env.id": "CartPole-v1"}, "does not match the stored weights"),
        ({"train.init_from": "nowhere"}, "train.init_from: .*nowhere is not a run"),
    ],
)
def test_an_incompatible_source_is_rejected_before_the_run_directory_exists(source, overrides, message):
    with pytest.raises(UsageError, match=message):
        train_from(source, overrides)
    assert not source.path.with_name("new").exists()


def test_init_replay_requires_a_stored_replay(tmp_path, monkeypatch):
    monkeypatch.setattr("noisyrl.framework.launch.saver.SMALL_REPLAY_BYTES", 100)
    for algorithm, message in [("noisy_dqn", "kept no replay"), ("a3c", "a3c has no replay")]:
        with pytest.raises(UsageError, match=message):
            source = train(tmp_path / algorithm, WALK_SETTINGS | {"checkpoint.keep_replay": False}, algorithm)
            train_from(source, {"train.init_replay": True}, algorithm)
