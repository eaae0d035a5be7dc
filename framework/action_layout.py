"""Chooses how an agent represents an environment's actions, and rejects a space that it cannot act in."""

from typing import Any

from noisyrl.envs.actions import DiscreteActions
from noisyrl.envs.composite_actions import MAX_JOINT_ACTIONS, ActionCodec, make_action_codec
from noisyrl.envs.spaces import ResetSample, Spaces
from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.config.baselines import BASELINE
from noisyrl.framework.config.schema import Config
from noisyrl.framework.user_code.modules import is_user_class

_BASIC_KINDS = frozenset({"discrete", "continuous"})
ACTION_KINDS = _BASIC_KINDS | {"factorised", "mixed"}
_MAX_AUTOMATIC_JOINT_ACTIONS = 64  # above this, branches learn in fewer steps


def get_action_kinds(component: Any) -> frozenset[str]:
    """A user's method may assume that an action is one index or vector, so its class must declare the other kinds."""
    allowed = ACTION_KINDS
    for base in getattr(component, "__mro__", ()):
        if "action_kinds" in vars(base):
            return frozenset(base.action_kinds) - (ACTION_KINDS - allowed)
        if is_user_class(base) and any(_is_method(name, value) for name, value in vars(base).items()):
            allowed = _BASIC_KINDS
    return allowed


def _is_method(name: str, value: Any) -> bool:
    return callable(value) and not isinstance(value, type) and not name.startswith("__annotate")


def find_supported_kinds(config: Config) -> dict[str, frozenset[str]]:
    """Returns the kinds that each component that handles actions supports, by the setting that names it."""
    names = {f"components.{kind}": getattr(config.components, kind) for kind in ("policy", "network", "learner")}
    names |= {"explorer.name": config.explorer.name}
    kinds = {config.algo.name: get_action_kinds(registry.find_component("algorithm", config.algo.name))}
    for key, name in names.items():
        if name:
            component = registry.find_component(key.removeprefix("components.").removesuffix(".name"), name)
            kinds[f"{key}={name}"] = get_action_kinds(component)
    return kinds


def choose_action_codec(config: Config, sample: ResetSample, stored_spaces: dict[str, Any] | None) -> ActionCodec:
    """`stored_spaces` are those of the weights that will be loaded, which keep their layout."""
    layout, supported = config.env.action_layout, find_supported_kinds(config)
    codec = make_action_codec(sample.action_space)
    has_entries = isinstance(codec, DiscreteActions) and bool(codec.shape)
    if layout != "auto" and not has_entries:
        raise UsageError(
            f"env.action_layout={layout} applies only to MultiDiscrete and MultiBinary, not to {sample.action_space}."
        )
    if layout == "auto" and stored_spaces is not None:
        layout = "factorised" if "parts" in stored_spaces["action"] else "joint"
    elif layout == "auto" and has_entries and codec.count > _MAX_AUTOMATIC_JOINT_ACTIONS:
        can_factorise = all("factorised" in kinds for kinds in supported.values()) and _has_branch_masks(sample)
        layout = "factorised" if can_factorise or codec.count > MAX_JOINT_ACTIONS else "joint"
    codec = make_action_codec(sample.action_space, is_factorised=layout == "factorised")
    if isinstance(codec, DiscreteActions) and has_entries and codec.count > MAX_JOINT_ACTIONS:
        raise UsageError(
            f"The action space {sample.action_space} has {codec.count:,} combinations; "
            f"the limit for env.action_layout=joint is {MAX_JOINT_ACTIONS:,}."
        )
    for owner, kinds in supported.items():
        if codec.kind not in kinds:
            raise UsageError(_describe_unsupported_space(config, sample, owner, codec.kind))
    return codec


def _has_branch_masks(sample: ResetSample) -> bool:
    """False if the first mask has a flag for each combination."""
    try:
        Spaces.from_sample(sample, actions=make_action_codec(sample.action_space, is_factorised=True))
    except UsageError:
        return False
    return True


def _describe_unsupported_space(config: Config, sample: ResetSample, owner: str, kind: str) -> str:
    if owner != config.algo.name:
        advice = "" if kind in _BASIC_KINDS else " If it handles them, add that kind to its class's action_kinds."
        return f"{owner} does not support {kind} actions.{advice}"
    algorithms = registry.load_components("algorithm")
    names = [name for name, item in algorithms.items() if kind in get_action_kinds(item) and name != BASELINE]
    advice = f"These can: {', '.join(names)}."
    if kind == "continuous":
        advice += " To make them discrete, add"
        advice += " 'env.wrappers=[{name: gymnasium.wrappers:DiscretizeAction, kwargs: {bins: 5}}]'."
    return (
        f"{owner} cannot handle the action space of {config.env.id}, {sample.action_space}, "
        f"whose actions are {kind}. {advice}"
    )
