"""A custom Q-network with residual blocks. Train with:

noisyrl train dqn plugins=custom_network.py components.network=residual env.id=CartPole-v1 train.total_steps=40000
"""

from torch import Tensor, nn

import noisyrl
from noisyrl.algos.dqn import DQNSettings
from noisyrl.envs.spaces import Spaces


@noisyrl.register("network", "residual")
class ResidualQNetwork(noisyrl.Network):
    """One block for each width in `algo.hidden`."""

    def __init__(self, settings: DQNSettings, spaces: Spaces, width: int = 64) -> None:
        super().__init__(settings, spaces)  # creates self.encoder, which maps any observation to a vector
        self.stem = nn.Linear(self.encoder.size, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden_size), nn.ReLU(), nn.Linear(hidden_size, width))
            for hidden_size in settings.hidden
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, spaces.actions.count))

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        x = self.stem(self.encoder(observation))  # [batch, width]
        for block in self.blocks:
            x = x + block(x)
        return noisyrl.masked(self.head(x), observation)  # [batch, actions]; applies the action mask, if any
