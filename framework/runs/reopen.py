"""Reads the config and the weights of an existing run, for inference or further training."""

from typing import Any

from noisyrl.envs.spaces import Spaces
from noisyrl.envs.validation import format_value
from noisyrl.errors import UsageError
from noisyrl.framework.config.keys import is_under
from noisyrl.framework.config.layers import Layer, Overrides, make_override_layer
from noisyrl.framework.config.resolve import resolve_config
from noisyrl.framework.config.schema import Config
from noisyrl.framework.runs.checkpoints import Checkpoints, CorruptCheckpointError
from noisyrl.framework.runs.run import Run
from noisyrl.framework.runs.trust import require_trust
from noisyrl.framework.user_code.plugins import get_module_name

_INFERENCE_KEYS = (
    *("env", "eval.env", "eval.noise", "eval.max_episode_steps", "algo.noise_hold", "algo.noise_hold_steps"),
    *("train.device", "train.threads", "components.policy", "components.tester", "plugins"),
)


def make_stored_layer(run: Run, overrides: Overrides, trust: bool) -> Layer:
    """Returns the run's config. A plugin in `overrides` replaces a stored one with the same module name."""
    layer = run.stored_config()
    if not trust:
        require_trust(layer)
    replaced = set(map(get_module_name, make_override_layer(overrides).values.get("plugins", ())))
    plugins = [plugin for plugin in layer.values.get("plugins", ()) if get_module_name(plugin) not in replaced]
    return Layer(layer.origin, layer.values | {"plugins": plugins})


def resolve_inference_config(stored: Layer, overrides: Overrides) -> Config:
    """`train.device` defaults to the CPU, so that a run trained on a GPU loads on any machine.

    Its environment is the one for evaluation. An override of `env` takes precedence over the stored `eval.env`.
    """
    override_layer = make_override_layer(overrides)
    overridden = [f"eval.{key}" for key in override_layer.values if is_under(key, "env")]
    stored = stored.drop_section(*overridden)
    defaults = Layer("", {"train.device": "cpu", "explorer.name": None})
    config = resolve_config([stored, defaults, override_layer]).make_evaluation_config()
    for key in override_layer.values:
        if not is_under(key, *_INFERENCE_KEYS):
            advice = {"eval.episodes": " Use --episodes.", "train.seed": " Use --seed."}.get(key, "")
            raise UsageError(f"{key} cannot be set for an agent that is already trained.{advice}")
    return config


def load_weights(run: Run, checkpoint: str | int) -> dict[str, Any]:
    """Returns the weights part of a checkpoint: "network", "normaliser", "spaces" and "step"."""
    checkpoints = Checkpoints(run.path)
    if str(checkpoint).isdecimal():
        if (step := int(checkpoint)) not in (steps := checkpoints.list_steps()):
            advice = f"It has those of {format_value(steps)}." if steps else "checkpoint.every_steps keeps some."
            raise UsageError(f"{run.path} has no weights of step {step}. {advice}")
        checkpoints, checkpoint = checkpoints.at_step(step), "last"
    if not isinstance(checkpoint, str) or checkpoint not in ("best", "last"):
        raise UsageError(f"The checkpoint must be 'best', 'last' or a step, not '{checkpoint}'.")
    if checkpoint == "best" and checkpoints.exists("last") and not checkpoints.exists("best"):
        cause = "it is unfinished, and no evaluation has chosen one"
        if (run.path / "summary.json").exists():
            cause = "checkpoints/best.json is missing"
        raise CorruptCheckpointError(
            f"{run.path} has no 'best' checkpoint: {cause}. For its latest weights, choose the checkpoint 'last'."
        )
    try:
        weights = checkpoints.load(checkpoint, "weights")
    except CorruptCheckpointError:
        weights = checkpoints.load(checkpoint, "weights")  # a running trainer may just have replaced the file
    if weights is None:
        raise CorruptCheckpointError(f"The '{checkpoint}' checkpoint of {run.path} contains no weights.")
    return weights


def require_same_spaces(spaces: Spaces, weights: dict[str, Any]) -> None:
    if difference := describe_space_difference(spaces, weights["spaces"]):
        raise UsageError(f"The environment does not match the stored weights: {difference}.")


def describe_space_difference(spaces: Spaces, expected_spaces: dict[str, Any]) -> str | None:
    current, expected = _flatten_spaces(spaces.to_json()), _flatten_spaces(expected_spaces)
    for name in current | expected:
        if current.get(name) != expected.get(name):
            return f"{name} is {current.get(name, 'absent')}, expected {expected.get(name, 'absent')}"
    return None


def _flatten_spaces(spaces: dict[str, Any]) -> dict[str, Any]:
    parts = {"observation" + "".join(f"[{key!r}]" for key in leaf["path"]): leaf for leaf in spaces["observation"]}
    properties = {"list of parts": list(parts), "frame stack": spaces["frame_stack"], "masking": spaces["masked"]}
    parts["action"] = spaces["action"]
    return properties | {f"{part} {name}": value for part, fields in parts.items() for name, value in fields.items()}
