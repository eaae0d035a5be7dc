"""Action distributions. Unlike torch's, they validate no values and evaluate lazily, so they trace and are fast."""

import math
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from noisyrl.envs.tensor.branches import ONE_BRANCH, Branches

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """Over indices [...] or vectors [..., entries]. A log-probability or an entropy has shape [...]."""

    def sample(self) -> Tensor: ...

    def mode(self) -> Tensor: ...

    def log_prob(self, action: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class Categorical:
    """With several `branches`, the product of one distribution for each."""

    def __init__(self, logits: Tensor, branches: Branches = ONE_BRANCH) -> None:
        self.logits, self.branches = logits, branches

    @cached_property
    def log_probs(self) -> Tensor:
        return self.branches.log_softmax(self.logits)

    def sample(self) -> Tensor:
        """The Gumbel-max trick."""
        return self.branches.argmax(self.logits - (-torch.rand_like(self.logits).clamp_min(1e-20).log()).log())

    def mode(self) -> Tensor:
        return self.branches.argmax(self.logits)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.branches.sum_selected(self.log_probs, action)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class Gaussian:
    """Diagonal covariance. Samples are reparameterised."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), torch.randn_like(self.mean))

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        return _compute_gaussian_log_prob((action - self.mean) / self.log_std.exp(), self.log_std)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TWO_PI)).expand_as(self.mean).sum(-1)

    def squashed_sample(self) -> tuple[Tensor, Tensor]:
        """Return tanh of a sample and its log-density, which stays accurate where tanh rounds to 1."""
        z_score = torch.randn_like(self.mean)
        pre_tanh = torch.addcmul(self.mean, self.log_std.exp(), z_score)
        log_jacobian = 2 * (math.log(2) - pre_tanh - F.softplus(-2 * pre_tanh))  # log(1 - tanh(pre_tanh) ** 2)
        return pre_tanh.tanh(), _compute_gaussian_log_prob(z_score, self.log_std) - log_jacobian.sum(-1)


class Mixed:
    """Independent discrete branches and continuous entries, over the vectors of `CompositeActions`."""

    def __init__(self, discrete: Categorical, continuous: Gaussian) -> None:
        self.discrete, self.continuous = discrete, continuous

    def sample(self) -> Tensor:
        return torch.cat([self.discrete.sample().float(), self.continuous.sample()], -1)

    def mode(self) -> Tensor:
        return torch.cat([self.discrete.mode().float(), self.continuous.mode()], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        split = -self.continuous.mean.shape[-1]
        return self.discrete.log_prob(action[..., :split].long()) + self.continuous.log_prob(action[..., split:])

    def entropy(self) -> Tensor:
        return self.discrete.entropy() + self.continuous.entropy()


def _compute_gaussian_log_prob(z_score: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * z_score.square() - log_std - _HALF_LOG_TWO_PI).sum(-1)
