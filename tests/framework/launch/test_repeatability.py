import random

import numpy as np
import pytest
import torch
from tiny_runs import assert_same_run, have_same_weights, load_checkpoint_part, train

import noisyrl

pytestmark = [pytest.mark.usefixtures("no_curves"), pytest.mark.parametrize("algorithm", ["noisy_dqn", "noisy_a3c"])]


def test_the_seed_alone_determines_the_run(tmp_path, algorithm):
    runs = []
    for index, seed in enumerate([1, 1, 2]):
        random.seed(index), np.random.seed(index), torch.manual_seed(index)  # noqa: NPY002
        runs.append(train(tmp_path / str(index), {"train.seed": seed, "train.engine": "traced"}, algorithm))
        assert random.random() == random.Random(index).random()  # the caller's RNG state is unchanged
    assert_same_run(runs[0], runs[1])
    assert not have_same_weights(load_checkpoint_part(runs[0]), load_checkpoint_part(runs[2]))
    assert not runs[0].episodes.equals(runs[2].episodes)


def test_evaluation_does_not_change_training(tmp_path, algorithm):
    with_eval = train(tmp_path / "on", {"eval.every_steps": 24, "eval.noise": True}, algorithm)
    without_eval = train(tmp_path / "off", {"eval.episodes": 0}, algorithm)
    assert (len(with_eval.evals), len(without_eval.evals)) == (10, 0)
    assert_same_run(with_eval, without_eval, checkpoints=["last"], tables=["episodes", "metrics"])


def test_the_stored_config_reproduces_the_run(tmp_path, algorithm):
    wrapper = {"name": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 9}}
    first = train(tmp_path / "a", {"train.seed": 4, "env.wrappers": [wrapper]}, algorithm)
    second = noisyrl.train(first.path / "config.yaml", out=tmp_path / "b", progress=False)
    assert first.episodes["length"].max() == 9
    assert_same_run(first, second)
    assert (first.path / "config.yaml").read_text() == (second.path / "config.yaml").read_text()
