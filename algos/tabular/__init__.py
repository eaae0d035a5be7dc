"""Temporal-difference learning in a table. No neural network, loss or optimiser is involved."""

from noisyrl.algos.tabular.algorithm import QLearning, Sarsa
from noisyrl.algos.tabular.settings import TabularSettings

__all__ = ["QLearning", "Sarsa", "TabularSettings"]
