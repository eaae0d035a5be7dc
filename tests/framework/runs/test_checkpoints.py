import errno
import itertools
import json
import os
import pickle
import signal
import zlib

import numpy as np
import pytest
from tiny_runs import WALK_SETTINGS, assert_same_run, load_checkpoint_part, read_files, resume, train

import noisyrl
from noisyrl import RunError, UsageError
from noisyrl.framework.runs.checkpoints import FORMAT_VERSION, Checkpoints

pytestmark = pytest.mark.usefixtures("no_curves")

FREQUENT_SAVES = WALK_SETTINGS | {"recorders": ["hooked"], "checkpoint.every_seconds": 0, "train.total_steps": 96}


def edit_manifest(run, name, change):
    file = run / "checkpoints" / f"{name}.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))


def get_part_file(run, part):
    manifest = run / "checkpoints/last.json"
    return (
        manifest if part == "manifest" else manifest.with_name(json.loads(manifest.read_text())["parts"][part]["file"])
    )


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_tree_round_trips_exactly(tmp_path):
    tree = {
        "arrays": [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array(True), np.zeros((0, 2), np.float32)],
        "plain": {"huge": 2**127 + 1, "third": 1 / 3, "nothing": None, "text": "é"},
    }
    Checkpoints(tmp_path).save("last", 1, {"weights": tree})
    loaded = load_checkpoint_part(tmp_path)
    np.testing.assert_equal(loaded, tree)
    assert [(a.dtype, a.shape) for a in loaded["arrays"]] == [(a.dtype, a.shape) for a in tree["arrays"]]


def test_finished_run_keeps_only_best_and_last(tmp_path, hooks):
    train(tmp_path, FREQUENT_SAVES)
    names = [file.name for file in (tmp_path / "checkpoints").iterdir()]
    assert sorted(name.rpartition(".")[2] for name in names) == ["json"] * 2 + ["safetensors"] * 4
    assert {name[:4] for name in names} == {"best", "last"}


@pytest.mark.parametrize(
    ("part", "corrupt"),
    [
        ("weights", flip_last_byte),
        ("training", lambda file: file.write_bytes(file.read_bytes()[:100])),
        ("replay", lambda file: file.unlink()),
        ("manifest", lambda file: file.write_bytes(b"")),
    ],
)
def test_corrupt_checkpoint_falls_back_to_previous(tmp_path, hooks, caplog, part, corrupt):
    uninterrupted, interrupted = train(tmp_path / "uninterrupted", FREQUENT_SAVES), tmp_path / "interrupted"

    def force_interrupt(event):
        for _ in range(2 * (event.step == 88)):
            signal.raise_signal(signal.SIGINT)

    hooks["event"] = force_interrupt
    with pytest.raises(KeyboardInterrupt):
        train(interrupted, FREQUENT_SAVES)
    hooks.clear()
    file = get_part_file(interrupted, part)
    corrupt(file)
    assert_same_run(uninterrupted, resume(interrupted))
    assert f"{file} is corrupt" in caplog.text
    assert "'previous', at step 72" in caplog.text


def test_corrupt_last_without_previous_is_rejected_and_best_still_loads(tmp_path):
    flip_last_byte(get_part_file(train(tmp_path).path, "weights"))
    before = read_files(tmp_path)
    for operation in (lambda: resume(tmp_path, {"train.total_steps": 300}), lambda: noisyrl.load(tmp_path, "last")):
        with pytest.raises(UsageError, match=r"weights.*is corrupt"):
            operation()
    assert read_files(tmp_path) == before
    assert noisyrl.load(tmp_path).act(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize("write_count", range(30, 39))  # every write of one save: tables, parts and manifests
def test_full_disk_keeps_the_last_valid_checkpoint(tmp_path, hooks, monkeypatch, write_count):
    uninterrupted, interrupted, calls = (
        train(tmp_path / "uninterrupted", FREQUENT_SAVES),
        tmp_path / "interrupted",
        itertools.count(),
    )

    def sync_until_full(descriptor):
        if next(calls) >= write_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_full)
        with pytest.raises(RunError, match=r"Cannot write .*No space left"):
            train(interrupted, FREQUENT_SAVES)
        with pytest.raises(RunError, match="No space left"):
            resume(interrupted)
    assert load_checkpoint_part(interrupted)["step"] > 0
    assert not list(interrupted.rglob(".partial*"))
    assert_same_run(uninterrupted, resume(interrupted))


def test_newer_format_is_rejected_and_not_modified(tmp_path):
    run = train(tmp_path / "a")
    for name in ("best", "last"):
        edit_manifest(run.path, name, {"format_version": FORMAT_VERSION + 1, "parts": "another layout"})
    before = read_files(run)
    for operation in (
        noisyrl.load,
        noisyrl.evaluate,
        resume,
        lambda run: train(tmp_path / "b", {"train.init_from": run}),
    ):
        with pytest.raises(UsageError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
            operation(run)
    assert read_files(run) == before


def test_pickle_in_weights_file_is_never_unpickled(tmp_path):
    class CreatesMarker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    run, pickled = train(tmp_path / "run"), pickle.dumps(CreatesMarker())
    file = get_part_file(run.path, "weights")
    file.write_bytes(pickled)
    edit_manifest(run.path, "last", {"parts": {"weights": {"file": file.name, "crc32": zlib.crc32(pickled)}}})
    with pytest.raises(UsageError, match="is corrupt"):
        noisyrl.load(run, "last")
    assert not (tmp_path / "marker").exists()


def test_manifest_cannot_name_a_file_outside_its_directory(tmp_path):
    run = train(tmp_path)
    edit_manifest(run.path, "best", {"parts": {"weights": {"file": "../config.yaml", "crc32": 0}}})
    with pytest.raises(UsageError, match="invalid part file name"):
        noisyrl.load(run)
