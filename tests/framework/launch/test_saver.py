import pytest
from tiny_runs import WALK_SETTINGS, train

from noisyrl.framework.runs.checkpoints import Checkpoints


@pytest.mark.parametrize(("save_seconds", "expected_steps"), [(0, [0, 64, 128, 192, 240]), (5, [0, 152, 240])])
def test_checkpoints_follow_the_interval_and_slow_saves_lengthen_it(
    tmp_path, hooks, monkeypatch, no_curves, save_seconds, expected_steps
):
    """The fake clock advances one second per environment step."""
    clock, saved_steps, save = [0], [], Checkpoints.save

    def advance_clock():
        clock[0] += 1

    def save_slowly(self, name, step, *arguments, **options):
        if name == "last":
            clock[0] += save_seconds
            saved_steps.append(step)
        save(self, name, step, *arguments, **options)

    hooks["step"] = advance_clock
    monkeypatch.setattr("noisyrl.framework.launch.saver.perf_counter", lambda: clock[0])
    monkeypatch.setattr(Checkpoints, "save", save_slowly)
    train(tmp_path, WALK_SETTINGS | {"eval.episodes": 0, "checkpoint.every_seconds": 60})
    assert saved_steps == expected_steps
