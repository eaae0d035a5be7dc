"""The buffer of on-policy algorithms: fragments become one [time, env] batch, which is returned once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.batch import Mask
from noisyrl.envs.frames import push_frames
from noisyrl.envs.observations import Arrays
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.data import NEXT_OBS, NOISE, OBS, Fragment
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import SeedName, derive_seed


@register("replay", "rollout")
class RolloutBuffer:
    """Unless workers compute the gradients, a batch concatenates one fragment per worker."""

    is_on_policy, supports_prefetch, skips_reset_steps = True, False, True
    max_batch_count, nbytes, transition_count = 1, 0, 0

    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config
        if blueprint.spaces.has_reset_steps and config.algo.rollout_steps < 2:
            raise UsageError(
                f"algo.rollout_steps must be at least 2: env.id={config.env.id} has next-step autoreset, "
                "so a rollout of one step may hold no transition."
            )
        self._gamma, self._seed = config.algo.gamma, config.train.seed
        self._fragments_per_batch = blueprint.batch_env_count // blueprint.config.env.num_envs
        self._pending: list[Arrays] = []

    def add(self, fragment: Fragment) -> None:
        self._pending.append(replace_reset_steps(convert_to_batch(fragment, self._gamma), fragment, self._seed))

    def sample_batches(self, batch_count: int, progress: float) -> list[Arrays]:
        count = self._fragments_per_batch
        if len(self._pending) < count:
            return []
        parts, self._pending = self._pending[:count], self._pending[count:]
        if count == 1:
            return parts
        return [{name: np.concatenate([part[name] for part in parts], int(name != NOISE)) for name in parts[0]}]

    def update_priorities(self, indices: NDArray[Any], priorities: NDArray[Any]) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"pending": self._pending} if self._pending else {}

    def load_state_dict(self, state: dict[str, Any], continues: bool = True) -> None:
        self._pending = state.get("pending", [])


def convert_to_batch(fragment: Fragment, gamma: float) -> Arrays:
    """Returns [time, env, ...] arrays, and the noise as [env, noise size]."""
    ended = fragment.terminated | fragment.truncated
    batch: Arrays = {
        **fragment.extras,
        "action": fragment.actions,
        "reward": fragment.rewards,
        "discount": np.float32(gamma) * ~fragment.terminated,
        "ended": ended,
        "stream": np.array(fragment.streams)[None].repeat(len(ended), 0),
    }
    if fragment.noise is not None:
        batch[NOISE] = fragment.noise
    for name, frames in fragment.observations.items():
        observation, next_observation = frames[:-1], frames[1:].copy()
        if fragment.final_observations:
            next_observation[ended] = fragment.final_observations[name]
        if name in fragment.first_stacks:
            observation, next_observation = _stack_frames(fragment.first_stacks[name], frames, next_observation, ended)
        batch[OBS + name], batch[NEXT_OBS + name] = observation, next_observation
    return batch


def replace_reset_steps(batch: Arrays, fragment: Fragment, seed: int) -> Arrays:
    """Returns `batch` with each reset step replaced by a random valid step, so that a loss needs no mask.

    The copy stays marked as `ended`, which makes it a one-step transition that no return crosses. It comes from the
    same environment, and so was taken under the same noise, unless that environment has no valid step.
    """
    is_valid = fragment.is_valid
    if is_valid is None or is_valid.all():
        return batch
    length, env_count = is_valid.shape
    candidates = np.arange(is_valid.size).reshape(length, env_count).T[is_valid.T]  # grouped by environment
    counts = is_valid.sum(0)
    starts, counts = np.where(counts, counts.cumsum() - counts, 0), np.where(counts, counts, len(candidates))
    # Seeded by the fragment, so that there is no generator to save on a worker.
    rng = np.random.default_rng(derive_seed(seed, SeedName.RESET_STEPS, fragment.streams[0], fragment.version))
    times, env_indices = (~is_valid).nonzero()
    sources = np.divmod(candidates[starts[env_indices] + rng.integers(counts[env_indices])], env_count)
    replaced = {name: array.copy() for name, array in batch.items() if name not in ("ended", "stream", NOISE)}
    for array in replaced.values():
        array[times, env_indices] = array[sources]
    return batch | replaced


def _stack_frames(stacks: Any, frames: Any, next_frames: Any, ended: Mask) -> tuple[Any, Any]:
    """Returns the stacks before and after each step, [time, env, frame, ...], given the `stacks` at time 0."""
    before, after = [], []
    for time in range(len(next_frames)):
        before.append(stacks)
        after.append(push_frames(stacks, next_frames[time]))
        stacks = push_frames(stacks, frames[time + 1], ended[time]) if ended[time].any() else after[-1]
    return np.stack(before), np.stack(after)
