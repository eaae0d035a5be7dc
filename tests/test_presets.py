from dataclasses import replace

import pytest

import noisyrl
from noisyrl.framework.config.presets import list_presets
from noisyrl.framework.config.resolve import load_config

# The settings that identify an algorithm.
SWITCHES = ("name", "is_noisy", "dueling", "double_q", "distribution")
MAX_STEPS = {"cartpole": 50_000, "acrobot": 120_000, "mountaincar": 120_000, "lunarlander": 300_000}
MAX_STEPS |= {"pendulum": 20_000, "deepsea": 200_000, "minatar": 1_000_000}
COMPONENT_CHANGES = {"minatar/best": {"network": "q"}, "deepsea/hyper_dqn": {"replay": "prioritised"}}
SLOW_PRESETS = ("atari/dqn", "atari/dueling_dqn", "atari/noisy_dueling_dqn", "atari/a3c", "atari/btr")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_PRESETS)) for name in list_presets()]
)
def test_preset_matches_its_algorithm_and_step_budget_and_trains(name, tmp_path, no_curves):
    directory, _, algorithm = name.removesuffix("_book").partition("/")
    config = load_config(name)
    defaults = load_config(config.algo.name if algorithm in ("fastest", "best", "pong") else algorithm)
    assert all(getattr(config.algo, switch, None) == getattr(defaults.algo, switch, None) for switch in SWITCHES)
    assert config.components == replace(defaults.components, **COMPONENT_CHANGES.get(name, {}))
    has_replay = hasattr(config.algo, "buffer_size")
    if has_replay or directory != "pendulum":
        assert config.train.total_steps <= MAX_STEPS.get(directory, 10**9) * (1 if has_replay else 5)
    overrides = {"train.total_steps": 256, "train.engine": "eager", "eval.episodes": 1, "eval.max_episode_steps": 20}
    overrides |= {"runtime.workers": 0, "env.num_envs": min(config.env.num_envs, 16)}
    overrides |= {"algo.learning_starts": 192, "algo.buffer_size": 1000} if has_replay else {"algo.rollout_steps": 8}
    overrides |= {"algo.minibatches": 2} if hasattr(config.algo, "minibatches") else {}
    run = noisyrl.train(name, overrides, tmp_path, progress=False)
    assert run.summary["steps"] == 256
    assert run.summary["updates"] >= 2
