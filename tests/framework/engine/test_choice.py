import pytest
import torch
import toys

from noisyrl import UsageError
from noisyrl.framework.engine import choice
from noisyrl.framework.engine.choice import MIN_UPDATES_TO_COMPILE, choose_device, choose_engine, configure_torch
from noisyrl.framework.launch.assembly import estimate_training_cost

CPU = torch.device("cpu")
THRESHOLD = MIN_UPDATES_TO_COMPILE


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)


@pytest.mark.parametrize(
    ("update_count", "device", "resumed_engine", "expected"),
    [
        (THRESHOLD, "cpu", None, "compiled"),
        (THRESHOLD - 1, "cpu", None, "traced"),
        (THRESHOLD, "cuda", None, "traced"),
        (1, "cpu", "compiled", "compiled"),
        (THRESHOLD, "cpu", "traced", "traced"),
    ],
)
def test_auto_compiles_long_runs_and_a_resumed_run_keeps_its_engine(
    update_count, device, resumed_engine, expected, monkeypatch
):
    monkeypatch.setattr(choice, "has_compiler", lambda: True)
    assert choose_engine("auto", update_count, torch.device(device), resumed_engine).name == expected


def test_cost_estimate_grows_with_the_update_size():
    def estimate_cost(**overrides):
        return estimate_training_cost(
            toys.build_blueprint(train__total_steps=1100, learning_starts=100, updates_per_step=1, **overrides)[0]
        )

    assert estimate_cost(hidden=[8], batch_size=8) == 1000
    assert estimate_cost(hidden=[1000, 1000], batch_size=40) == pytest.approx(11_000, rel=0.02)


def test_long_run_is_traced_without_a_compiler(no_compiler, tmp_path):
    long_run = {"train__total_steps": 100 * THRESHOLD, "train__stop_at_return": 0, "eval__every_steps": 64}
    summary = toys.train(tmp_path, train__engine="auto", **long_run).summary
    assert (summary["engine"], summary["updates"]) == ("traced", 4)


def test_compiled_engine_is_rejected_without_a_compiler(no_compiler):
    with pytest.raises(UsageError, match=r"needs a C\+\+ compiler"):
        choose_engine("compiled", 1, CPU)


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:²", "cuda:-1", "cuda:99"])
def test_unknown_or_absent_device_is_rejected(name):
    with pytest.raises(UsageError, match=r"train\.device"):
        choose_device(name)


def test_configure_torch_restores_the_settings():
    def get_torch_settings():
        return torch.get_num_threads(), (torch.tensor(1e-40) * 1.0 == 0).item(), torch.is_grad_enabled()

    with torch.no_grad():
        before = get_torch_settings()
        with configure_torch(3):
            assert get_torch_settings() == (3, True, True)
        assert get_torch_settings() == before
