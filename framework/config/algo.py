"""The `algo` settings that the framework's components read. An algorithm subclasses the ones that it needs."""

from dataclasses import dataclass, replace
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework.config.fields import Condition, Scheduling, setting

NOISY = Condition("algo.noise", "not none", lambda noise: noise not in (None, "none"))
NOISELESS = Condition("algo.noise", "none", lambda noise: noise in (None, "none"))
USES_EPSILON = replace(NOISELESS, alternative=Condition("algo.epsilon_with_noise", "true", bool))
LAYER_NOISE = Condition("algo.noise", "factorised or independent", lambda noise: noise in ("factorised", "independent"))
FACTORISED = Condition("algo.noise", "factorised", lambda noise: noise == "factorised")
NORMALISED = Condition("algo.normalise_observations", "true", bool)
RECURRENT = Condition("algo.recurrent", "set", lambda kind: kind is not None)
PLAIN_ENCODER = Condition("algo.encoder", "plain", lambda encoder: encoder == "plain")
IMPALA = Condition("algo.encoder", "impala", lambda encoder: encoder == "impala")
ADAM = Condition("algo.optimiser", "adam or adamw", lambda optimiser: optimiser in ("adam", "adamw"))
ADAMW = Condition("algo.optimiser", "adamw", lambda optimiser: optimiser == "adamw")
RMSPROP = Condition("algo.optimiser", "an rmsprop", lambda optimiser: optimiser not in ("adam", "adamw"))
LR_SCHEDULING = Scheduling(is_tensor=False, factor_fields=("final_lr_factor",), may_be_zero=True)
# A plugin's replay may subclass either built-in one, so both conditions hold for it.
UNIFORM = Condition("components.replay", "uniform", lambda replay: replay not in ("prioritised", "rollout"))
PRIORITISED = Condition("components.replay", "prioritised", lambda replay: replay not in ("uniform", "rollout"))


@dataclass
class AlgoSettings:
    name: str = setting("", "The registered algorithm.")
    gamma: float = setting(0.99, "The discount factor.", at_least=0, at_most=1, search=[0.95, 0.98, 0.99, 0.995])
    rollout_steps: int = setting(4, "Steps per environment in each rollout.", at_least=1)

    def count_planned_updates(self, total_steps: int, num_envs: int) -> int:
        return total_steps // (self.rollout_steps * num_envs)

    def check(self) -> None:
        """Raises UsageError for an invalid combination of values."""

    @property
    def is_noisy(self) -> bool:
        return getattr(self, "noise", "none") != "none"


@dataclass
class NetworkSettings(AlgoSettings):
    hidden: list[int] = setting(
        [64, 64], "The widths of the hidden layers.", at_least=1, at_most=65_536, search=[[64, 64], [128, 128]]
    )
    encoder: str = setting("plain", "The kind of convolutions on an image.", choices=("plain", "impala"))
    convolutions: list[list[int]] = setting(
        [],
        "[filters, kernel, stride] of each layer on an image. [] depends on its size.",
        at_least=1,
        at_most=4096,
        only_if=PLAIN_ENCODER,
    )
    impala_channels: list[int] = setting(
        [16, 32, 32], "The channels of each stage, which halves the image.", at_least=1, at_most=4096, only_if=IMPALA
    )
    spectral_norm: bool = setting(False, "Normalise each residual convolution's spectral norm to 1.", only_if=IMPALA)
    final_pool: bool = setting(False, "Halve the last stage's output by max pooling.", only_if=IMPALA)
    activation: str = setting("relu", "Follows each hidden layer.", choices=("relu", "tanh", "elu", "gelu"))
    layer_norm: bool = setting(True, "LayerNorm in each hidden layer.")
    normalise_observations: bool = setting(True, "Standardise inputs by their running mean and variance.")
    normalise_pixels: bool = setting(False, "Standardise each pixel of an image separately.", only_if=NORMALISED)
    reward_scale: float | None = setting(
        None,
        "Multiplies rewards for learning only. null scales the largest discounted return so far to 10, "
        "but ignores outliers and does not magnify small sparse rewards.",
        above=0,
    )
    optimiser: str = setting("adam", "The optimiser.", choices=("adam", "adamw", "rmsprop", "centred_rmsprop"))
    adam_beta1: float = setting(0.9, "The decay of the mean gradient.", at_least=0, at_most=0.9999, only_if=ADAM)
    adam_epsilon: float = setting(1e-8, "Added to the square root.", at_least=1e-30, only_if=ADAM)
    weight_decay: float = setting(
        0.01,
        "Each update shrinks the weights by this times the rate.",
        at_least=0,
        only_if=ADAMW,
        search="log:1e-3..0.1",
    )
    rmsprop_decay: float = setting(
        0.95, "The decay of the moving averages.", at_least=0, at_most=0.9999, only_if=RMSPROP
    )
    rmsprop_epsilon: float = setting(1e-5, "Added under the square root.", at_least=1e-30, only_if=RMSPROP)
    lr: float = setting(1e-3, "The learning rate.", above=0, search="log:1e-4..1e-2", scheduled=LR_SCHEDULING)
    final_lr_factor: float = setting(1.0, "The rate decays linearly to this fraction of `lr`.", at_least=0, at_most=1)
    max_grad_norm: float | None = setting(10.0, "Clips the gradient's norm. null does not clip.", above=0)
    noise: str = setting(
        "none", "The kind of parameter noise.", choices=("none", "factorised", "independent", "indexed")
    )
    sigma0: float | None = setting(
        None,
        "The initial noise scale. null is the paper's: 0.5 factorised, 0.017 independent.",
        above=0,
        only_if=LAYER_NOISE,
        search=lambda settings: "log:0.1..2" if settings.noise == "factorised" else "log:0.005..0.2",
    )
    plain_layers: int = setting(0, "How many layers, from the input, have no noise.", at_least=0, only_if=LAYER_NOISE)
    separate_bias: bool = setting(
        False, "The bias has a separate noise sample, as in the JoyRL book.", only_if=FACTORISED
    )

    @property
    def max_scaled_return(self) -> float:
        """The value to which automatic reward scaling maps the largest return."""
        return 10.0

    def check(self) -> None:
        super().check()
        if any(len(layer) != 3 for layer in self.convolutions):
            raise UsageError("algo.convolutions takes [filters, kernel, stride] for each layer, as in [[16,3,1]].")
        if not self.impala_channels:
            raise UsageError("algo.impala_channels needs at least one stage, as in [16].")
        if self.noise == "indexed" and not hasattr(self, "index_size"):
            raise UsageError(f"algo.noise=indexed perturbs Q-values, which {self.name} lacks. Use factorised.")
        if LAYER_NOISE.test(self.noise) and self.plain_layers > len(self.hidden):
            raise UsageError(
                f"algo.plain_layers={self.plain_layers} leaves no noisy layer with algo.hidden={self.hidden}."
            )


