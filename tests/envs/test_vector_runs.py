"""Whole runs on vector environments."""

import imageio.v3 as imageio
import pytest
import tiny_runs
from vector_toys import Clocks, make_async, make_six_clocks, make_sync

import noisyrl
from noisyrl import UsageError
from noisyrl.framework.machine import count_cores, count_run_cores
from noisyrl.framework.processes.jobs import Job
from noisyrl.framework.processes.pool import ProcessPool

SETTINGS = {"env.id": "vector_toys:Clocks", "env.info_keys": ["time"], "train.schedule_steps": 240}


@pytest.mark.parametrize("algorithm", ["noisy_dqn", "noisy_a3c"])
def test_resumed_run_is_exact_and_its_episodes_are_whole(algorithm, tmp_path):
    whole = tiny_runs.train(tmp_path / "whole", SETTINGS, algorithm)
    part = tiny_runs.train(tmp_path / "part", SETTINGS | {"train.total_steps": 160}, algorithm)
    tiny_runs.assert_same_run(whole, tiny_runs.resume(part, {"train.total_steps": 240}))
    episodes = whole.episodes
    assert (episodes["return"] == episodes["length"] * (episodes["length"] + 1) / 2).all()
    assert (episodes["time"] == episodes["length"]).all()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_resume_reports_episodes_that_restart(tmp_path, caplog):
    run = tiny_runs.train(tmp_path, {"train.total_steps": 80}, env=make_async)
    tiny_runs.resume(run, {"train.total_steps": 120})
    assert "2 of 2 environments cannot be restored, so their episodes restart." in caplog.text


def test_fixed_size_must_equal_num_envs(tmp_path):
    with pytest.raises(UsageError, match=r"fixed size of 6, but 2 .* Set env\.num_envs=6"):
        tiny_runs.train(tmp_path / "rejected", env=make_six_clocks)
    assert not (tmp_path / "rejected").exists()
    assert len(tiny_runs.train(tmp_path / "run", {"env.num_envs": 6}, env=make_six_clocks).evals) > 1


@pytest.mark.parametrize(
    ("creator", "mode", "has_final_frame"),
    [(Clocks, "NextStep", 1), (make_sync, "NextStep", 1), (Clocks, "SameStep", 0)],
)
def test_video_shows_each_state_of_the_evaluated_episodes(creator, mode, has_final_frame, tmp_path):
    run = tiny_runs.train(tmp_path / "run", {"train.total_steps": 8, "env.kwargs.mode": mode}, env=creator)
    clip = noisyrl.record(run, tmp_path / "clip.mp4", 6, progress=False)
    assert sorted(clip.lengths) == sorted(noisyrl.evaluate(run, 6).lengths)
    times = [round(frame.mean() / 40) for frame in imageio.imiter(clip.path)]
    assert times == [time for length in clip.lengths for time in range(length + has_final_frame)]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_parallel_jobs_divide_the_cores():
    for job_count in (1, 2):
        with ProcessPool(job_count) as pool:
            pool.submit(Job(0, count_run_cores))
            assert [result.value for result in pool.iterate_results()] == [max(1, count_cores() // job_count)]
