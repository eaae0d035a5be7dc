"""Simulates the async runtime's scheduling without Ray."""

import random
from types import SimpleNamespace

import pytest

from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.runtimes.request_scheduler import RequestScheduler


def make_scheduler(overrides):
    config = load_config("dqn", {"runtime.mode": "async", "algo.learning_starts": 0} | overrides)
    replay = SimpleNamespace(is_on_policy=False)
    return config, RequestScheduler(
        SimpleNamespace(config=config, components={"replay": replay}, batch_env_count=config.training_env_count)
    )


def make_result(request, seconds_per_step):
    return SimpleNamespace(
        seconds=request.length * seconds_per_step, fragment=SimpleNamespace(actions=[0] * request.length)
    )


@pytest.mark.parametrize("seed", range(30))
def test_in_any_order_of_arrival_the_lag_is_bounded_and_the_run_ends_at_its_total(seed):
    rng = random.Random(seed)
    workers, max_lag = rng.randint(1, 6), rng.choice([0, 3, 40, 300])
    config, scheduler = make_scheduler(
        {
            "runtime.workers": workers,
            "runtime.max_lag": max_lag,
            "env.num_envs": 4,
            "algo.updates_per_step": rng.choice([0.03, 0.1, 0.25, 1]),
            "train.total_steps": 4 * rng.randint(500, 3000),
        }
    )
    step, in_flight = 0, []
    while step < config.train.total_steps:
        version = config.algo.count_planned_updates(step)
        while len(in_flight) < workers * scheduler.queue_depth and (
            request := scheduler.make_request(step, version, in_flight)
        ):
            in_flight.append(request)
        is_overdue = scheduler.is_overdue(in_flight[0], in_flight, version)
        completed = in_flight.pop(0 if is_overdue else rng.choice([-1, -1, rng.randrange(len(in_flight))]))
        assert version - completed.version <= max_lag
        scheduler.record_result(make_result(completed, rng.choice([1e-4, 1e-2])))
        step += 4 * completed.length
    assert (step, in_flight) == (config.train.total_steps, [])


@pytest.mark.parametrize(("seconds_per_step", "length"), [(0.5, 4), (0.0049, 20), (1e-6, 124)])
def test_a_fragment_takes_a_tenth_of_a_second_within_the_rollout_and_the_lag(seconds_per_step, length):
    """A quarter of 1000 updates is 1000 steps, for two requests of two workers with two environments."""
    overrides = {"runtime.workers": 2, "env.num_envs": 2, "algo.updates_per_step": 0.25, "train.total_steps": 10**6}
    _, scheduler = make_scheduler(overrides)
    scheduler.record_result(make_result(scheduler.make_request(0, 0, []), seconds_per_step))
    assert scheduler.make_request(0, 0, []).length == length
