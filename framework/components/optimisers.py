"""Optimisers with gradient clipping, for one flat block of parameters."""

import torch
from torch import Tensor

from noisyrl.framework.config.algo import NetworkSettings

_ADAM_OPTIONS = {"beta2": 0.999, "weight_decay": 0.0, "amsgrad": False, "maximize": False}


class FlatAdam:
    """The learning rate and the step count are tensors, so one graph serves every step."""

    def __init__(self, parameters: Tensor, beta1: float = 0.9, epsilon: float = 1e-8, weight_decay: float = 0) -> None:
        self._weight_decay = weight_decay
        self.parameters, self._options = parameters, _ADAM_OPTIONS | {"beta1": beta1, "eps": epsilon}
        self.mean = torch.zeros_like(parameters)
        self.square = torch.zeros_like(parameters)

    def step(self, gradient: Tensor, norm: Tensor, max_norm: Tensor, lr: Tensor, count: Tensor, commit: Tensor) -> None:
        """`count` is 1 at the first step. Nothing changes if `commit` is false, even if the gradient is not finite."""
        if self._weight_decay:
            self.parameters.mul_(1 - lr * self._weight_decay * commit)
        torch.ops.aten._fused_adam_.tensor_lr(
            [self.parameters],
            [gradient],
            [self.mean],
            [self.square],
            [],
            [count],
            lr=lr,
            grad_scale=_get_clip_divisor(norm, max_norm),
            found_inf=(~commit).float(),
            **self._options,
        )


class FlatRMSProp:
    """As in the DQN and A3C papers: unlike in torch, `epsilon` is inside the square root."""

    def __init__(self, parameters: Tensor, decay: float, epsilon: float, centred: bool) -> None:
        self.parameters = parameters
        self.mean = torch.zeros_like(parameters)
        self.square = torch.zeros_like(parameters)
        self._decay, self._epsilon, self._centred = decay, epsilon, centred

    def step(self, gradient: Tensor, norm: Tensor, max_norm: Tensor, lr: Tensor, count: Tensor, commit: Tensor) -> None:
        gradient = torch.where(commit, gradient / _get_clip_divisor(norm, max_norm), 0)
        rate = commit * (1 - self._decay)
        variance = self.square.lerp_(gradient.square(), rate)
        if self._centred:
            variance = (variance - self.mean.lerp_(gradient, rate).square()).clamp_min(0)  # can round below 0
        self.parameters.sub_(lr * gradient / (variance + self._epsilon).sqrt())


def create_optimiser(settings: NetworkSettings, parameters: Tensor) -> FlatAdam | FlatRMSProp:
    if settings.optimiser in ("adam", "adamw"):
        weight_decay = settings.weight_decay if settings.optimiser == "adamw" else 0
        return FlatAdam(parameters, settings.adam_beta1, settings.adam_epsilon, weight_decay)
    centred = settings.optimiser == "centred_rmsprop"
    return FlatRMSProp(parameters, settings.rmsprop_decay, settings.rmsprop_epsilon, centred)


def _get_clip_divisor(norm: Tensor, max_norm: Tensor) -> Tensor:
    return ((norm + 1e-6) / max_norm).clamp_min(1.0)
