import pytest

from noisyrl import UsageError
from noisyrl.framework.config.layers import Layer
from noisyrl.framework.conformance.trial import AgentUnderTest
from noisyrl.framework.runs.identity import extract_settings
from noisyrl.framework.runs.reopen import resolve_inference_config

PLUGIN = """
from dataclasses import dataclass
import noisyrl
from noisyrl.algos.dqn import NoisyDQN

@noisyrl.register("algorithm", "prefixed_dqn")
class Prefixed(NoisyDQN):
    @dataclass
    class Settings(NoisyDQN.Settings):
        noise_hold_bonus: float = 0.0
"""


def test_key_sharing_a_prefix_with_an_inference_key_is_rejected(tmp_path, unload_modules):
    (plugin := tmp_path / "prefixed.py").write_text(PLUGIN)
    stored = Layer("", {"plugins": [str(plugin)], "algo.name": "prefixed_dqn", "env.id": "CartPole-v1"})
    assert resolve_inference_config(stored, {"algo.noise_hold_steps": 3}).algo.noise_hold_steps == 3
    with pytest.raises(UsageError, match=r"algo\.noise_hold_bonus cannot be set"):
        resolve_inference_config(stored, {"algo.noise_hold_bonus": 1})


def test_key_sharing_a_prefix_with_an_ignored_key_is_part_of_the_identity():
    settings = extract_settings({"train.seed": 1, "train.seed_offset": 2, "checkpoint.every_seconds": 3}, {}, "0")
    assert [key for key in settings if "seed" in key or key.startswith("checkpoint")] == ["train.seed_offset"]


def test_conformance_error_lists_the_accepted_sections():
    with pytest.raises(
        UsageError, match=r"Allowed keys: plugins, algo\.\*, explorer\.\*, components\.\*, env\.num_envs"
    ):
        AgentUnderTest.from_source("dqn", {"train.log_every_steps": 5}, trust=False)


def test_the_default_backend_is_absent_from_an_identity_as_in_stored_grids():
    assert "env.backend" not in extract_settings({"env.backend": "auto"}, {}, "0") | extract_settings({}, {}, "0")
    assert extract_settings({"env.backend": "serial"}, {}, "0")["env.backend"] == "serial"
