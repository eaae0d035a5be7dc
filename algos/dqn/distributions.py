"""The losses on a distribution of returns: C51 (Bellemare et al., 2017) and QR-DQN (Dabney et al., 2018)."""

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_categorical_loss(logits: Tensor, targets: Tensor, target_probabilities: Tensor, support: Tensor) -> Tensor:
    """Cross-entropy to `targets` projected onto `support`. [batch, atoms] and [atoms] to [batch]."""
    last_index = len(support) - 1
    position = (targets - support[0]) * (last_index / (support[-1] - support[0]))
    position = position.clamp(0, last_index).expand_as(logits)
    lower_index = position.long().clamp(0, last_index - 1)
    log_probabilities = logits.log_softmax(-1)
    lower, upper = log_probabilities.gather(-1, lower_index), log_probabilities.gather(-1, lower_index + 1)
    return -(target_probabilities * (lower + (position - lower_index) * (upper - lower))).sum(-1)


def compute_quantile_loss(quantiles: Tensor, targets: Tensor, fractions: Tensor) -> Tensor:
    """The quantile Huber loss, with the quantiles at `fractions`. Each [batch, atoms], to [batch]."""
    tau = fractions[..., None]
    estimates, targets = torch.broadcast_tensors(quantiles[..., None], targets[..., None, :])  # [batch, tau, target]
    asymmetry = torch.where(targets < estimates, 1 - tau, tau)
    return (asymmetry * F.huber_loss(estimates, targets, reduction="none")).mean(-1).sum(-1)
