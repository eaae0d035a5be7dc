"""The base of environment factories. Each instance has a unique index, for its port, directory or licence."""

import copy
import sys
from typing import Self

from noisyrl.envs.batch import EnvBatch
from noisyrl.envs.spaces import INTERFACE_VERSION, ResetSample, Spaces


class EnvFactory:
    """Names are resolved once. A factory then pickles whole, so a worker needs none of the driver's registrations."""

    frame_stack = 1  # the default of env.frame_stack
    indices = range(sys.maxsize)  # a batch takes the first of these, and can be no larger
    is_for_evaluation = False
    uses_threads = False  # whether its batches read `thread_count`
    thread_count = 1
    interface_version = INTERFACE_VERSION
    evaluation_env: "tuple[EnvFactory, Spaces] | None" = None  # if evaluation has other kwargs or wrappers

    def sample(self) -> ResetSample:
        raise NotImplementedError

    def batch(self, spaces: Spaces, size: int, step_cap: int | None = None) -> EnvBatch:
        raise NotImplementedError

    def for_evaluation(self) -> "EnvFactory":
        """A factory whose games do not end at lost lives, and whose `step_cap` replaces the time limit."""
        factory = copy.copy(self if self.evaluation_env is None else self.evaluation_env[0])
        factory.indices, factory.is_for_evaluation = self.indices, True
        return factory

    def offset_indices(self, count: int) -> Self:
        """Returns a factory without the first `count` indices."""
        factory = copy.copy(self)
        factory.indices = self.indices[count:]
        return factory
