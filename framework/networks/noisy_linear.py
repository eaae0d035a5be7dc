"""The noisy layer of Fortunato et al., "Noisy Networks for Exploration" (arXiv 1706.10295)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from noisyrl.framework.networks.one_hot import apply_linear, get_hot_index

FACTORISED_SIGMA0 = 0.5
INDEPENDENT_SIGMA = 0.017


def signed_sqrt(values: Tensor) -> Tensor:
    """The paper's f(x) = sign(x) sqrt(|x|)."""
    return values.abs().sqrt().copysign(values)


class NoiseLayer(nn.Module):
    """A built-in layer whose `noise` holds `draws` random values. In `eval()` mode it uses none."""

    noise: Tensor
    factorised = False  # if true, the values are `signed_sqrt` of Gaussian ones

    def __init__(self, draws: int) -> None:
        super().__init__()
        self.draws = draws
        self.register_buffer("noise", torch.zeros(draws), persistent=False)
        self.floor = 0.0  # lower bound on |sigma|, as a fraction of its initial value

    def reset_noise(self) -> None:
        # A new tensor, because a pending backward pass may still need the old one.
        values = torch.randn_like(self.noise)
        self.noise = signed_sqrt(values) if self.factorised else values

    def sample_extras(self, env_count: int) -> dict[str, Tensor]:
        """Returns tensors [envs, ...] to store with each training step."""
        return {}


class NoisyLinear(NoiseLayer):
    """y = (weight_mu + weight_sigma * eps_w) x + bias_mu + bias_sigma * eps_b. In `eval()` mode there is no noise.

    `noise` holds one sample, shape [draws], or one per environment, shape [envs, draws]. In the second case the input
    has shape [..., envs, in_features].

    Args:
        std_init: sigma starts at std_init / sqrt(in_features) if factorised (default 0.5), else at std_init (0.017).
        factorised: eps_w[j, i] = f(e_out[j]) f(e_in[i]) and eps_b = f(e_out). Otherwise all are independent.
        separate_bias: for factorised noise, sample eps_b independently, and start its sigma at
            std_init / sqrt(out_features).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        std_init: float | None = None,
        *,
        factorised: bool = True,
        separate_bias: bool = False,
    ) -> None:
        weight_noise_size = in_features + out_features * separate_bias if factorised else in_features * out_features
        super().__init__(weight_noise_size + out_features)
        self.in_features, self.out_features = in_features, out_features
        self.factorised, self.separate_bias = factorised, separate_bias
        self.std_init = (FACTORISED_SIGMA0 if factorised else INDEPENDENT_SIGMA) if std_init is None else std_init
        self.weight_mu = nn.Parameter(torch.empty(out_features, in_features))
        self.weight_sigma = nn.Parameter(torch.empty(out_features, in_features))
        self.bias_mu = nn.Parameter(torch.empty(out_features))
        self.bias_sigma = nn.Parameter(torch.empty(out_features))
        self.reset_parameters()
        self.reset_noise()

    def reset_parameters(self) -> None:
        bound = math.sqrt((1 if self.factorised else 3) / self.in_features)
        weight_sigma, bias_sigma = self._get_initial_sigmas()
        nn.init.uniform_(self.weight_mu, -bound, bound)
        nn.init.uniform_(self.bias_mu, -bound, bound)
        nn.init.constant_(self.weight_sigma, weight_sigma)
        nn.init.constant_(self.bias_sigma, bias_sigma)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return apply_linear(x, self.weight_mu, self.bias_mu)
        p, q = self.in_features, self.out_features
        weight_sigma: Tensor = self.weight_sigma
        bias_sigma: Tensor = self.bias_sigma
        if self.floor:
            min_weight, min_bias = (self.floor * sigma for sigma in self._get_initial_sigmas())
            weight_sigma = weight_sigma.abs().clamp_min(min_weight)
            bias_sigma = bias_sigma.abs().clamp_min(min_bias)
        bias = torch.addcmul(self.bias_mu, bias_sigma, self.noise[..., -q:])
        if self.factorised:
            e_in, e_out = self.noise[..., :p], self.noise[..., p : p + q]
            if (index := get_hot_index(x)) is not None:
                scale = e_in.expand(*index.shape, p).gather(-1, index[..., None]) * e_out
                return torch.addcmul(apply_linear(x, self.weight_mu, bias), apply_linear(x, weight_sigma), scale)
            if self.noise.dim() == 2:  # one more matmul is cheaper than a matrix per environment
                return torch.addcmul(F.linear(x, self.weight_mu) + bias, F.linear(x * e_in, weight_sigma), e_out)
            eps_w = torch.outer(e_out, e_in)
        else:
            eps_w = self.noise[..., :-q].unflatten(-1, (q, p))
        weight = torch.addcmul(self.weight_mu, weight_sigma, eps_w)
        return F.linear(x, weight, bias) if weight.dim() == 2 else torch.einsum("...ep,eqp->...eq", x, weight) + bias

    def _get_initial_sigmas(self) -> tuple[float, float]:
        """Return (weight sigma, bias sigma)."""
        if not self.factorised:
            return self.std_init, self.std_init
        bias_fan = self.out_features if self.separate_bias else self.in_features
        return self.std_init / math.sqrt(self.in_features), self.std_init / math.sqrt(bias_fan)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, std_init={self.std_init}, factorised={self.factorised}"
