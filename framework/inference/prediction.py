"""Stable-Baselines3's `predict`: single or batched raw observations. The caller owns the state."""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map

from noisyrl.envs.masks import select_mask_row
from noisyrl.envs.observations import MASK, Arrays, ObservationCodec
from noisyrl.envs.trees import build_tree
from noisyrl.envs.validation import InvalidValue
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.networks.network import Model
from noisyrl.framework.networks.recurrent import STATE
from noisyrl.framework.seeding import SeedName

State = tuple[NDArray[Any], ...] | None
_MAX_CACHED_POLICIES = 8


class Predictor:
    """A policy has a fixed number of environments, so one is cached per batch size and `deterministic` value."""

    def __init__(self, blueprint: Blueprint, network: Model) -> None:
        self._blueprint, self._network, self._spaces = blueprint, network, blueprint.spaces
        self._policies: dict[tuple[int, bool], Policy] = {}
        self._call_counter = itertools.count()

    def predict(
        self, observation: Any, state: State, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[Any, State]:
        rows = _split_batch(self._spaces.observations, observation)
        masks = _extract_mask(self._spaces.observations, masks)
        arrays = self._encode_rows([observation], [masks]) if rows is None else self._encode_rows(rows, masks)
        batch_size, call_index = len(rows or [observation]), next(self._call_counter)
        is_first = np.full(batch_size, state is None) if episode_start is None else np.ravel(episode_start).astype(bool)
        if len(is_first) != batch_size:
            raise UsageError(f"episode_start needs {batch_size} flags, one per observation, but has {len(is_first)}.")
        key = batch_size, bool(deterministic)
        if (policy := self._policies.pop(key, None)) is None:
            seed = self._blueprint.seed(SeedName.PREDICT, call_index)
            policy = self._blueprint.build("policy", self._network, batch_size, seed, exploring=not deterministic)
            policy.noise.begin_step(np.ones(batch_size, bool))  # episodes may already be in progress
        self._policies[key] = policy
        if len(self._policies) > _MAX_CACHED_POLICIES:
            del self._policies[next(iter(self._policies))]
        state_tensors = [*policy.frame_stacks.values(), *(policy.memory[name] for name in {STATE} & set(policy.memory))]
        if state_tensors and state is None:
            is_first[:] = True
        elif state is not None:
            _load_state(state_tensors, state)
        if not deterministic:
            policy.begin_rollout(self._blueprint.config.train.total_steps, call_index)
        encoded_actions, _ = policy.act(arrays, is_first if is_first.any() else None)
        actions = self._spaces.actions.decode_batch(encoded_actions)
        next_state = tuple(tensor.numpy(force=True).copy() for tensor in state_tensors)
        return tree_map(operator.itemgetter(0), actions) if rows is None else actions, next_state or None

    def _encode_rows(self, rows: list[Any], masks: Any) -> Arrays:
        codec = self._spaces.observations
        masks = [masks] * len(rows) if masks is None or masks is True else masks
        if isinstance(masks, Mapping):  # an array for each part
            masks = [select_mask_row(masks, index, "action_masks") for index in range(len(rows))]
        if len(masks) != len(rows):
            raise UsageError(f"action_masks needs {len(rows)} masks, one per observation, but has {len(masks)}.")
        arrays = codec.allocate(len(rows))
        for index, (observation, mask) in enumerate(zip(rows, masks, strict=True)):
            row = {name: array[index : index + 1] for name, array in arrays.items()}
            write_observation(codec, row, observation, mask)
        return arrays


def write_observation(codec: ObservationCodec, row: Arrays, observation: Any, mask: Any) -> None:
    """Validates `observation` and writes it to the one-row arrays `row`. A `mask` of True allows every action."""
    mask = _extract_mask(codec, mask)
    if codec.masked_actions is None:
        if mask is not None and mask is not True:
            raise UsageError("This agent was trained without action masks, so it does not accept one.")
    elif mask is None and not codec.has_mask_part:
        raise UsageError(
            "This agent was trained with action masks, and without one it may choose an invalid action. "
            "Pass the step's mask, or True if every action is allowed."
        )
    try:
        codec.write(row, 0, observation, {} if mask is None or mask is True else {MASK: mask})
        codec.check_values(row)
    except InvalidValue as error:
        is_pair = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], Mapping)
        hint = "This looks like the (observation, info) pair from env.reset(). Pass only its first item. " * is_pair
        raise UsageError(hint + str(error).replace(f"info['{MASK}']", "The mask")) from None


def _extract_mask(codec: ObservationCodec, mask: Any) -> Any:
    """A mapping is the step's `info`, unless it has no mask and names a part of a Dict action."""
    if not isinstance(mask, Mapping):
        return mask
    paths = getattr(codec.masked_actions, "paths", ())
    return mask.get(MASK, mask if any(path and path[0] in mask for path in paths) else None)


def _split_batch(codec: ObservationCodec, observation: Any) -> list[Any] | None:
    """Returns the rows of a batched `observation`, or None if it must be validated as a single observation."""
    leaves = list(codec.leaves.values())
    try:
        parts = [np.asarray(functools.reduce(lambda tree, key: tree[key], leaf.path, observation)) for leaf in leaves]
    except (KeyError, IndexError, TypeError, ValueError):
        return None
    if parts[0].ndim != len(leaves[0].shape) + 1:
        return None
    for leaf, part in zip(leaves, parts, strict=True):
        if part.shape != (len(parts[0]), *leaf.shape) or not len(part):
            expected = (len(parts[0]) or 1, *leaf.shape)
            raise UsageError(f"{leaf.label} has shape {part.shape}; expected {leaf.shape}, or {expected} in a batch.")
    return [build_tree([leaf.path for leaf in leaves], values) for values in zip(*parts, strict=True)]


def _load_state(tensors: list[torch.Tensor], state: tuple[NDArray[Any], ...]) -> None:
    if [np.shape(part) for part in state] != [tensor.shape for tensor in tensors]:
        raise UsageError("state must be None, or the state that predict last returned for the same environments.")
    for tensor, part in zip(tensors, state, strict=True):
        tensor.copy_(torch.tensor(part))
