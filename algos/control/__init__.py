"""Off-policy continuous control: the actor is trained by gradient ascent on the critics' Q-values."""

from noisyrl.algos.control.crossq import CrossQ, CrossQSettings
from noisyrl.algos.control.sac import SAC, SACSettings
from noisyrl.algos.control.td3 import DDPG, TD3, TD3Settings

__all__ = ["DDPG", "SAC", "TD3", "CrossQ", "CrossQSettings", "SACSettings", "TD3Settings"]
