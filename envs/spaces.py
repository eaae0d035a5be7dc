"""An environment's observation and action codecs, in a form that a checkpoint can store."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import gymnasium as gym

from noisyrl.envs.actions import ContinuousActions, DiscreteActions
from noisyrl.envs.composite_actions import ActionCodec, CompositeActions, make_action_codec
from noisyrl.envs.masks import MASK, METHOD_MASK
from noisyrl.envs.observations import Leaf, ObservationCodec, list_leaves
from noisyrl.envs.validation import InvalidValue
from noisyrl.errors import UsageError

# Versions the agent's view of an environment. A stored run keeps the version that its weights were trained with.
# Version 1 masks only by `info`, leaves NormalizeObservation running, and preprocesses any registered Atari game.
INTERFACE_VERSION = 2


def get_interface_version(stored_spaces: dict[str, Any] | None) -> int:
    return INTERFACE_VERSION if stored_spaces is None else stored_spaces.get("interface_version", 1)


class VectorProperties(NamedTuple):
    has_reset_steps: bool  # see `StepResult.is_valid`
    fixed_env_count: int | None  # None if any number of environments can be requested


def check_env_count(fixed_env_count: int | None, env_count: int) -> None:
    if fixed_env_count not in (None, env_count):
        raise UsageError(
            f"The vector environment has a fixed size of {fixed_env_count}, but {env_count} environments are required. "
            f"Set env.num_envs={fixed_env_count}, or create it with the size that a `num_envs` parameter receives."
        )


class ResetSample(NamedTuple):
    """An environment's spaces and first reset result. Only the latter shows whether it masks actions."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    observation: Any
    info: dict[str, Any]
    time_limit: int | None
    requires_normalisation: bool = False  # the agent replaces a NormalizeObservation wrapper
    interface_version: int = INTERFACE_VERSION
    vector: VectorProperties | None = None  # the spaces are then those of one environment, and the values of all


@dataclass(frozen=True)
class Spaces:
    observations: ObservationCodec
    actions: ActionCodec
    time_limit: int | None = None
    interface_version: int = INTERFACE_VERSION
    vector: VectorProperties | None = None  # set for a Gymnasium vector environment

    @property
    def has_reset_steps(self) -> bool:
        return self.vector is not None and self.vector.has_reset_steps

    @classmethod
    def from_sample(cls, sample: ResetSample, frame_stack: int = 1, actions: ActionCodec | None = None) -> "Spaces":
        leaves, actions = list(list_leaves(sample.observation_space)), actions or make_action_codec(sample.action_space)
        if not leaves:
            raise UsageError("The observation space is empty.")
        masked_actions = _get_maskable_actions(actions)
        if sample.info.get(MASK) is not None or sample.info.get(METHOD_MASK) is not None:
            if masked_actions is None:
                raise UsageError("The environment returns an action mask, but continuous actions cannot be masked.")
        elif sample.interface_version == 1 or not ObservationCodec(leaves).has_mask_part:
            masked_actions = None
        observations = ObservationCodec(leaves, masked_actions, frame_stack)
        try:
            if sample.vector is None:
                observations.write(row := observations.allocate(1), 0, sample.observation, sample.info)
                observations.check_values(row)
            else:
                rows = observations.allocate(sample.vector.fixed_env_count or 1)
                observations.write_rows(rows, slice(None), sample.observation, sample.info)
        except InvalidValue as error:
            raise UsageError(f"{error} The environment returned it from its first reset().") from None
        return cls(observations, actions, sample.time_limit, sample.interface_version, sample.vector)

    def to_json(self) -> dict[str, Any]:
        leaves = [_convert_sequences(list, asdict(leaf)) for leaf in self.observations.leaves.values()]
        return {
            "observation": leaves,
            "frame_stack": self.observations.frame_stack,
            "masked": self.observations.masked_actions is not None,
            "action": _dump_actions(self.actions),
            "interface_version": self.interface_version,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Spaces":
        leaves = [Leaf(**_convert_sequences(tuple, leaf)) for leaf in stored["observation"]]
        actions = _load_actions(stored["action"])
        masked_actions = _get_maskable_actions(actions) if stored["masked"] else None
        return cls(ObservationCodec(leaves, masked_actions, stored["frame_stack"]), actions)


def _get_maskable_actions(actions: ActionCodec) -> DiscreteActions | CompositeActions | None:
    return None if isinstance(actions, ContinuousActions) or not actions.branch_counts else actions


def _dump_actions(actions: ActionCodec) -> dict[str, Any]:
    if isinstance(actions, CompositeActions):
        return {"paths": list(map(list, actions.paths)), "parts": list(map(_dump_actions, actions.parts))}
    return _convert_sequences(list, asdict(actions))


def _load_actions(stored: dict[str, Any]) -> Any:
    if "parts" in stored:
        return CompositeActions(tuple(map(tuple, stored["paths"])), tuple(map(_load_actions, stored["parts"])))
    return (ContinuousActions if "low" in stored else DiscreteActions)(**_convert_sequences(tuple, stored))


def _convert_sequences(sequence_type: type, fields: dict[str, Any]) -> dict[str, Any]:
    return {name: sequence_type(value) if isinstance(value, list | tuple) else value for name, value in fields.items()}
