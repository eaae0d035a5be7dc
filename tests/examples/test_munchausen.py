import math
from pathlib import Path

import pytest
import torch

import noisyrl
from noisyrl.framework import registry
from noisyrl.framework.config.resolve import load_config

MUNCHAUSEN = str(Path(__file__).parents[2] / "examples/munchausen_dqn.py")


def test_munchausen_dqn_trains_on_the_traced_engine(tmp_path, no_curves):
    overrides = {"plugins": [MUNCHAUSEN], "train.total_steps": 1100, "eval.episodes": 1}
    summary = noisyrl.train("munchausen_dqn", overrides, tmp_path, progress=False).summary
    assert (summary["engine"], summary["updates"]) == ("traced", 26)


def test_the_munchausen_target():
    """Two actions, both worth 2: the log-policy is -ln 2, and the soft value is 2 + 0.5 ln 2."""
    settings = load_config("munchausen_dqn", {"plugins": [MUNCHAUSEN], "algo.temperature": 0.5}).algo
    one = torch.ones(1)
    batch = noisyrl.Batch({}, one.long(), reward=one, discount=0.8 * one, next_obs={}, extras={}, progress=one)
    algorithm = registry.find_component("algorithm", "munchausen_dqn")(settings)
    loss = algorithm.loss(lambda _: torch.zeros(1, 2), lambda _: torch.full((1, 2), 2.0), batch)
    assert float(loss) == pytest.approx((1 - 0.9 * 0.5 * math.log(2) + 0.8 * (2 + 0.5 * math.log(2))) ** 2)
