"""The data types that pass between components."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from noisyrl.envs.observations import Arrays

OBS = "obs/"
NEXT_OBS = "next_obs/"
NOISE = "noise"
WEIGHT = "weight"  # the importance weight of each row, from a replay that expects priorities
REPLAY_INDEX = "replay_index"
PRIORITY = "priority"
LOG_PROB = "log_prob"
BURN_IN = "burn_in/"  # prefixes the steps [time, sequence] that precede a replay's sequences
LAST_ROW = "memory/last_row"  # for each row of such a batch, the row of the last reward in its n-step sum


class Episode(NamedTuple):
    step: int  # within its fragment, then within the run
    score: float
    length: int
    stream: int
    info: dict[str, float] | None = None  # by the keys of `env.info_keys`, if there are any; NaN if missing


@dataclass(slots=True)
class Fragment:
    """Consecutive transitions, as [time, env] arrays."""

    observations: Arrays  # [time + 1, env, ...]; after an episode's end comes the first of the next
    actions: NDArray[Any]  # indices, or vectors [time, env, entries]
    rewards: NDArray[np.float32]  # not scaled; with an explorer's bonus, if there is one
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    final_observations: Arrays  # [ended episode, ...], in the order of `terminated | truncated`; empty if none ended
    streams: tuple[int, ...]  # per environment; only steps with the same stream id are joined
    version: int = 0  # the update count of the weights that acted
    extras: Arrays = field(default_factory=dict)  # [time, env, ...], from the policy
    noise: NDArray[np.float32] | None = None  # [env, noise size], if the gradient must be taken under the acting noise
    first_stacks: Arrays = field(default_factory=dict)  # at time 0, for a buffer that keeps no earlier frames
    episodes: list[Episode] = field(default_factory=list)
    raw_rewards: NDArray[np.float32] | None = None  # if `rewards` has a bonus
    is_valid: NDArray[np.bool_] | None = None  # as in `StepResult`; nothing may learn from a step where it is false

    @property
    def step_count(self) -> int:
        return self.rewards.size


@dataclass(frozen=True)
class Batch:
    """The input of a loss. Leading dimensions are [batch] from a replay, and [time, env] from a rollout."""

    obs: dict[str, Tensor]
    action: Tensor
    reward: Tensor  # scaled; from a replay, the discounted sum of up to n_step rewards
    discount: Tensor  # the weight of next_obs's value: gamma to the number of steps, or 0 after termination
    next_obs: dict[str, Tensor]  # never from another episode
    extras: dict[str, Tensor]  # from the policy; a rollout adds "ended" and "stream"; `prepare` adds its own
    progress: Tensor  # the fraction of the run that is done, for schedules

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            hint = " `discount` is 0 after termination." if name.startswith(("done", "termin", "trunc")) else ""
            raise AttributeError(f"A batch has no '{name}', only {', '.join(self.__dataclass_fields__)}.{hint}")

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], reward_scale: Tensor, progress: Tensor) -> "Batch":
        extras = dict(tensors)

        def pop_observation(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): extras.pop(key) for key in tensors if key.startswith(prefix)}

        obs, next_obs = pop_observation(OBS), pop_observation(NEXT_OBS)
        action, reward, discount = extras.pop("action"), extras.pop("reward"), extras.pop("discount")
        return cls(obs, action, reward * reward_scale, discount, next_obs, extras, progress)


class Gradients(NamedTuple):
    """A worker's contribution to one update."""

    flat: NDArray[np.float32]
    metrics: dict[str, Any]
    buffers: dict[str, NDArray[Any]]  # those that the pass changed, such as BatchNorm's
