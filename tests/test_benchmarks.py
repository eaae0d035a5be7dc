import math
from dataclasses import replace

from noisyrl.framework.config.resolve import load_config


def test_every_row_is_a_valid_config_with_the_described_updates(import_benchmark):
    for work in import_benchmark("workloads").EQUAL_WORK.values():
        algo = load_config(work.algorithm, import_benchmark("ours").build_overrides(work)).algo
        steps = 10 * work.round_steps + (0 if work.is_on_policy else work.starts)
        assert algo.count_planned_updates(steps, work.envs) == 10 * work.updates


def test_laps_report_parameter_and_update_counts(import_benchmark):
    contenders, speed = import_benchmark("contenders"), import_benchmark("speed")
    work = replace(import_benchmark("workloads").EQUAL_WORK["vector"], hidden=(8,), starts=128)
    [entry] = speed.build_entries(work, ["traced"], [])
    assert contenders.measure_interleaved([entry], repeats=2, seconds=0.05) == {"traced": entry}
    assert [lap["seconds"] >= 0.05 for lap in entry.laps] == [True, True]
    assert entry.info["parameters"] == (4 + 1) * 8 + (8 + 1) * 2
    assert speed.find_work_mismatches(work, [entry]) == []

    assert "0.0625 updates per step, not 0.125" in speed.find_work_mismatches(replace(work, updates=2), [entry])[0]
    larger = replace(entry, name="sb3", info={"parameters": 59})
    assert "parameters differ" in speed.find_work_mismatches(work, [entry, larger])[0]


def test_nested_compile_spans_count_once(import_benchmark):
    clock = import_benchmark("jobs").JitClock()
    for span in [(0, 1), (3, 4), (5, 6), (2, 7)]:
        clock.add(*span)
    assert clock.seconds == 6


def test_an_unsolved_run_is_slower_than_any_solved_one(import_benchmark):
    solved, unsolved = [{"solved": True, "seconds": seconds} for seconds in (2, 9)], {"solved": False, "seconds": 1}
    assert import_benchmark("solve").compute_median_seconds([*solved, unsolved]) == 9
    assert import_benchmark("solve").compute_median_seconds([solved[0], unsolved, unsolved]) == math.inf


def test_the_ratio_is_to_the_fastest_peer_and_a_later_run_replaces_an_earlier(import_benchmark, capsys):
    times = [("sb3", 30), ("sbx", 1), ("sbx", 12), ("noisyrl", 3)]
    run = {"env": "cartpole", "setup": "", "seed": 100, "solved": True}
    import_benchmark("solve").print_table(
        [run | {"library": library, "seconds": seconds} for library, seconds in times]
    )
    assert "| noisyrl |  | 1 of 1 | 3.00 | 4.0x |" in capsys.readouterr().out
