"""Hang detection identifies environment calls by the module prefix of their stack frames."""

from gymnasium.envs.classic_control import CartPoleEnv
from tiny_runs import train

from noisyrl.framework.runtimes.heartbeat import _find_env_call


def test_each_env_step_is_detected_as_a_separate_call(tmp_path, no_curves):
    calls = []

    class ProbeEnv(CartPoleEnv):
        def step(self, action):
            calls.append(_find_env_call())
            return super().step(action)

    train(tmp_path, {"train.total_steps": 16, "eval.episodes": 0}, env=ProbeEnv)
    assert len(calls) >= 16
    assert len({frame for frame, _ in calls} - {None}) == len(calls)
    assert all(ProbeEnv.step.__code__ in [frame.f_code for frame, _ in inner_frames] for _, inner_frames in calls)


def test_no_call_is_detected_outside_an_environment():
    assert _find_env_call() == (None, [])
