"""Scores a policy on separate environments and seeds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from noisyrl.envs.batch import Mask
from noisyrl.envs.info import InfoAccumulator
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.validation import InvalidEnvOutput
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.columns import SCORE_COLUMNS, get_mean_column, parse_info_keys
from noisyrl.framework.networks.network import Model
from noisyrl.framework.registry import register
from noisyrl.framework.seeding import Seed, SeedName, derive_seed, fork_global_rngs, seed_generator

DEFAULT_STEP_CAP = 10_000


@dataclass(frozen=True)
class Score:
    returns: list[float]
    lengths: list[int]
    step_cap: int | None = None
    info: dict[str, list[float]] = field(default_factory=dict)  # each episode's value of each of `env.info_keys`

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)

    @property
    def std_return(self) -> float:
        return pstdev(self.returns)

    @property
    def min_return(self) -> float:
        return min(self.returns)

    @property
    def max_return(self) -> float:
        return max(self.returns)

    @property
    def mean_length(self) -> float:
        return fmean(self.lengths)

    @property
    def info_means(self) -> dict[str, float]:
        """`mean_K` for each info key K. It is NaN if any episode lacks K."""
        return {get_mean_column(key): fmean(values) for key, values in self.info.items()}

    @property
    def columns(self) -> dict[str, float]:
        """Its row of evals.csv."""
        return {name: getattr(self, name) for name in SCORE_COLUMNS} | self.info_means

    def to_json(self) -> dict[str, Any]:
        """The columns, and each episode's values. A missing value is None."""
        info = {key: list(map(replace_nan_with_none, values)) for key, values in self.info.items()}
        columns = {name: replace_nan_with_none(value) for name, value in self.columns.items()}
        return columns | {"returns": self.returns, "lengths": self.lengths, "info": info}

    @property
    def capped(self) -> int:
        """How many episodes were ended by `step_cap`."""
        return sum(length == self.step_cap for length in self.lengths)

    def describe_step_cap(self) -> str:
        return (
            f"{self.capped} of {len(self.lengths)} evaluation episodes were ended at the cap of "
            f"{self.step_cap:,} steps (eval.max_episode_steps)."
        )


def replace_nan_with_none(value: float) -> float | None:
    """JSON has no NaN, and a CSV file shows None as an empty cell."""
    return None if math.isnan(value) else value


@contextmanager
def _add_evaluation_context() -> Iterator[None]:
    try:
        yield
    except InvalidEnvOutput as error:
        raise InvalidEnvOutput(f"{error} It was running an evaluation.") from None


@register("tester", "episodic")
class Tester:
    """Runs `episodes` episodes per call. Each environment runs a fixed number, so short ones are not favoured."""

    def __init__(self, blueprint: Blueprint, factory: EnvFactory, network: Model, episodes: int) -> None:
        config = blueprint.config
        if factory.evaluation_env is not None:
            blueprint = replace(blueprint, spaces=factory.evaluation_env[1])
        self._step_cap = config.eval.max_episode_steps or (None if blueprint.spaces.time_limit else DEFAULT_STEP_CAP)
        # A user who asks for one environment may be unable to afford more.
        size = min(episodes, 1 if config.env.num_envs == 1 else 2 * config.env.num_envs, len(factory.indices))
        if (vector := blueprint.spaces.vector) is not None and vector.fixed_env_count:
            size = vector.fixed_env_count  # those beyond `episodes` are never active
        self._episode_counts = np.array([len(range(env_index, episodes, size)) for env_index in range(size)])
        if not blueprint.is_fused:  # a fused run is so fast that traced evaluations would take most of its time
            blueprint = replace(blueprint, engine=blueprint.engine.without_compiler())
        self._policy: Policy = blueprint.build(
            "policy", network, size, blueprint.seed(SeedName.TESTER), exploring=False
        )
        self._envs = factory.for_evaluation().batch(blueprint.spaces, size, self._step_cap)
        self._first_seed: Seed | None = None
        self._info = InfoAccumulator(parse_info_keys(config), size, blueprint.validates_info_keys)
        if self._info.keys:
            self._envs.track_info(self._info)

    def evaluate(self, seed: Seed) -> Score:
        """It leaves training's generators unchanged. Environments keep the state that outlives their episodes."""
        returns: list[float] = []
        lengths: list[int] = []
        info: dict[str, list[float]] = {}
        remaining_counts, observation = self._episode_counts.copy(), self._envs.result.observation
        is_first: Mask | None = np.ones(len(remaining_counts), bool)
        is_active, episode_count = None if remaining_counts.all() else remaining_counts > 0, remaining_counts.sum()
        self._first_seed = self._first_seed or seed
        seed_generator(self._policy.generator, derive_seed(seed, SeedName.POLICY))
        with fork_global_rngs(derive_seed(seed, SeedName.GLOBALS)), _add_evaluation_context():
            self._envs.reset(derive_seed(seed, SeedName.ENVS))
            while len(returns) < episode_count:
                result = self._envs.step(self._policy.act(observation, is_first)[0], is_active)
                is_first = result.is_first if result.may_have_flags else None
                if is_first is not None:
                    returns += result.game_return[result.is_game_over].tolist()
                    lengths += result.game_length[result.is_game_over].tolist()
                    for key, values in result.game_info.items():
                        info.setdefault(key, []).extend(values[result.is_game_over].tolist())
                    remaining_counts -= result.is_game_over
                    is_active = remaining_counts > 0
        self._info.validate_keys()
        return Score(returns, lengths, self._step_cap, info)

    def state_dict(self) -> dict[str, Any] | None:
        if (seed := self._first_seed) is None:
            return None
        return {"first_seed": [seed.entropy, seed.spawn_key], "envs": self._envs.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        entropy, spawn_key = state["first_seed"]
        self._first_seed = seed = Seed(entropy, spawn_key=spawn_key)
        with fork_global_rngs(derive_seed(seed, SeedName.GLOBALS)):
            self._envs.reset(derive_seed(seed, SeedName.ENVS))
            self._envs.restore(state["envs"])  # no episode is in progress, so none can be lost

    def close(self) -> None:
        self._envs.close()
