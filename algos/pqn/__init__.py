"""Q-learning from parallel environments, with no replay and no target network."""

from noisyrl.algos.pqn.algorithm import PQN, PQNSettings

__all__ = ["PQN", "PQNSettings"]