@dataclass
class RecurrentSettings(NetworkSettings):
    """Lets the encoder have memory."""

    recurrent: str | None = setting(None, "The kind of memory. null has none.", choices=("gru", "lstm"))
    recurrent_size: int = setting(
        64, "Its number of units.", at_least=1, at_most=65_536, only_if=RECURRENT, search=[32, 64, 128]
    )
    sequence_steps: int = setting(
        32, "The most steps that a gradient passes through.", at_least=1, at_most=1024, only_if=RECURRENT
    )

    def count_sequence_steps(self) -> int:
        """The longest sequences, up to `sequence_steps`, that the rows of an update can be cut into."""
        row_count = getattr(self, "batch_size", self.rollout_steps // getattr(self, "minibatches", 1))
        return max(length for length in range(1, self.sequence_steps + 1) if row_count % length == 0)

    def check(self) -> None:
        super().check()
        if self.recurrent and self.rollout_steps % (count := getattr(self, "minibatches", 1)):
            raise UsageError(
                f"With algo.recurrent, algo.rollout_steps={self.rollout_steps} must be a multiple of "
                f"algo.minibatches={count}."
            )


def make_recurrent_defaults(defaults: dict[str, Any]) -> dict[tuple[str, Any], dict[str, Any]]:
    """Returns entries of `Algorithm.defaults_when`."""
    return {("algo.recurrent", kind): defaults for kind in ("gru", "lstm")}


@dataclass
class BatchNormSettings(NetworkSettings):
    """Puts batch renormalisation before each linear layer."""

    batch_norm_momentum: float = setting(0.01, "The weight of a batch in the running statistics.", above=0, at_most=1)
    batch_norm_warmup: int = setting(
        100_000, "Batches of plain batch normalisation, before renormalisation.", at_least=0, at_most=10_000_000
    )


@dataclass
class HeldNoiseSettings(NetworkSettings):
    """Separates the noise for acting from the noise for learning. Without these, both use one sample."""

    noise_hold: str = setting(
        "step",
        "How long each environment keeps its noise while acting.",
        choices=("step", "episode", "rollout", "update"),
        only_if=NOISY,
        search=["step", "episode"],
    )
    noise_hold_steps: int | None = setting(
        None, "Noise is also resampled at this interval, for episodes that never end.", at_least=1, only_if=NOISY
    )
    noise_floor: float = setting(
        0.0,
        "The minimum noise scale while collecting, as a fraction of its initial value.",
        at_least=0,
        only_if=LAYER_NOISE,
    )


@dataclass
class EpsilonSettings(AlgoSettings):
    """For the `greedy` policy."""

    epsilon_start: float = setting(
        1.0,
        "The initial probability of a random action.",
        at_least=0,
        at_most=1,
        only_if=USES_EPSILON,
        scheduled=Scheduling(is_tensor=False, name="epsilon", end_fields=("epsilon_end",)),
    )
    epsilon_end: float = setting(
        0.05,
        "The final probability of a random action.",
        at_least=0,
        at_most=1,
        only_if=USES_EPSILON,
        search=lambda settings: "0..0.1" if settings.epsilon_start else None,
    )
    epsilon_spread: float = setting(
        0.0,
        "Environment i of n, over all workers, raises epsilon to the power 1 + spread * i / (n - 1), as in Ape-X.",
        at_least=0,
        only_if=USES_EPSILON,
    )
    epsilon_fraction: float = setting(
        0.2,
        "The fraction of the run over which epsilon decays.",
        above=0,
        at_most=1,
        only_if=USES_EPSILON,
        search=lambda settings: "log:0.05..0.8" if settings.epsilon_start else None,
    )
    epsilon_with_noise: bool = setting(False, "Take random actions as well as using noise.", only_if=NOISY)

    @property
    def uses_epsilon(self) -> bool:
        return self.epsilon_with_noise or not self.is_noisy

    def epsilon(self, progress: float) -> float:
        fraction = min(1.0, progress / self.epsilon_fraction)
        return max(0.0, self.epsilon_start + fraction * (self.epsilon_end - self.epsilon_start))


@dataclass
class BufferSettings(NetworkSettings):
    """For the `uniform` and `prioritised` replays."""

    batch_size: int = setting(128, "Transitions per update.", at_least=1, at_most=1_000_000, search=[64, 128, 256])
    buffer_size: int = setting(100_000, "The replay's capacity, in transitions.", at_least=1)
    learning_starts: int = setting(1000, "Steps before the first update.", at_least=0)
    updates_per_step: float = setting(0.25, "Updates per step. May be a fraction.", above=0, search=[0.125, 0.25, 0.5])
    n_step: int = setting(1, "Rewards summed before a target bootstraps.", at_least=1, at_most=1000, search=[1, 3, 5])
    burn_in_steps: int = setting(
        8, "Earlier steps that refresh a sequence's stored state.", at_least=0, at_most=1024, only_if=RECURRENT
    )
    draw_ahead: float = setting(
        0.01,
        "In one process, batches are prefetched, so they may omit this fraction of the newest steps.",
        at_least=0,
        at_most=0.5,
        only_if=UNIFORM,
    )
    priority_alpha: float = setting(
        0.6,
        "Steps are sampled in proportion to priority to this power.",
        at_least=0,
        at_most=1,
        only_if=PRIORITISED,
        search="0.3..0.8",
    )
    priority_beta: float = setting(
        0.4,
        "The initial importance sampling exponent.",
        at_least=0,
        at_most=1,
        only_if=PRIORITISED,
        scheduled=Scheduling(end_fields=("priority_beta_end",)),
    )
    priority_beta_end: float = setting(
        1.0, "The exponent moves linearly to this value.", at_least=0, at_most=1, only_if=PRIORITISED
    )

    def count_planned_updates(self, total_steps: int, num_envs: int = 1) -> int:
        # 1e-6 prevents rounding from dropping an update at a ratio such as 0.1.
        return int(max(0, total_steps - self.learning_starts) * self.updates_per_step + 1e-6)


@dataclass
class TargetNetworkSettings(NetworkSettings):
    """For a target network."""

    target_sync_updates: int = setting(1, "Updates between target network syncs.", at_least=1)
    target_tau: float = setting(
        0.1,
        "The Polyak averaging coefficient. 1 is a copy.",
        above=0,
        at_most=1,
        search=lambda settings: "log:0.005..0.3" if settings.target_tau < 1 else None,
    )


@dataclass
class ReplaySettings(TargetNetworkSettings, BufferSettings):
    """For a replay and a target network."""


@dataclass
class EpochSettings(NetworkSettings):
    """For the `epochs` learner."""

    epochs: int = setting(4, "Passes over each rollout.", at_least=1, search="2..10")
    minibatches: int = setting(
        4, "Updates in each pass. Each takes an equal share of every environment.", at_least=1, search=[2, 4, 8]
    )

    def count_planned_updates(self, total_steps: int, num_envs: int) -> int:
        return super().count_planned_updates(total_steps, num_envs) * self.epochs * self.minibatches

    def check(self) -> None:
        super().check()
        if self.minibatches > self.rollout_steps:
            raise UsageError(f"algo.minibatches={self.minibatches} is above algo.rollout_steps={self.rollout_steps}.")
