import math
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys

import noisyrl
from noisyrl import RunError
from noisyrl.framework.seeding import derive_seed


class RandomRewardEnv(toys.Counter):
    """The reward includes a sample from each global generator and from `np_random`."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        global_samples = random.random() + np.random.random() + torch.rand(()).item()  # noqa: NPY002
        return observation, action + global_samples + self.np_random.random(), *rest


def create_evaluator(env, episode_count, algorithm="dqn", **overrides):
    run = toys.build_components(algorithm, env, **overrides)
    tester = run.blueprint.build("tester", run.factory, run.network, episode_count)
    return lambda seed=0: tester.evaluate(derive_seed(seed))


def test_evaluation_is_not_biased_towards_short_episodes():
    lengths = iter([1] * 5 + [1, 20])  # the tester creates the last two environments
    score = create_evaluator(lambda: toys.Counter(next(lengths)), 2)()
    assert sorted(score.lengths) == [1, 20]


@pytest.mark.parametrize("episode_count", [1, 8, 19])
def test_tester_runs_exactly_the_requested_episode_count(episode_count):
    score = create_evaluator(toys.Counter, episode_count)()
    assert (score.returns, score.lengths, score.capped) == ([15] * episode_count, [5] * episode_count, 0)


def test_score_depends_only_on_the_seed():
    evaluate = create_evaluator(RandomRewardEnv, 5, "noisy_dqn", eval__noise=True, env__frame_stack=2)
    first, other, repeated = evaluate(1), evaluate(2), evaluate(1)
    assert first == repeated
    assert len({*first.returns, *other.returns}) == 10


@pytest.mark.parametrize(("setting", "expected_cap"), [(None, 10_000), (7, 7)])
def test_non_terminating_episode_is_truncated_at_the_step_cap(setting, expected_cap):
    score = create_evaluator(partial(toys.Counter, math.inf), 1, eval__max_episode_steps=setting)()
    assert (score.lengths, score.capped) == ([expected_cap], 1)
    assert f"1 of 1 evaluation episodes were ended at the cap of {expected_cap:,} steps" in score.describe_step_cap()


def test_environment_time_limit_is_not_reported_as_a_step_cap():
    score = create_evaluator(lambda: gym.wrappers.TimeLimit(toys.Counter(math.inf), 9), 1)()
    assert (score.lengths, score.step_cap) == ([9], None)


def test_nan_reward_raises_run_error():
    with pytest.raises(RunError, match=r"reward is nan.*evaluation"):
        create_evaluator(partial(toys.Counter, 1, rewards=[math.nan]), 1)()


@pytest.mark.parametrize("algorithm", ["noisy_dueling_dqn", "a3c"])
def test_evaluation_does_not_change_training(algorithm, tmp_path):
    overrides = {"eval__every_steps": 32, "eval__noise": "noisy" in algorithm}
    evaluated = toys.train(tmp_path / "on", algorithm, RandomRewardEnv, **overrides)
    unevaluated = toys.train(tmp_path / "off", algorithm, RandomRewardEnv, eval__episodes=0)
    assert len(evaluated.evals) == 6
    assert evaluated.episodes["return"].tolist() == unevaluated.episodes["return"].tolist()
    assert torch.equal(
        *(toys.flatten_parameters(noisyrl.load(run, "last").network) for run in (evaluated, unevaluated))
    )


def test_best_checkpoint_is_scored_on_held_out_episodes(tmp_path):
    class EpisodeIdRewardEnv(toys.Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.episode, *rest

    run = toys.train(tmp_path, "dqn", partial(EpisodeIdRewardEnv, 1), eval__every_steps=16, eval__episodes=1)
    scores = run.evals.set_index("step")["mean_return"]
    assert run.summary["best_step"] == scores.idxmax()
    assert run.summary["best_return"] not in {*scores, *run.episodes["return"]}
