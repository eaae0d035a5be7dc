from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import tensor_toys
import tiny_runs
import toys
from tensor_toys import Counter, Grid

import noisyrl
from noisyrl import UsageError
from noisyrl.envs.factory import GymFactory
from noisyrl.framework.tensor_envs.factory import TensorFactory

pytestmark = pytest.mark.usefixtures("no_curves")

CLIP_REWARD = [{"name": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 0.5}}]
INFO_KEYS = [{"key": "robot.row", "reduce": "mean"}]


def build_factory(env, **overrides):
    return toys.build_blueprint("dqn", env, **overrides)[1]


def make_annotated() -> noisyrl.TensorEnv:
    from tensor_toys import Counter as LocalCounter

    return LocalCounter()


@pytest.mark.parametrize(
    "env",
    [
        Counter,
        "tensor_toys:Counter",
        "noisyrl/CartPole",
        "noisyrl.envs.exploration:Chain",
        partial(Counter, 2),
        lambda: Counter(2),
        lambda: tensor_toys.Counter(2),
        make_annotated,
    ],
)
def test_each_form_of_a_tensor_environment_is_recognised(env):
    assert isinstance(build_factory(env), TensorFactory)


def test_a_user_id_keeps_its_kwargs_and_time_limit(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Count-v0", "tensor_toys:Counter", kwargs={"goal": 9}, max_episode_steps=20)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env = build_factory(spec.id).make_tensor_env()
    assert (env.goal, env.max_episode_steps) == (9, 20)
    env = build_factory(spec.id, env__kwargs={"goal": 5, "max_episode_steps": -1}).make_tensor_env()
    assert (env.goal, env.max_episode_steps) == (5, None)


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        (Counter, {"env__backend": "serial"}),
        (Counter, {"env__wrappers": CLIP_REWARD}),
        (lambda goal: Counter(goal + 1), {"env__index_kwarg": "goal"}),
        (lambda: noisyrl.to_gymnasium(Counter()), {}),
        ("CartPole-v1", {}),
    ],
)
def test_separate_instances_are_gymnasium_environments(env, overrides):
    assert isinstance(build_factory(env, **overrides), GymFactory)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env__backend": "envpool"}, "envpool cannot run a tensor environment"),
        ({"env__backend": "native", "env__wrappers": CLIP_REWARD}, "native cannot apply env.wrappers"),
        ({"env__kwargs": {"colour": 1}}, r"rejected env.kwargs \(colour\)"),
        ({"env__kwargs": {"max_episode_steps": "long"}}, "max_episode_steps of Counter must be a positive integer"),
    ],
)
def test_invalid_settings_are_rejected(overrides, message):
    with pytest.raises(UsageError, match=message):
        build_factory(Counter, **overrides)


def test_constants_that_a_constructor_samples_are_the_same_in_every_instance():
    first, second = (build_factory(Grid, train__seed=seed).make_tensor_env() for seed in (0, 1))
    assert first.rewards.equal(second.rewards)


@pytest.mark.parametrize(
    ("algorithm", "env", "overrides"),
    [
        ("noisy_dqn", Grid, {"env__info_keys": INFO_KEYS}),
        ("ppo", Grid, {"env__info_keys": INFO_KEYS, "env__wrappers": CLIP_REWARD}),
        pytest.param("sac", "noisyrl/Pendulum-v1", {"env__kwargs": {"max_episode_steps": 7}}, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly(algorithm, env, overrides, tmp_path, caplog):
    toys.assert_resumes_exactly(tmp_path, algorithm, env, **overrides)
    assert not [message for message in toys.get_log_messages(caplog) if "restor" in message]


def test_an_agent_of_a_tensor_task_is_scored_on_the_gymnasium_task(tmp_path, cli):
    run = tiny_runs.train(tmp_path / "run", {"env.id": "noisyrl/CartPole-v1"})
    result = cli("eval", run.path, "env.id=CartPole-v1", "--episodes", "3")
    assert result.status == 0, result.err


def test_a_video_shows_the_evaluated_episodes_to_their_final_state(tmp_path, monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    run, positions = toys.train(tmp_path, "dqn", Grid, env__info_keys=["robot.row"]), []

    def render_state(self, state, render=Grid.render):
        positions.append(state["position"].tolist())
        return render(self, state)

    monkeypatch.setattr(Grid, "render", render_state)
    clip, score = noisyrl.record(run.path, tmp_path / "a.mp4", 4), noisyrl.evaluate(run.path, 4)
    final_rows = [positions[index][0] for index in np.cumsum(np.add(clip.lengths, 1)) - 1]
    expected = zip(score.returns, score.info["robot.row"], strict=True)
    assert sorted(zip(clip.returns, final_rows, strict=True)) == sorted(expected)
    with pytest.raises(UsageError, match=r"render\(\) returned no image"):
        noisyrl.record(toys.train(tmp_path / "other", "dqn", Counter).path, tmp_path / "b.mp4")
