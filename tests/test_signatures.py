from noisyrl.envs.factory import make_factory
from noisyrl.signatures import get_signature


def wrap_env(env: Undefined, limit: Undefined = 3):  # noqa: F821
    return env


def test_annotations_that_cannot_be_evaluated_are_accepted():
    assert list(get_signature(wrap_env).parameters) == ["env", "limit"]


def test_wrapper_with_undefined_annotations_is_applied(monkeypatch):
    monkeypatch.setattr("noisyrl.envs.creation.find_wrapper", lambda name: wrap_env)
    factory = make_factory("CartPole-v1", {}, [{"name": "wrappers:wrap", "kwargs": {"limit": 4}}])
    assert factory.make().observation_space.shape == (4,)
