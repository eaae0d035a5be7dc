import pytest
from tiny_runs import WALK_SETTINGS, read_files, train

import noisyrl
from noisyrl import UsageError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), WALK_SETTINGS)


def test_the_seed_determines_the_episodes_and_the_run_is_not_modified(run):
    before = read_files(run)
    score = noisyrl.evaluate(run, 7, seed=1)
    assert len(set(score.returns)) == len(score.lengths) == 7
    assert score == noisyrl.evaluate(run, 7, seed=1)
    assert not set(score.returns) & set(noisyrl.evaluate(run, 7, seed=2).returns)
    assert read_files(run) == before


def test_max_episode_steps_truncates_an_infinite_episode(run):
    score = noisyrl.evaluate(run, 3, overrides={"env.kwargs.reward": 2.0, "eval.max_episode_steps": 15})
    assert (score.returns, score.capped) == ([30.0] * 3, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "at least 1"),
        ({"checkpoint": "first"}, "'best', 'last' or a step"),
        ({"overrides": ["env.id=CartPole-v1"]}, "does not match"),
        ({"overrides": ["algo.activation=tanh"]}, "algo.activation cannot be set"),
        ({"overrides": ["eval.episodes=3"]}, "--episodes"),
        ({"overrides": ["train.seed=3"]}, "--seed"),
    ],
)
def test_invalid_options_are_rejected(run, options, message):
    with pytest.raises(UsageError, match=message):
        noisyrl.evaluate(run, **options)
