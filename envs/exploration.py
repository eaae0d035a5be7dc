"""The public import path of the exploration tasks."""

from noisyrl.envs.tensor.exploration import Chain as Chain
from noisyrl.envs.tensor.exploration import DeepSea as DeepSea
