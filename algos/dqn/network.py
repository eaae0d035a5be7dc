"""Action values, with a plain or a dueling head, as single values or as distributions."""

import math

import torch
from torch import Tensor, nn

from noisyrl.algos.dqn.indexed import IndexedNoise
from noisyrl.algos.dqn.settings import HeadSettings, TargetSettings
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.layers import make_hidden_layers, make_output_layer
from noisyrl.framework.networks.network import Network, masked
from noisyrl.framework.registry import register

FRACTIONS = "quantile/fractions"  # [..., atoms]; a loss adds it to an observation, for an implicit head
_COSINE_COUNT = 64


def compute_dueling_q(value: Tensor, advantage: Tensor, action_axis: int = -1) -> Tensor:
    """Q = V + A - mean over actions of A (Wang et al., 2016). `value` has size 1 on `action_axis`."""
    return value + advantage - advantage.mean(action_axis, keepdim=True)


def make_midpoint_fractions(atom_count: int, device: torch.device) -> Tensor:
    return (torch.arange(atom_count, device=device) + 0.5) / atom_count


class FractionEmbedding(nn.Linear):
    """Multiplies features by ReLU(W cos(pi i tau) + b), for each quantile fraction tau (Dabney et al., 2018)."""

    def __init__(self, size: int) -> None:
        super().__init__(_COSINE_COUNT, size)

    def modulate_features(self, features: Tensor, fractions: Tensor) -> Tensor:
        """[..., size] and [..., atoms] or [atoms], to [atoms, ..., size]."""
        frequencies = math.pi * torch.arange(_COSINE_COUNT, device=fractions.device)
        embedding = self((fractions.movedim(-1, 0)[..., None] * frequencies).cos()).relu()
        return features * embedding[:, *[None] * (features.dim() - fractions.dim())]


@register("network", "q")
class QNetwork(Network):
    """If `heads` is given, every output has a leading axis of that size. The heads share the hidden layers."""

    reads: type = HeadSettings

    def __init__(self, settings: HeadSettings, spaces: Spaces, heads: int | None = None) -> None:
        super().__init__(settings, spaces)
        self._head_count, self._distribution, self._atom_count = heads, "none", 1
        if isinstance(settings, TargetSettings) and settings.distribution != "none":
            self._distribution, self._atom_count = settings.distribution, settings.atoms
            self._value_range = settings.value_range
        is_implicit, sizes = self._distribution == "implicit", [self.encoder.size, *settings.hidden]
        outputs_per_action = (1 if is_implicit else self._atom_count) * (heads or 1)
        self.body = make_hidden_layers(settings, self.encoder.size)
        self.head = make_output_layer(settings, self.encoder.size, spaces.actions.count * outputs_per_action)
        has_two_streams = settings.dueling and not settings.shared_body
        self.value_body = make_hidden_layers(settings, self.encoder.size) if has_two_streams else None
        self.value = make_output_layer(settings, self.encoder.size, outputs_per_action) if settings.dueling else None
        # The fractions enter before the last hidden layer.
        self.embedding = FractionEmbedding(sizes[-2]) if is_implicit else None
        self._embedded_layer_name = f"linear{len(settings.hidden) - 1}"
        self.noise = IndexedNoise(settings, spaces, sizes[-1]) if settings.noise == "indexed" else None

    @property
    def support(self) -> Tensor:
        """[atoms]: the return value of each atom of a categorical head."""
        return torch.linspace(-self._value_range, self._value_range, self._atom_count, device=self.reward_scale.device)

    def forward(self, observation: Observation) -> Tensor:
        """Q(s, .), [..., actions]."""
        outputs = self.outputs(observation)
        return masked(outputs, observation) if self._distribution == "none" else self.expectation(outputs, observation)

    def outputs(self, observation: Observation) -> Tensor:
        """Unmasked values [..., actions], or else [..., actions, atoms]: logits over the support, or quantiles."""
        encoded = self.encoder(observation)
        features = self._compute_features(self.body, encoded, observation)
        outputs = self._unflatten_output(self.head(features))
        if self.value is not None:
            body = self.value_body
            value = self.value(features if body is None else self._compute_features(body, encoded, observation))
            outputs = compute_dueling_q(
                self._unflatten_output(value), outputs, -1 if self._distribution == "none" else -2
            )
        return outputs if self.noise is None else self._add_noise(outputs, features, observation)

    def expectation(self, atoms: Tensor, observation: Observation) -> Tensor:
        is_categorical = self._distribution == "categorical"
        return masked((atoms.softmax(-1) * self.support).sum(-1) if is_categorical else atoms.mean(-1), observation)

    def _compute_features(self, body: nn.Sequential, x: Tensor, observation: Observation) -> Tensor:
        """[..., size], or for an implicit head [atoms, ..., size]."""
        if self.embedding is None:
            return body(x)
        fractions = observation.get(FRACTIONS, make_midpoint_fractions(self._atom_count, x.device))
        for name, layer in body.named_children():
            x = layer(self.embedding.modulate_features(x, fractions) if name == self._embedded_layer_name else x)
        return x

    def _unflatten_output(self, output: Tensor) -> Tensor:
        atom_count = self._atom_count
        if self.embedding is not None:
            atom_count, output = output.shape[0], output.movedim(0, -1).flatten(-2)
        if self._head_count is not None:
            output = output.unflatten(-1, (self._head_count, -1)).movedim(-2, 0)
        return output if self._distribution == "none" else output.unflatten(-1, (-1, atom_count))

    def _add_noise(self, outputs: Tensor, features: Tensor, observation: Observation) -> Tensor:
        """Quantiles all shift by the noise. Probabilities are tilted towards one end of the support."""
        assert self.noise is not None
        change = self.noise(features if self.embedding is None else features.mean(0), observation)
        if change is None or self._distribution == "none":
            return outputs if change is None else outputs + change
        tilt = self.support * (3 / self._value_range**2) if self._distribution == "categorical" else 1
        return outputs + change[..., None] * tilt  # 3 / range^2 is 1 / the variance of a uniform distribution
