"""The base class of exploration plugins. `explorer.name` adds one to any algorithm."""

from typing import Any, ClassVar

from torch import Tensor

from noisyrl.envs.spaces import Spaces
from noisyrl.framework.algorithm import Loss
from noisyrl.framework.config.schema import ExplorerSettings
from noisyrl.framework.data import Batch
from noisyrl.framework.networks.network import Model


class Explorer(Model):
    """Adds an intrinsic reward to the training reward. Reported returns exclude it.

    It is a torch module. The driver trains its parameters and buffers, saves them, and sends them to the workers.
    """

    Settings: ClassVar[type[ExplorerSettings]] = ExplorerSettings

    def __init__(self, settings: Any, spaces: Spaces) -> None:
        super().__init__()
        self.settings = settings

    def initial_memory(self) -> dict[str, Tensor]:
        """The per-environment state at the start of each episode."""
        return {}

    def bonus(self, step: Batch, memory: dict[str, Tensor]) -> Tensor:
        """[env]: the intrinsic reward for one step of each environment. Runs in the collector, without gradients.

        It may write into the tensors of `memory`, each [env, ...], but not into the module's tensors.
        """
        raise NotImplementedError

    def loss(self, steps: Batch) -> Loss | None:
        """The loss on [time, env] `steps`, computed in the driver. A separate Adam optimiser minimises it.

        It may also write into the module's buffers, such as counts. With no parameters to train, it returns None.
        """
        return None
