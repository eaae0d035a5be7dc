"""Rejects an ONNX model whose actions differ from the agent's by more than a numerical tie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from noisyrl.envs.actions import DiscreteActions
from noisyrl.envs.composite_actions import ActionCodec, CompositeActions
from noisyrl.envs.masks import find_empty_branches
from noisyrl.envs.observations import MASK, Arrays
from noisyrl.envs.trees import get_member
from noisyrl.errors import RunError
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.engine.dry_run import restore_tensors_on_exit
from noisyrl.framework.engine.verification import perturb_state
from noisyrl.framework.inference.onnx_module import PolicyModule
from noisyrl.framework.networks.encoder import Standardise
from noisyrl.framework.networks.recurrent import STATE

Parts = Sequence[NDArray[Any]]  # of one action, in the environment's space

_ROW_COUNT = 256
_OUTPUT_TOLERANCE = 1e-3  # relative to an output's largest value
_RANDOM_OPERATORS = ("Random", "Multinomial", "Bernoulli")
# A tie is a difference that a relative weight perturbation of this size can cause.
_PERTURBATION, _PERTURBATION_COUNT = 1e-5, 32
_CONTINUOUS_TOLERANCE = 1e-4  # in the network's units, where an action's bounds are -1 and 1


def sample_observations(policy: Policy, row_count: int) -> Arrays:
    """Random stacked observations, with random masks if the agent takes them."""
    codec, rng = policy.blueprint.spaces.observations, np.random.default_rng(0)
    arrays = codec.allocate(row_count, stacked=True)
    normalisers = {module.part: module for module in policy.network.modules() if isinstance(module, Standardise)}
    for name, leaf in codec.leaves.items():
        array = arrays[name]
        if leaf.kind == "categories":
            offsets = rng.integers(np.reshape(leaf.counts, leaf.shape), size=array.shape)
            array[...] = np.reshape(leaf.starts, leaf.shape) + offsets
        elif leaf.dtype == "uint8":
            array[...] = rng.integers(int(leaf.max_value) + 1, size=array.shape)
        else:
            array[...] = rng.normal(size=array.shape)
            if name in normalisers:  # far from the training data, every row would be clipped to the same features
                array[...] = array / normalisers[name].inverse_std.numpy() + normalisers[name].mean.numpy()
    if codec.masked_actions:
        mask = rng.random(arrays[MASK].shape) < rng.uniform(0.25, 1.25, (row_count, 1))
        is_empty = find_empty_branches(codec.masked_actions, mask)
        arrays[MASK] = mask if is_empty is None else mask | is_empty
    if STATE in policy.memory:
        arrays[STATE] = rng.uniform(-1, 1, (row_count, policy.memory[STATE].shape[1])).astype(np.float32)
    return arrays


def verify_model(model: Any, policy: Policy, module: PolicyModule) -> None:
    """`model` is an ONNX ModelProto that was exported from `module`."""
    import onnxruntime

    # Sampling could miss a rare random action.
    if operators := [node.op_type for node in model.graph.node if node.op_type.startswith(_RANDOM_OPERATORS)]:
        raise RunError(f"A policy must be deterministic in evaluation, but this one exports a {operators[0]} node.")
    arrays = sample_observations(policy, _ROW_COUNT)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: arrays[part] for part, name in module.input_names.items()})
    part_count = len(module.action_names)
    codec = policy.blueprint.spaces.actions
    for index, exported in enumerate(zip(*outputs[:part_count], strict=True)):
        row = {part: array[index : index + 1] for part, array in arrays.items()}  # `Agent.act` has a batch of one
        expected = _choose_action(policy, row)
        if not (_matches_any(exported, [expected], codec) or _is_tie(exported, expected, policy, row)):
            raise RunError(
                f"The exported policy chooses {_format_parts(exported)} where the agent chooses "
                f"{_format_parts(_decode_parts(expected, codec))}, "
                f"on random observation {index + 1} of {_ROW_COUNT}. Check the policy and the network for Python "
                "state, and for operations across the batch axis."
            )
    if len(outputs) > part_count:
        with torch.no_grad():
            references = module(*map(torch.from_numpy, arrays.values()))
        for name, output, reference in list(zip(module.output_names, outputs, references, strict=True))[part_count:]:
            tolerance = _OUTPUT_TOLERANCE * float(reference.nan_to_num(neginf=0).abs().max())
            if not np.allclose(output, reference.numpy(), rtol=0, atol=tolerance):
                raise RunError(f"The exported model's output '{name}' differs from the agent's.")


@torch.no_grad()
def _choose_action(policy: Policy, row: Arrays) -> NDArray[Any]:
    return policy.choose({part: torch.tensor(array) for part, array in row.items()})[0][0].numpy().copy()


def _is_tie(exported: Parts, expected: NDArray[Any], policy: Policy, row: Arrays) -> bool:
    weights = [parameter.detach() for parameter in policy.network.parameters()]
    actions = [expected]
    for seed in range(_PERTURBATION_COUNT):
        with restore_tensors_on_exit(weights):
            perturb_state(weights, _PERTURBATION, seed)
            actions.append(_choose_action(policy, row))
        if not np.array_equal(_choose_action(policy, row), expected):  # then the perturbation is not the cause
            return False
        if _matches_any(exported, actions, policy.blueprint.spaces.actions):
            return True
    return False


def _matches_any(exported: Parts, actions: list[NDArray[Any]], codec: ActionCodec) -> bool:
    """Whether each discrete part is that of one of the network's `actions`, and each continuous one in their range."""
    candidates = [_decode_parts(action, codec) for action in actions]
    is_continuous = np.arange(actions[0].size) >= len(codec.branch_counts)
    margin = is_continuous.reshape(actions[0].shape) * _CONTINUOUS_TOLERANCE * np.maximum(1, np.abs(actions[0]))
    for index, part in enumerate(codec.parts if isinstance(codec, CompositeActions) else [codec]):
        if isinstance(part, DiscreteActions):
            matches = any(np.array_equal(exported[index], candidate[index]) for candidate in candidates)
        else:
            low = _decode_parts(np.min(actions, axis=0) - margin, codec)[index]
            high = _decode_parts(np.max(actions, axis=0) + margin, codec)[index]
            matches = bool(np.all((low <= exported[index]) & (exported[index] <= high)))
        if not matches:
            return False
    return True


def _decode_parts(action: NDArray[Any], codec: ActionCodec) -> Parts:
    decoded = codec.decode(action.tolist())
    paths = codec.paths if isinstance(codec, CompositeActions) else [()]
    return [np.asarray(get_member(decoded, path)) for path in paths]


def _format_parts(parts: Parts) -> str:
    return " and ".join(str(part.tolist()) for part in parts)
