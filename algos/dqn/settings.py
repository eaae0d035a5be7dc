"""The settings of the Q-learning family."""

from dataclasses import dataclass
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework.config.algo import EpsilonSettings, HeldNoiseSettings, RecurrentSettings, ReplaySettings
from noisyrl.framework.config.fields import Condition, setting

DUELING = Condition("algo.dueling", "true", bool)
INDEXED = Condition("algo.noise", "indexed", lambda noise: noise == "indexed")
MUNCHAUSEN = Condition("algo.munchausen", "true", bool)
SINGLE_VALUED = Condition("algo.distribution", "none", lambda kind: kind == "none")
DISTRIBUTIONAL = Condition("algo.distribution", "not none", lambda kind: kind != "none")
CATEGORICAL = Condition("algo.distribution", "categorical", lambda kind: kind == "categorical")


@dataclass
class HeadSettings(RecurrentSettings):
    """For the `q` network."""

    dueling: bool = setting(False, "Split Q into a state value and advantages.")
    shared_body: bool = setting(True, "The value and the advantages share the hidden layers.", only_if=DUELING)
    index_size: int = setting(4, "The length of a noise index.", at_least=1, at_most=1000, only_if=INDEXED)
    index_prior_scale: float = setting(
        1.0,
        "The standard deviation of Q before any data, in rewards times `reward_scale`.",
        at_least=0,
        only_if=INDEXED,
        search="log:0.1..3",
    )
    index_candidates: int = setting(
        4,
        "Actions and targets use the highest value under this many indices.",
        at_least=1,
        at_most=1000,
        only_if=INDEXED,
        search=[1, 2, 4],
    )
    index_threshold: float = setting(
        0.05,
        "Actions and targets subtract this fraction of the prior's scale from each standard deviation.",
        at_least=0,
        at_most=0.99,
        only_if=INDEXED,
        search="0..0.3",
    )
    index_pairs: int = setting(
        2, "The loss is averaged over this many indices and their negatives.", at_least=1, at_most=1000, only_if=INDEXED
    )
    index_target_noise: float = setting(
        0.0, "The standard deviation of Q that remains after one visit.", at_least=0, only_if=INDEXED
    )


@dataclass
class TargetSettings(HeadSettings, ReplaySettings, HeldNoiseSettings):
    """The settings of the DQN loss, independent of exploration."""

    double_q: bool = setting(False, "The online network selects the next action; the target network evaluates it.")
    td_loss: str = setting(
        "squared", "The loss function of the TD error.", choices=("huber", "squared"), only_if=SINGLE_VALUED
    )
    distribution: str = setting(
        "none",
        "Learn the distribution of returns, not only its mean.",
        choices=("none", "categorical", "quantile", "implicit"),
    )
    atoms: int = setting(51, "The number of atoms or quantiles.", at_least=2, at_most=1000, only_if=DISTRIBUTIONAL)
    value_range: float = setting(
        10.0, "The half-width of the support around 0, in rewards times `reward_scale`.", above=0, only_if=CATEGORICAL
    )
    munchausen: bool = setting(False, "Add the action's log-probability to its reward, and use a soft target.")
    munchausen_alpha: float = setting(0.9, "Multiplies that bonus.", at_least=0, at_most=1, only_if=MUNCHAUSEN)
    munchausen_floor: float = setting(
        -1.0, "The lower bound of the temperature times the log-probability.", at_most=0, only_if=MUNCHAUSEN
    )

    def check(self) -> None:
        super().check()
        if self.distribution == "implicit" and not self.hidden:
            raise UsageError("algo.distribution=implicit needs a hidden layer, but algo.hidden is [].")

    def compute_temperature(self, progress: Any) -> Any:
        """Returns the entropy weight of a soft target, or None for a greedy one."""
        return None

    @property
    def max_scaled_return(self) -> float:
        default = super().max_scaled_return
        return min(default, self.value_range) if self.distribution == "categorical" else default


@dataclass
class DQNSettings(TargetSettings, EpsilonSettings):
    munchausen_temperature: float = setting(
        0.03,
        "The entropy weight, in rewards times `reward_scale`.",
        above=0,
        only_if=MUNCHAUSEN,
        search="log:0.003..0.1",
    )

    def compute_temperature(self, progress: Any) -> float | None:
        return self.munchausen_temperature if self.munchausen else None
