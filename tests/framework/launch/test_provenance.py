import shutil
import signal
import sys
from functools import partial
from types import ModuleType

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from tiny_runs import WALK_SETTINGS, resume, train

import noisyrl
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.runs.code import compute_code_hashes, find_code_sources
from noisyrl.framework.runs.entries import read_entries
from noisyrl.framework.training.events import Tick

pytestmark = pytest.mark.usefixtures("no_curves")
HOOKED = WALK_SETTINGS | {"recorders": ["hooked"], "algo.lr": 0.01}
ENV_SOURCE = "from gymnasium.envs.classic_control import CartPoleEnv\nimport rules\nclass Pole(CartPoleEnv): pass\n"


def read_agent_names(*runs):
    return [entry.agent for entry in read_entries(*runs)]


def run_until_interrupted(hooks, step, function, *arguments):
    def interrupt(event):
        if isinstance(event, Tick) and event.step >= step:
            signal.raise_signal(signal.SIGINT)

    hooks["event"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        function(*arguments)
    hooks.clear()


def test_only_a_resume_that_affects_the_result_counts_as_a_different_agent(tmp_path, hooks):
    train(tmp_path / "a", HOOKED)
    run_until_interrupted(hooks, 80, train, tmp_path / "b", HOOKED | {"train.seed": 1})
    resume(tmp_path / "b", {"checkpoint.every_seconds": 7, "recorders": [], "algo.lr": 0.01})
    run_until_interrupted(hooks, 80, train, tmp_path / "c", HOOKED | {"train.seed": 2, "algo.lr": 0.5})
    run_until_interrupted(hooks, 160, resume, tmp_path / "c", {"algo.lr": 0.01})
    expected = ["noisy_dqn", "noisy_dqn", "noisy_dqn before_step_80.algo.lr=0.5"]
    assert read_agent_names(tmp_path) == expected
    assert resume(tmp_path / "c").summary["changes"] == [{"step": 80, "was": {"algo.lr": 0.5}}]
    assert read_agent_names(tmp_path) == expected


def test_an_edit_of_the_stored_config_is_a_change(tmp_path, hooks):
    run_until_interrupted(hooks, 80, train, tmp_path / "a", HOOKED)
    config = tmp_path / "a/config.yaml"
    config.write_text(config.read_text().replace(" lr: 0.01", " lr: 0.02"))
    assert resume(tmp_path / "a").summary["changes"] == [{"step": 80, "was": {"algo.lr": 0.01}}]


@pytest.mark.parametrize(("end", "changes"), [(160, []), (120, [{"step": 120, "was": {"train.total_steps": 120}}])])
def test_an_extension_is_a_change_if_finishing_added_an_evaluation(tmp_path, end, changes):
    run = resume(train(tmp_path / "a", {"train.total_steps": end}), {"train.total_steps": 240})
    assert run.summary["changes"] == changes


def test_a_module_imported_by_the_environment_is_hashed(tmp_path, unload_modules, caplog):
    (tmp_path / "world.py").write_text(ENV_SOURCE)
    (tmp_path / "rules.py").write_text("REWARD = 1")
    env_overrides = {"env.id": f"{tmp_path}/world.py:Pole", "train.total_steps": 80}
    first = train(tmp_path / "a", env_overrides)
    digest = first.summary["code_hashes"]["rules"][:12]
    (tmp_path / "rules.py").write_text("REWARD = 20")
    second = train(tmp_path / "b", env_overrides | {"train.seed": 1})
    assert read_entries(first, second)[0].task == f"world:Pole rules.py={digest}"
    resume(first, {"train.total_steps": 160})
    assert first.summary["changes"] == [{"step": 80, "was": {"code.rules": digest}}]
    assert "The code of rules.py has changed" in caplog.text


def test_environment_sources_exclude_other_plugins(tmp_path, unload_modules):
    (tmp_path / "world.py").write_text(f"{ENV_SOURCE}from noisyrl.algos.dqn import DQN\nclass Custom(DQN): pass\n")
    (tmp_path / "rules.py").touch()
    (tmp_path / "extra.py").write_text("import world\nfrom gymnasium import Wrapper\nclass Custom(Wrapper): pass\n")
    env_overrides = {"env.id": f"{tmp_path}/world.py:Pole"}
    wrapped = {"plugins": [f"{tmp_path}/{name}.py" for name in ("rules", "world", "extra")]}
    for overrides in ({}, wrapped | {"env.wrappers": [{"name": "extra:Custom"}]}):
        assert find_code_sources(load_config("dqn", env_overrides | overrides)).of_env == [
            "rules",
            "world",
            "script_env",
        ]


def test_an_environment_instance_is_rejected_by_every_entry_point(tmp_path):
    run, env = train(tmp_path / "a", {"train.total_steps": 16}), gym.make("CartPole-v1")
    for call in (
        partial(noisyrl.train, "dqn", out=tmp_path / "b"),
        partial(noisyrl.resume, run, {"train.total_steps": 32}),
        partial(noisyrl.evaluate, run),
        partial(noisyrl.record, run, tmp_path / "a.gif"),
    ):
        with pytest.raises(noisyrl.UsageError, match="function or class that makes the environment"):
            call(env=env)
    with pytest.raises(noisyrl.UsageError, match=r"\(observation, info\) pair"):
        noisyrl.load(run).act(env.reset())


def test_resume_works_after_the_init_from_run_is_deleted(tmp_path):
    short = {"train.total_steps": 80}
    run = train(tmp_path / "b", short | {"train.init_from": str(train(tmp_path / "a", short).path)})
    hashes = run.summary["code_hashes"]
    shutil.rmtree(tmp_path / "a")
    resume(run, {"train.total_steps": 160})
    assert (list(hashes), run.summary["code_hashes"], run.summary["changes"]) == (["init_from"], hashes, [])


class EnvCreator:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self):
        return gym.make("CartPole-v1", max_episode_steps=self.limit)


