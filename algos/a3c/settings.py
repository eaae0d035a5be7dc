"""The settings of the advantage actor-critics."""

from dataclasses import dataclass

from noisyrl.framework.config.algo import LAYER_NOISE, NOISELESS, RecurrentSettings
from noisyrl.framework.config.fields import setting


@dataclass
class A3CSettings(RecurrentSettings):
    shared_body: bool = setting(False, "The actor and the critic share the hidden layers.")
    policy_sigma_factor: float = setting(
        1.0, "Multiplies the initial noise scale of the policy's last layer.", above=0, only_if=LAYER_NOISE
    )
    gae_lambda: float = setting(
        1.0, "1 gives the paper's n-step returns; lower values bootstrap more.", at_least=0, at_most=1, search="0.8..1"
    )
    value_coef: float = setting(
        0.5, "The weight of the critic's loss.", at_least=0, search="log:0.1..1", scheduled=True
    )
    entropy_coef: float = setting(
        0.01, "The weight of the entropy bonus.", at_least=0, only_if=NOISELESS, search="log:1e-4..0.05", scheduled=True
    )
    first_std: float | None = setting(
        None, "The initial standard deviation of continuous actions; 1 is half their range. null is 0.5.", above=0
    )
