"""The named variants of DQN. They differ only in their defaults, so their options can be combined."""

from noisyrl.algos.dqn.algorithm import DQN
from noisyrl.framework.registry import register

_NOISY = {
    "algo.noise": "factorised",
    "algo.sigma0": 0.25,
    "algo.noise_hold": "episode",
    "algo.noise_hold_steps": 50,
    "algo.noise_floor": 1.0,
}


@register("algorithm", "noisy_dqn")
class NoisyDQN(DQN):
    defaults = _NOISY


@register("algorithm", "dueling_dqn")
class DuelingDQN(DQN):
    defaults = {"algo.dueling": True, "algo.double_q": True}


@register("algorithm", "noisy_dueling_dqn")
class NoisyDuelingDQN(DuelingDQN):
    defaults = _NOISY


@register("algorithm", "double_dqn")
class DoubleDQN(DQN):
    defaults = {"algo.double_q": True}


@register("algorithm", "per_dqn")
class PrioritisedDQN(DoubleDQN):
    defaults = {"components.replay": "prioritised"}


@register("algorithm", "c51")
class C51(DQN):
    defaults = {"algo.distribution": "categorical"}


@register("algorithm", "qr_dqn")
class QRDQN(DQN):
    defaults = {"algo.distribution": "quantile", "algo.atoms": 16}


@register("algorithm", "iqn")
class IQN(DQN):
    """Dabney et al., 2018."""

    defaults = {"algo.distribution": "implicit", "algo.atoms": 8}


@register("algorithm", "hyper_dqn")
class HyperDQN(DQN):
    """HyperAgent (Li et al., 2024), with a small prior, and a brief epsilon for the actions that it misses."""

    defaults = {
        "algo.noise": "indexed",
        "algo.noise_hold_steps": 200,
        "algo.index_prior_scale": 0.2,
        "algo.index_threshold": 0.02,
        "algo.epsilon_with_noise": True,
        "algo.epsilon_end": 0.01,
        "algo.epsilon_fraction": 0.05,
    }


@register("algorithm", "btr")
class BTR(IQN):
    """Beyond The Rainbow (Clark et al., 2025). Its encoder needs an image, so the Atari preset selects it."""

    defaults = _NOISY | {
        "components.replay": "prioritised",
        "algo.dueling": True,
        "algo.munchausen": True,
        "algo.epsilon_with_noise": True,
        "algo.sigma0": 0.2,  # the Munchausen bonus takes the logarithm of a noisy policy, which magnifies the noise
        "algo.epsilon_end": 0.01,
        "algo.n_step": 3,
        "algo.priority_alpha": 0.2,
        "algo.priority_beta": 0.45,
        "algo.priority_beta_end": 0.45,
    }
    defaults_when = {
        ("algo.encoder", "impala"): {
            "algo.impala_channels": [32, 64, 64],
            "algo.spectral_norm": True,
            "algo.final_pool": True,
        }
    }
    search = {"algo.n_step": [2, 3, 5]}


@register("algorithm", "rainbow")
class Rainbow(NoisyDuelingDQN):
    """Hessel et al., 2018."""

    defaults = {
        "components.replay": "prioritised",
        "algo.distribution": "categorical",
        "algo.sigma0": 1.0,  # noise on logits moves the expected value less than noise on a Q-value does
        "algo.priority_alpha": 0.5,
        "algo.n_step": 3,
    }
    search = {"algo.n_step": [2, 3, 5]}
