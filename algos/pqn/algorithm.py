"""PQN (Gallici et al., 2024): Q-learning on Q(lambda) returns, stabilised by LayerNorm."""

from dataclasses import dataclass

from torch import Tensor

from noisyrl.algos.dqn import HeadSettings, QNetwork
from noisyrl.algos.dqn.indexed import INDEXED_DEFAULTS, add_next_indices, average_over_indices
from noisyrl.algos.returns import compute_lambda_returns
from noisyrl.framework.algorithm import Algorithm, Loss
from noisyrl.framework.config.algo import EpochSettings, EpsilonSettings, HeldNoiseSettings, make_recurrent_defaults
from noisyrl.framework.config.fields import setting
from noisyrl.framework.data import Batch
from noisyrl.framework.registry import register


@dataclass
class PQNSettings(HeadSettings, EpochSettings, HeldNoiseSettings, EpsilonSettings):
    q_lambda: float = setting(
        0.65, "0 is one-step Q-learning; higher values bootstrap less.", at_least=0, at_most=1, search="0..0.95"
    )


@register("network", "layer_norm_q")
class LayerNormQNetwork(QNetwork):
    """As in the authors' code, LayerNorm follows each convolution too."""

    has_convolution_norm = True


@register("algorithm", "pqn")
class PQN(Algorithm):
    Settings = PQNSettings
    settings: PQNSettings
    is_value_based = True
    action_kinds = frozenset({"discrete", "factorised"})
    defaults = {
        "components.network": "layer_norm_q",
        "components.replay": "rollout",
        "components.learner": "epochs",
        "train.total_steps": 400_000,
        "eval.every_steps": 20_000,
        "algo.rollout_steps": 32,
        "algo.final_lr_factor": 0.1,
    }
    defaults_when = INDEXED_DEFAULTS | make_recurrent_defaults({"algo.rollout_steps": 64, "algo.minibatches": 2})
    search = {"algo.rollout_steps": [8, 16, 32, 64]}

    def prepare(self, online: QNetwork, batch: Batch) -> dict[str, Tensor]:
        next_obs = add_next_indices(batch, self.settings).next_obs
        next_value, lam = online.action_branches.compute_max_q(online(next_obs)), self.settings.q_lambda  # [time, env]
        return {"return": compute_lambda_returns(batch.reward, batch.discount, next_value, batch.extras["ended"], lam)}

    @average_over_indices
    def loss(self, online: QNetwork, target: None, batch: Batch) -> Loss:
        q = online.action_branches.select_q(online(batch.obs), batch.action)  # [time, env]
        return {"loss": (q - batch.extras["return"]).square(), "mean_q": q / online.reward_scale}