@pytest.mark.parametrize(
    "make_creator",
    [
        lambda limit: lambda: gym.make("CartPole-v1", max_episode_steps=limit),
        lambda limit: partial(gym.make, "CartPole-v1", max_episode_steps=limit),
        lambda limit: EnvCreator(limit).__call__,
        EnvCreator,
    ],
)
def test_values_captured_by_a_callable_affect_its_hash(make_creator):
    first, same, other = (compute_code_hashes(load_config("dqn"), make_creator(limit)) for limit in (10, 10, 20))
    assert first == same != other


def test_a_script_hash_depends_on_edits_but_not_on_runtime_state(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := ModuleType("notebook"))
    cell = """import gymnasium as gym
LIMIT, made = 10, []
made.append(made)
def make():
    made.append(1)
    return gym.make("CartPole-v1", max_episode_steps=LIMIT)
"""
    exec(cell, vars(notebook))
    for seed, notebook.LIMIT in enumerate([10, 10, 20]):
        train(tmp_path / str(seed), {"train.seed": seed, "train.total_steps": 16}, env=notebook.make)
    first, same, other = (entry.task for entry in read_entries(tmp_path))
    assert first == same != other


@pytest.mark.parametrize(
    "arguments",
    [
        "Pole, max_episode_steps=3",
        "Pole, kwargs={'sutton_barto_reward': True}",
        "partial(Pole, sutton_barto_reward=True)",
    ],
)
def test_registration_arguments_affect_the_script_hash(arguments, monkeypatch):
    def compute_hashes(arguments):
        monkeypatch.setitem(sys.modules, "notebook", notebook := ModuleType("notebook"))
        vars(notebook).update(gym=gym, partial=partial, CartPoleEnv=CartPoleEnv)
        exec(f"class Pole(CartPoleEnv): pass\ngym.register('Pole-v0', {arguments})", vars(notebook))
        try:
            return compute_code_hashes(load_config("dqn", {"env.id": "Pole-v0"}))["script_env"]
        finally:
            del gym.registry["Pole-v0"]

    assert compute_hashes("Pole") == compute_hashes("Pole") != compute_hashes(arguments)


def test_an_extension_is_a_change_if_finishing_truncated_a_rollout(tmp_path):
    first = train(tmp_path / "a", {"train.total_steps": 100, "eval.every_steps": 100})
    assert resume(first, {"train.total_steps": 200}).summary["changes"] == [
        {"step": 100, "was": {"train.total_steps": 100}}
    ]
