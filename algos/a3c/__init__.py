"""Advantage actor-critic: asynchronous or synchronous, with an entropy bonus or with parameter noise."""

from noisyrl.algos.a3c.algorithm import A2C, A3C, NoisyA3C
from noisyrl.algos.a3c.network import ActorCritic
from noisyrl.algos.a3c.settings import A3CSettings

__all__ = ["A2C", "A3C", "A3CSettings", "ActorCritic", "NoisyA3C"]
