"""The settings of the tabular agents."""

from dataclasses import dataclass

from noisyrl.framework.config.algo import LR_SCHEDULING, EpsilonSettings
from noisyrl.framework.config.fields import setting


@dataclass
class TabularSettings(EpsilonSettings):
    lr: float = setting(
        0.5, "The step size of a TD update.", above=0, at_most=1, search="log:0.02..1", scheduled=LR_SCHEDULING
    )
    final_lr_factor: float = setting(
        0.02, "The step size decays linearly to this fraction of `lr`.", at_least=0, at_most=1, search="log:0.01..1"
    )
    first_value: float = setting(0.0, "The initial Q-value. A high value gives optimistic exploration.")
