"""Checks whether two implementations of a function give the same outputs and the same change in its state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from noisyrl.framework.engine.dry_run import Function, restore_tensors_on_exit, run_and_restore

# Relative perturbations of the state that have about the effect of accumulated rounding in each precision.
FLOAT32_PERTURBATION = 2**-19
BFLOAT16_PERTURBATION = 2**-10
_PERTURBATION_PAIRS = 3
_SENSITIVITY_MARGIN = 2
_OUTPUT_NORM_FLOOR = 1e-3  # an output near zero, such as a log-probability, has no relative precision


def matches_reference(
    candidate: Function, reference: Function, state: Sequence[Tensor], tolerance: float, perturbation: float
) -> bool:
    """Whether the error in each output, and in the change of each `state` tensor, is within `tolerance` of its L1 norm.

    An optimiser step is far smaller than the weights, so a tolerance on the state itself would accept no step at all.
    Error that a relative `perturbation` of the state also causes in `reference` is rounding, and does not count.
    """
    expected, actual = run_and_restore(reference, state), run_and_restore(candidate, state)
    if [(tensor.shape, tensor.dtype) for tensor in expected] != [(tensor.shape, tensor.dtype) for tensor in actual]:
        return False
    output_count = len(expected) - len(state)
    excessive: dict[int, tuple[Tensor, Tensor]] = {}
    for index, before in enumerate([*[None] * output_count, *state]):
        if torch.equal(expected[index], actual[index]):
            continue
        error = _compute_error(expected[index], actual[index])
        norm = _compute_change(expected[index], before).abs().sum() + (_OUTPUT_NORM_FLOOR if before is None else 0)
        if error.sum() > tolerance * norm:
            excessive[index] = error, tolerance * norm
    if not excessive:
        return True
    sensitivities = _measure_sensitivities(reference, state, expected, perturbation)
    return all(
        (error - _SENSITIVITY_MARGIN * sensitivities[index]).clamp_min(0).sum() <= limit
        for index, (error, limit) in excessive.items()
    )


def _compute_error(expected: Tensor, actual: Tensor) -> Tensor:
    """The absolute difference beyond the last bit. It is infinite where only one side is NaN or infinite."""
    error = (actual.double() - expected.double()).abs()
    if expected.is_floating_point():
        error = (error - torch.finfo(expected.dtype).eps * expected.abs()).clamp_min(0)
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return error.nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)


def _compute_change(after: Tensor, before: Tensor | None) -> Tensor:
    """Only scales a tolerance, which a value that is not finite must not widen."""
    return (after.double() if before is None else after.double() - before.double()).nan_to_num(0, 0, 0)


def _measure_sensitivities(
    reference: Function, state: Sequence[Tensor], expected: list[Tensor], perturbation: float
) -> list[Tensor]:
    """The deviation of each element of each output and state change when the state is perturbed.

    This finds the ill-conditioned elements: Adam's first step on a near-zero gradient, a ReLU at zero, a tied argmax.
    """
    baselines = [*[None] * (len(expected) - len(state)), *state]
    changes = list(map(_compute_change, expected, baselines))
    sensitivities = [torch.zeros_like(change) for change in changes]
    for seed in range(_PERTURBATION_PAIRS):
        for sign in (1, -1):  # one of two opposite perturbations crosses any nearby threshold
            with restore_tensors_on_exit(state):
                perturb_state(state, sign * perturbation, seed)
                results = run_and_restore(reference, state)
                for sensitivity, change, result, before in zip(sensitivities, changes, results, baselines, strict=True):
                    sensitivity.clamp_(min=(_compute_change(result, before) - change).abs())
    return sensitivities


def perturb_state(state: Sequence[Tensor], perturbation: float, seed: int) -> None:
    """Integer values are exact, and may be flags, counts or indices, so they stay unchanged."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in state:
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator).to(tensor)
            tensor.mul_(1 + perturbation * noise * (tensor != tensor.round()))
