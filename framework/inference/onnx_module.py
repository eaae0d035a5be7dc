"""The torch module that is exported: from raw observations to actions in the environment's space."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from noisyrl.envs.composite_actions import CompositeActions
from noisyrl.envs.observations import MASK, ObservationCodec
from noisyrl.envs.tensor.codec import make_action_decoder, make_part_decoders
from noisyrl.envs.tensor.device import CPU
from noisyrl.errors import UsageError
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.inference.agent import compute_action_values
from noisyrl.framework.networks.distributions import Categorical
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.recurrent import STATE, find_recurrent_encoder


class PolicyModule(nn.Module):
    """`extra_outputs` may hold "values" and "probabilities". `input_names` is by part of an observation."""

    def __init__(self, policy: Policy, extra_outputs: Collection[str]) -> None:
        super().__init__()
        spaces, algorithm = policy.blueprint.spaces, policy.blueprint.algorithm
        self.network, self._choose, self._is_value_based = policy.network, policy.choose, algorithm.is_value_based
        self.assertion, self._extra_outputs = InputAssertion(spaces.observations), extra_outputs
        leaves, actions = spaces.observations.leaves, spaces.actions
        self.input_names = {part: _join_name("observation", leaf.path) for part, leaf in leaves.items()}
        self.input_names |= {MASK: MASK} if spaces.observations.masked_actions else {}
        if isinstance(actions, CompositeActions):
            self._decoders, paths = make_part_decoders(actions, CPU), actions.paths
        else:
            self._decoders, paths = [make_action_decoder(actions, CPU)], ((),)
        self.action_names = [_join_name("action", path) for path in paths]
        self.output_names = [*self.action_names, *extra_outputs]
        if find_recurrent_encoder(self.network):
            self.input_names[STATE] = "state"
            self.output_names.append("next_state")
        name = policy.blueprint.config.algo.name
        if "values" in extra_outputs and not (self._is_value_based or hasattr(self.network, "state_value")):
            raise UsageError(f"values: {name} has neither a Q-value for each action nor a state value.")
        if "probabilities" in extra_outputs and (self._is_value_based or actions.continuous_size):
            raise UsageError(f"probabilities: {name} has no distribution over only discrete actions in this run.")

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        observation, next_states = dict(zip(self.input_names, arrays, strict=True)), []
        if MASK in observation:  # as in training, an all-false mask allows every action
            observation[MASK] = self.network.action_branches.fill_empty_masks(observation[MASK])
        if encoder := find_recurrent_encoder(self.network):
            observation[encoder.features_key], next_state = encoder.step(observation, observation[STATE])
            next_states.append(next_state)
        action = self._choose(observation)[0]
        action = action + self.assertion(observation).to(action.dtype)
        extras = (self._compute_extra_output(name, observation) for name in self._extra_outputs)
        return *(decode(action) for decode in self._decoders), *extras, *next_states

    def _compute_extra_output(self, name: str, observation: Observation) -> Tensor:
        if name == "probabilities":
            return Categorical(self.network.scores(observation), self.network.action_branches).log_probs.exp()
        if self._is_value_based:
            return compute_action_values(self.network, observation)
        return self.network.state_value(observation) / self.network.reward_scale


def _join_name(root_name: str, path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, [root_name, *path]))


class InputAssertion(nn.Module):
    """Returns zero for a valid batch. ONNX has no assertion operator, but an out-of-range Gather index is an error."""

    def __init__(self, codec: ObservationCodec) -> None:
        super().__init__()
        self._leaves = codec.leaves

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        invalid_count = torch.zeros(1, dtype=torch.int64)
        for part, leaf in self._leaves.items():
            value = observation[part]
            if leaf.kind == "categories":
                offset = value - torch.tensor(leaf.starts).reshape(leaf.shape)
                is_invalid = (offset < 0) | (offset >= torch.tensor(leaf.counts).reshape(leaf.shape))
                invalid_count = invalid_count + is_invalid.long().sum()
            elif value.is_floating_point():
                invalid_count = invalid_count + (~value.isfinite()).long().sum()
        return torch.zeros(1).index_select(0, invalid_count)
