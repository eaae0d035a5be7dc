"""Gives a network memory. The encoder holds it, so heads and losses see one feature vector for each step."""

import torch
from torch import Tensor, nn

from noisyrl.framework.networks.encoder import Encoder, Observation
from noisyrl.framework.networks.one_hot import Linear

STATE = "memory/state"  # [..., state_size], before the step; an extra of the policy, and a part of an observation
_MAX_RETENTION_BIAS = 3.0  # at first, units keep their value for 2 to 21 steps


class RecurrentEncoder(nn.Module):
    """Appends the output of a GRU or an LSTM to the features of `inner`.

    An observation may carry the state before it, or its finished features. With neither, it starts an episode.
    """

    def __init__(self, inner: Encoder, kind: str, hidden_size: int) -> None:
        super().__init__()
        self.inner, self._is_lstm, self._hidden_size = inner, kind == "lstm", hidden_size
        self.size, self.state_size = inner.size + hidden_size, hidden_size * (1 + self._is_lstm)
        gate_count = 4 if self._is_lstm else 3  # the first gate retains the state
        self.input_gates = Linear(inner.size, gate_count * hidden_size)
        self.state_gates = nn.Linear(hidden_size, gate_count * hidden_size, bias=False)
        with torch.no_grad():
            self.input_gates.bias.zero_()[:hidden_size] = torch.linspace(0, _MAX_RETENTION_BIAS, hidden_size)
            for block in self.state_gates.weight.split(hidden_size):
                nn.init.orthogonal_(block)
        self.set_role("")

    def set_role(self, prefix: str) -> None:
        """Copies of a network that get the same observations, such as a target network, need different prefixes."""
        self.state_key, self.features_key = prefix + STATE, f"{prefix}memory/features"

    def forward(self, observation: Observation) -> Tensor:
        if self.features_key in observation:
            return observation[self.features_key]
        return self.step(observation, observation.get(self.state_key))[0]

    def step(self, observation: Observation, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the features and the next state."""
        encoded = self.inner(observation)
        if state is None:
            state = encoded.new_zeros(*encoded.shape[:-1], self.state_size)
        state = torch.cat(self._advance_state(self.input_gates(encoded), state.split(self._hidden_size, -1)), -1)
        return self.join_features(encoded, state), state

    def join_features(self, encoded: Tensor, state: Tensor) -> Tensor:
        return torch.cat([encoded, state[..., : self._hidden_size]], -1)

    def compute_states(self, gates: Tensor, stored_states: Tensor, ended: Tensor, state: Tensor) -> Tensor:
        """Returns the state after each step, from `state`. The others are [time, sequence, ...].

        A step that follows one that has `ended` starts from its stored state, which is 0 at an episode's start.
        """
        size, history = self._hidden_size, []
        parts, stored_parts = state.split(size, -1), stored_states.split(size, -1)
        for time, step_gates in enumerate(gates.unbind()):
            if time:
                restarts = ended[time - 1, :, None]
                parts = tuple(
                    torch.where(restarts, stored[time], part) for stored, part in zip(stored_parts, parts, strict=True)
                )
            history.append(parts := self._advance_state(step_gates, parts))
        return torch.cat([torch.stack(series) for series in zip(*history, strict=True)], -1)

    def _advance_state(self, gates: Tensor, parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """`parts` is the output, and for an LSTM also the cell."""
        size, recurrent = self._hidden_size, self.state_gates(parts[0])
        if self._is_lstm:
            switches, candidate = (gates + recurrent).split([3 * size, size], -1)
            retain, write, read = switches.sigmoid().split(size, -1)
            cell = torch.addcmul(retain * parts[1], write, candidate.tanh())
            return read * cell.tanh(), cell
        (switches, candidate), (recurrent_switches, recurrent_candidate) = (
            tensor.split([2 * size, size], -1) for tensor in (gates, recurrent)
        )
        retain, read = (switches + recurrent_switches).sigmoid().split(size, -1)
        candidate = torch.addcmul(candidate, read, recurrent_candidate).tanh()
        return (torch.addcmul(candidate, retain, parts[0] - candidate),)


def find_recurrent_encoder(network: nn.Module | None) -> RecurrentEncoder | None:
    encoder = getattr(network, "encoder", None)
    return encoder if isinstance(encoder, RecurrentEncoder) else None
