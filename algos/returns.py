"""Lambda-returns, which the on-policy families share."""

from torch import Tensor
from torch.nn import functional as F


def compute_lambda_returns(reward: Tensor, discount: Tensor, next_value: Tensor, ended: Tensor, lam: float) -> Tensor:
    """R_t = r_t + discount_t ((1 - lam) V(s_t+1) + lam R_t+1), truncated at episode and rollout ends. [time, env].

    A parallel scan: each iteration doubles the span summed in R_t, so the graph has O(log time) operators.
    """
    carry = F.pad((discount * lam * ~ended)[:-1], (0, 0, 0, 1))
    returns = reward + (discount - carry) * next_value
    span = 1
    while span < len(reward):
        returns = returns + carry * _shift_time(returns, span)
        carry = carry * _shift_time(carry, span)
        span *= 2
    return returns


def _shift_time(values: Tensor, step_count: int) -> Tensor:
    return F.pad(values, (0, 0, -step_count, step_count))
