import gymnasium as gym
import numpy as np
import pytest
from task_toys import Levels
from tiny_runs import assert_same_run, resume, train

import noisyrl
from noisyrl.errors import UsageError

pytestmark = pytest.mark.usefixtures("no_curves")


def make_vector_levels(num_envs):
    return gym.vector.SyncVectorEnv([Levels] * num_envs)


class Curriculum(noisyrl.Callback):
    def __init__(self):
        self.levels, self.episode_count = [], 0

    def on_metrics(self, run, metrics):
        self.episode_count += len(run.episodes)
        self.levels.append(run.call_env_method("raise_level", by=len(self.levels)))
        run.set_schedule("lr", 1e-3 / len(self.levels))


@noisyrl.register("callback", "longer_pole")
class LongerPole(noisyrl.Callback):
    def on_metrics(self, run, metrics):
        run.set_env_attribute("length", 0.5 + run.step / 100)


class Calling(noisyrl.Callback):
    def __init__(self, function, method="on_start"):
        setattr(self, method, function)


@pytest.mark.parametrize("env", [Levels, make_vector_levels])
def test_curriculum_resumes_exactly(tmp_path, env):
    settings, callbacks = {"train.schedule_steps": 240}, [Curriculum(), Curriculum(), Curriculum()]
    whole = train(tmp_path / "whole", settings, env=env, callbacks=callbacks[:1])
    part = train(tmp_path / "part", settings | {"train.total_steps": 160}, env=env, callbacks=callbacks[1:2])
    with pytest.raises(UsageError, match="had the callbacks Curriculum"):
        resume(part, {"train.total_steps": 240}, env=env)
    resume(part, {"train.total_steps": 240}, env=env, callbacks=callbacks[2:])
    assert_same_run(whole, part, checkpoints=["last"])
    assert vars(callbacks[2]) == {
        "levels": [[n] * 2 for n in (0, 1, 3, 6, 10, 15)],
        "episode_count": len(whole.episodes),
    }
    assert whole.episodes["return"].max() == 70
    assert set(whole.evals["mean_return"]) == {0}


@pytest.mark.parametrize("backend", ["serial", "native"])
def test_registered_callback_changes_a_library_environment_and_resumes_exactly(tmp_path, backend):
    settings = {"callbacks": ["longer_pole"], "train.schedule_steps": 240, "env.backend": backend}
    whole, part = train(tmp_path / "whole", settings), train(tmp_path / "part", settings | {"train.total_steps": 160})
    assert_same_run(whole, resume(part, {"train.total_steps": 240}), checkpoints=["last"])
    assert not whole.metrics["loss"].equals(train(tmp_path / "plain", settings | {"callbacks": []}).metrics["loss"])


def test_callback_reads_the_current_agent_without_changing_the_run_and_can_stop_it(tmp_path):
    values = []

    def stop_at_second_score(run, score):
        values.append(run.agent.q_values([0.5]))
        run.agent.predict([0.5])
        if len(values) == 2:
            run.stop()

    run = train(tmp_path / "stopped", env=Levels, callbacks=[Calling(stop_at_second_score, "on_evaluation")])
    assert run.summary["steps"] == 160
    np.testing.assert_array_equal(values[1], noisyrl.load(run, "last").q_values([0.5]))
    assert_same_run(run, train(tmp_path / "plain", {"train.total_steps": 160, "train.schedule_steps": 240}, env=Levels))


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda run: run.set_env_attribute("lenght", 1), {}, "has an attribute 'lenght'"),
        (lambda run: run.call_env_method("length"), {}, "length is not a method"),
        (lambda run: run.set_env_attribute("length", print), {}, "must be numbers, strings"),
        (lambda run: run.set_env_attribute("length", 1), {"env.id": "noisyrl/CartPole-v1"}, "env.backend=serial"),
        (lambda run: run.set_schedule("gamma", 0.5), {}, "cannot schedule 'gamma'"),
        (lambda run: run.set_schedule("priority_beta", 1), {"components.replay": "prioritised"}, "beta=constant"),
    ],
)
def test_invalid_change_at_the_start_leaves_no_directory(tmp_path, function, settings, message):
    with pytest.raises(UsageError, match=message):
        train(tmp_path / "run", settings, callbacks=[Calling(function)])
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_changes_reach_a_worker_and_its_replacement(tmp_path, ray, mode):
    levels = []

    def change_run(run, metrics):
        if not levels:
            run.set_env_attribute("level", 5)
            run.set_schedule("epsilon", 0)
            run.call_env_method("kill_process_once", str(tmp_path / "killed"))
        levels.append(run.call_env_method("raise_level", 0))

    settings = {"runtime.workers": 1, "runtime.mode": mode, "eval.episodes": 0}
    run = train(tmp_path / "run", settings, "dqn", env=Levels, callbacks=[Calling(change_run, "on_metrics")])
    assert {tuple(level) for level in levels} == {(5, 5)}
    assert run.episodes["return"].iloc[-1] == 35


def test_evaluation_has_its_own_environment(tmp_path):
    wrappers = [{"name": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 3}}]
    settings = {"env.kwargs.level": 1, "eval.env.kwargs.level": 10, "eval.env.wrappers": wrappers}
    run = train(tmp_path / "run", settings, env=Levels)
    assert (set(run.episodes["return"]), set(run.evals["mean_return"]), run.summary["best_return"]) == ({7}, {30}, 30)
    assert noisyrl.evaluate(run, 1, env=Levels).returns == [30]
    assert noisyrl.evaluate(run, 1, env=Levels, overrides={"env.kwargs.level": 2}).returns == [6]
    wrappers = [{"name": "gymnasium.wrappers:TimeAwareObservation"}]
    with pytest.raises(UsageError, match=r"eval.env must keep the spaces .* observation shape is"):
        train(tmp_path / "other", {"eval.env.wrappers": wrappers})


def test_periodic_checkpoint_has_the_weights_of_its_step(tmp_path):
    run = train(tmp_path / "run", {"checkpoint.every_steps": 100})
    shorter = train(tmp_path / "shorter", {"train.total_steps": 200, "train.schedule_steps": 240})
    observation = np.float32([0.1, 0.2, 0, 0])
    expected = noisyrl.load(shorter, "last").q_values(observation)
    np.testing.assert_array_equal(noisyrl.load(run, checkpoint=200).q_values(observation), expected)
    with pytest.raises(UsageError, match=r"no weights of step 240. It has those of \[100, 200\]"):
        noisyrl.load(run, checkpoint=240)
