"""Reported returns are raw and span full episodes, even if wrappers change rewards or terminations."""

import gymnasium as gym
import pytest
import toys

CLIP = {"name": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 1.0}}
LIVES = {"name": "toys:EpisodicLife"}


def make_clipped_env():
    return gym.wrappers.TimeLimit(gym.wrappers.ClipReward(toys.Counter(), max_reward=1.0), 50)


@pytest.mark.parametrize(
    ("env", "wrappers", "rewards", "terminated"),
    [
        (toys.Counter, [CLIP], [1] * 5, [0, 0, 0, 0, 1]),
        (toys.Counter, [LIVES], [1, 2, 3, 4, 5], [0, 1, 0, 1, 1]),
        (toys.Counter, [LIVES, CLIP], [1] * 5, [0, 1, 0, 1, 1]),
        (make_clipped_env, [], [1] * 5, [0, 0, 0, 0, 1]),
    ],
)
def test_wrappers_affect_training_rewards_but_not_reported_returns(env, wrappers, rewards, terminated):
    run = toys.build_components("dqn", env, env__wrappers=wrappers, train__engine="eager")
    fragment = run.collector.collect(10, 0, 0)
    assert (fragment.rewards[:, 0].tolist(), fragment.terminated[:, 0].tolist()) == (rewards * 2, terminated * 2)
    assert [(episode.score, episode.length) for episode in fragment.episodes] == [(15, 5)] * 8
    score = run.blueprint.build("tester", run.factory, run.network, 3).evaluate(run.blueprint.seed("test"))
    assert score.returns == [15] * 3


@pytest.mark.parametrize("reward_scale", [None, 0.01])
def test_all_returns_in_the_run_directory_are_raw(reward_scale, tmp_path):
    wrappers = [LIVES, {"name": "gymnasium.wrappers:NormalizeReward"}]
    run = toys.train(tmp_path, env__wrappers=wrappers, reward_scale=reward_scale, train__engine="eager")
    reported = [*run.episodes["return"], *run.evals["mean_return"], run.summary["best_return"]]
    assert reported == [15] * (36 + 2)
