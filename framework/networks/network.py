"""Base classes of an agent's model."""

import torch
from torch import Tensor, nn

from noisyrl.envs.observations import MASK
from noisyrl.envs.spaces import Spaces
from noisyrl.envs.tensor.branches import ONE_BRANCH, make_branches
from noisyrl.framework.config.algo import NetworkSettings, RecurrentSettings
from noisyrl.framework.networks.distributions import Categorical, Distribution
from noisyrl.framework.networks.encoder import Encoder, Observation, OneHotFeatures, Standardise
from noisyrl.framework.networks.noise import NetworkNoise, list_noise_tensors
from noisyrl.framework.networks.recurrent import RecurrentEncoder

MASKED_SCORE = -1e9  # finite, so that a zero discount or probability times it is zero


class Model(nn.Module):
    """Tensors that are learned, saved and sent to workers: a neural network, a table, or anything else.

    `reward_scale` converts rewards to the units that it learns in.
    """

    reward_scale: Tensor
    action_branches = ONE_BRANCH

    def __init__(self, reward_scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("reward_scale", torch.tensor(reward_scale))

    def scores(self, observation: Observation) -> Tensor:
        """Return a score per discrete action, shape [..., actions]. The `greedy` policy takes the argmax."""
        return self(observation)

    def distribution(self, observation: Observation) -> Distribution:
        """The action distribution of the `sampling` policy."""
        return Categorical(self.scores(observation), self.action_branches)

    def resample_noise(self) -> None:
        """Called by the learner before each loss. A loss calls it again for another independent sample."""
        NetworkNoise(self).resample()

    def has_custom_buffers(self) -> bool:
        """Whether it has buffers that a forward pass may modify. The framework's buffers are read-only."""
        built_in = [module for module in self.modules() if isinstance(module, Standardise | OneHotFeatures)]
        read_only = [self.reward_scale, *list_noise_tensors(self), *nn.ModuleList(built_in).buffers()]
        return not {id(buffer) for buffer in self.buffers()} <= set(map(id, read_only))


class Network(Model):
    """A neural network, with an `encoder` from any observation to `encoder.size` features."""

    has_convolution_norm = False  # whether `algo.layer_norm` also applies after each convolution

    def __init__(self, settings: NetworkSettings, spaces: Spaces) -> None:
        super().__init__(settings.reward_scale or 1.0)
        encoder = Encoder.from_settings(settings, spaces.observations, self.has_convolution_norm)
        self.encoder: Encoder | RecurrentEncoder = encoder
        if isinstance(settings, RecurrentSettings) and settings.recurrent:
            self.encoder = RecurrentEncoder(encoder, settings.recurrent, settings.recurrent_size)
        self.action_branches = make_branches(spaces.actions)


def masked(scores: Tensor, observation: Observation) -> Tensor:
    """Set the scores of masked actions to `MASKED_SCORE`, so that no argmax or softmax selects them."""
    return torch.where(observation[MASK], scores, MASKED_SCORE) if MASK in observation else scores
