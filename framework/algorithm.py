"""The base class of algorithm plugins."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError
from noisyrl.framework.config.algo import AlgoSettings
from noisyrl.framework.config.fields import Search
from noisyrl.framework.data import Batch

# A tensor, or named tensors whose means are logged, of which "loss" is the one to minimise. A prioritised replay needs
# a loss per row. It uses "priority" as the new priorities, or else the magnitude of the loss.
Loss = Tensor | Mapping[str, Tensor]


def get_loss_terms(loss: Loss, batch: Batch) -> dict[str, Tensor]:
    """Returns `loss` as named tensors. Raises UsageError for common mistakes in a loss function."""
    terms = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
    if not isinstance(main_loss := terms.get("loss"), Tensor):
        raise UsageError("A loss must return a tensor, or a dict with a tensor under 'loss'.")
    if not main_loss.requires_grad:
        raise UsageError("The loss has no gradient. Check for torch.no_grad() or use of only the target network.")
    batch_shape = batch.reward.shape
    if batch.reward.numel() > 1 and main_loss.shape == batch_shape + batch_shape:
        raise UsageError(
            f"The loss has the shape {list(main_loss.shape)}, for a batch of {list(batch_shape)}. "
            "A tensor with an extra axis of size 1, as from keepdim=True, was broadcast against the others."
        )
    return {name: torch.as_tensor(term, device=main_loss.device) for name, term in terms.items()}


@dataclass(frozen=True)
class Phase:
    """One optimiser step of an update."""

    loss: Callable[[Any, Any, Batch], Loss]
    parameters: Callable[[nn.Module], Iterable[nn.Parameter]] = nn.Module.parameters
    name: str = ""  # prefixes its columns in metrics.csv
    lr: float | None = None  # None is algo.lr
    period: int = 1  # in updates


class Algorithm:
    """Typed settings, a loss, and a choice of components.

    `defaults` holds config keys. It is merged over those of the base classes, and under presets and overrides.
    `defaults_when` holds further ones by a key and its value, such as `("algo.noise", "indexed")`.
    `search` is merged likewise. It sets a key's search space for `noisyrl tune`; None excludes the key.
    """

    Settings: ClassVar[type[AlgoSettings]] = AlgoSettings
    defaults: ClassVar[Mapping[str, Any]] = {}
    defaults_when: ClassVar[Mapping[tuple[str, Any], Mapping[str, Any]]] = {}
    search: ClassVar[Mapping[str, Search]] = {}
    action_kinds: ClassVar[frozenset[str]] = frozenset({"discrete"})
    gradients_in_workers: ClassVar[bool] = False
    is_value_based: ClassVar[bool] = False  # if true, the network's scores are Q-values
    policy_extras: ClassVar[tuple[str, ...]] = ()  # what the policy must store with each action

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def network_methods(self) -> tuple[str, ...]:
        """The attributes that the losses use. A network that lacks one is rejected."""
        return ()

    def check(self, spaces: Spaces) -> None:
        """Raises UsageError if the algorithm does not support `spaces`."""

    def get_metric_limits(self) -> dict[str, float]:
        """The `epochs` learner drops a rollout after an update in which one of these terms of the loss is higher."""
        return {}

    def prepare(self, online: Any, batch: Batch) -> dict[str, Tensor]:
        """Additional `batch.extras`, such as returns. Runs once, without gradients, before any update on `batch`."""
        return {}

    def loss(self, online: Any, target: Any, batch: Batch) -> Loss:
        """A pure function of `self.settings` and tensors. `target` is None unless the settings have a target."""
        raise NotImplementedError

    def phases(self) -> list[Phase]:
        """The steps of one update, in order."""
        return [Phase(self.loss)]

    @classmethod
    def get_defaults(cls, chosen: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`chosen` holds the values of presets and overrides, which `defaults_when` may depend on."""
        values = cls._merge_inherited("defaults") | dict(chosen or {})
        defaults: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            defaults |= vars(base).get("defaults", {})
            for (key, value), further in vars(base).get("defaults_when", {}).items():
                defaults |= further if values.get(key) == value else {}
        return defaults

    @classmethod
    def get_search_spaces(cls) -> dict[str, Search]:
        return cls._merge_inherited("search")

    @classmethod
    def _merge_inherited(cls, name: str) -> dict[str, Any]:
        return {key: value for base in reversed(cls.__mro__) for key, value in vars(base).get(name, {}).items()}
