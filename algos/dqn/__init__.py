"""Deep Q-learning from a replay."""

from noisyrl.algos.dqn.algorithm import DQN
from noisyrl.algos.dqn.bootstrapped import BootstrappedDQN
from noisyrl.algos.dqn.network import QNetwork
from noisyrl.algos.dqn.settings import DQNSettings, HeadSettings
from noisyrl.algos.dqn.soft import SoftQ
from noisyrl.algos.dqn.variants import DuelingDQN, NoisyDQN, NoisyDuelingDQN, Rainbow

__all__ = [
    "DQN",
    "BootstrappedDQN",
    "DQNSettings",
    "DuelingDQN",
    "HeadSettings",
    "NoisyDQN",
    "NoisyDuelingDQN",
    "QNetwork",
    "Rainbow",
    "SoftQ",
]
