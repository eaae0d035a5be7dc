"""The tensor counterparts of the action and observation codecs."""

import functools
import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from noisyrl.envs.actions import ContinuousActions, DiscreteActions
from noisyrl.envs.composite_actions import ActionCodec, CompositeActions
from noisyrl.envs.masks import MASK, find_empty_branches
from noisyrl.envs.observations import Arrays, ObservationCodec
from noisyrl.envs.tensor.env import State, TensorEnv
from noisyrl.envs.validation import InvalidValue

Decoder = Callable[[Tensor], Tensor]


class EmptyMaskError(InvalidValue):
    """A row of the action mask allows no action."""


def make_action_decoder(codec: ActionCodec, device: torch.device) -> Decoder:
    """Returns `codec.decode` for a batch: from indices [env] or vectors [env, count] to [env, *shape]."""
    if isinstance(codec, CompositeActions):
        (decode_entries,) = make_part_decoders(codec, device)  # a tensor environment's action is one tensor
        return decode_entries
    if isinstance(codec, DiscreteActions):
        return _make_discrete_decoder(codec, device)
    return _make_continuous_decoder(codec, device)


def make_part_decoders(codec: CompositeActions, device: torch.device) -> list[Decoder]:
    """Each maps the whole packed vectors [env, entries] to one part."""

    def make_part_decoder(part: DiscreteActions | ContinuousActions, entries: slice) -> Decoder:
        if isinstance(part, ContinuousActions):
            decode_part = _make_continuous_decoder(part, device)
            return lambda action: decode_part(action[:, entries])
        starts, dtype = torch.tensor(part.starts, device=device), getattr(torch, part.dtype)
        return lambda action: (action[:, entries].long() + starts).to(dtype).reshape(-1, *part.shape)

    return list(map(make_part_decoder, codec.parts, codec.entry_slices))


def _make_discrete_decoder(codec: DiscreteActions, device: torch.device) -> Decoder:
    dtype = getattr(torch, codec.dtype)
    if not codec.shape:
        return lambda index: (index + codec.starts[0] if codec.starts[0] else index).to(dtype)
    divisors = [math.prod(codec.counts[axis + 1 :]) for axis in range(len(codec.counts))]
    strides, counts, starts = (torch.tensor(row, device=device) for row in (divisors, codec.counts, codec.starts))
    return lambda index: (index[:, None] // strides % counts + starts).to(dtype).reshape(-1, *codec.shape)


def _make_continuous_decoder(codec: ContinuousActions, device: torch.device) -> Decoder:
    dtype = getattr(torch, codec.dtype)
    precision = torch.float32 if dtype == torch.float32 else torch.float64
    low, high, offset, scale = (torch.tensor(row, dtype=precision, device=device) for row in codec.ranges)

    def decode_action(action: Tensor) -> Tensor:
        value = torch.addcmul(offset, scale, action).clamp(low, high)
        value = (value if dtype.is_floating_point else value.round()).to(dtype)
        return value if len(codec.shape) == 1 else value.reshape(-1, *codec.shape)

    return decode_action


def encode_observation(env: TensorEnv, state: State, codec: ObservationCodec) -> dict[str, Tensor]:
    """Returns the observation of `state` under the part names and dtypes of `codec`."""
    observation = env.get_observation(state)
    parts = {
        name: functools.reduce(operator.getitem, leaf.path, observation).to(getattr(torch, leaf.dtype))
        for name, leaf in codec.leaves.items()
    }
    if codec.masked_actions:
        mask = env.get_action_mask(state)
        mask = observation[MASK].bool() if mask is None else mask
        if isinstance(mask, tuple):
            is_joint = isinstance(codec.masked_actions, DiscreteActions)
            mask = functools.reduce(_combine_masks, mask) if is_joint else torch.cat(mask, 1)
        parts[MASK] = mask
    return parts


def check_observation_values(codec: ObservationCodec, arrays: Arrays) -> None:
    """Checks results of `encode_observation` on the host. Raises InvalidValue, with the `row`."""
    codec.check_values(arrays)
    for name, leaf in codec.leaves.items():
        if leaf.scalar_range:  # `check_values` omits these
            leaf.convert_rows(arrays[name], len(arrays[name]), slice(None))
    if codec.masked_actions and (is_empty := find_empty_branches(codec.masked_actions, arrays[MASK])) is not None:
        problem = "The action mask is all false; expected it to allow at least one action."
        raise EmptyMaskError(problem, int(is_empty.any(1).argmax()))


def _combine_masks(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, :, None] & second[:, None, :]).flatten(1)
