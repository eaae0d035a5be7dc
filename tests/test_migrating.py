"""The conversions of docs/migrating.md."""

import pytest
from pages import parse_file_name, read_code_blocks

import noisyrl
from noisyrl.framework.config.resolve import load_config


@pytest.fixture
def zoo_config(tmp_path):
    for language, code in read_code_blocks("docs/migrating.md"):
        if language == "yaml":
            (tmp_path / parse_file_name(code)).write_text(code)
    return tmp_path / "zoo_cartpole.yaml"


def test_zoo_config_syncs_the_target_once_per_round(zoo_config):
    config = load_config(zoo_config)
    assert config.round_steps * config.algo.updates_per_step == config.algo.target_sync_updates == 128


@pytest.mark.slow
def test_zoo_config_q_values_do_not_diverge(zoo_config, tmp_path):
    """No return on CartPole exceeds 1 / (1 - 0.99)."""
    overrides = {"train.total_steps": 10_240, "train.schedule_steps": 50_000, "train.engine": "traced"}
    run = noisyrl.train(zoo_config, overrides, tmp_path / "run", progress=False)
    assert 1 < run.metrics["mean_q"].max() < 100
