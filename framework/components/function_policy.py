"""Acts with a plain function of one observation, such as a hand-written rule."""

from typing import Any

from numpy.typing import NDArray

from noisyrl.envs.batch import Mask
from noisyrl.envs.composite_actions import encode_action
from noisyrl.envs.masks import MASK, is_allowed
from noisyrl.envs.observations import Arrays
from noisyrl.envs.trees import build_tree
from noisyrl.envs.validation import InvalidValue, format_value
from noisyrl.errors import UsageError
from noisyrl.framework.action_layout import ACTION_KINDS
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.baselines import Baseline, find_baseline
from noisyrl.framework.networks.network import Model
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import Seed


@register("policy", "function")
class FunctionPolicy(Policy):
    """The function gets the newest frame, as the agent does: floats are float32, and flags are uint8."""

    action_kinds = ACTION_KINDS
    function: Baseline | None = None  # None is `algo.function`

    def __init__(self, blueprint: Blueprint, network: Model, size: int, seed: Seed, exploring: bool) -> None:
        super().__init__(blueprint, network, size, seed, exploring)
        self._function = type(self).function or find_baseline(self.settings.function)
        self._size = size

    def act(self, observations: Arrays, is_first: Mask | None = None) -> tuple[NDArray[Any], Arrays]:
        codec, action_codec = self.blueprint.spaces.observations, self.blueprint.spaces.actions
        paths, actions = [leaf.path for leaf in codec.leaves.values()], action_codec.allocate(self._size)
        for index in range(self._size):
            action = self._function(build_tree(paths, [observations[name][index].copy() for name in codec.leaves]))
            try:
                actions[index] = encode_action(action_codec, action)
                if codec.masked_actions and not is_allowed(
                    codec.masked_actions, observations[MASK][index], actions[index]
                ):
                    raise InvalidValue("The action mask forbids it.")
            except InvalidValue as error:
                name = getattr(self._function, "__name__", "The baseline")
                raise UsageError(f"{name} returned {format_value(action)}. {error}") from None
        return actions, {}
