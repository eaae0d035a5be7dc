"""Checks that each row of a tensor environment's results depends only on that row's arguments and random numbers."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from noisyrl.envs.tensor.adapter import stack_actions
from noisyrl.envs.tensor.device import CPU
from noisyrl.envs.tensor.env import TensorEnv
from noisyrl.errors import UsageError
from noisyrl.framework.engine.random_numbers import SuppliedRandomNumbers

Arguments = tuple[Any, ...]

_ENV_COUNT = 7
_STEP_COUNT = 3  # initial states are often all equal
_STATE_METHODS = ("get_observation", "get_action_mask", "is_truncated", "get_info")
_MISSING_DIM = "Rows must be independent: look for a reduction with no dim, such as x.mean(), or an index into dim 0."


@torch.no_grad()
def check_row_independence(env: TensorEnv) -> None:
    """Raises a UsageError that names the method. `env` is on the CPU, and its methods are known to be pure."""
    generator, action_space = torch.Generator().manual_seed(0), copy.deepcopy(env.action_space)
    action_space.seed(0)
    reset = _MethodProbe(env, "reset", (_ENV_COUNT,), generator)
    states, step_arguments = [reset.call((_ENV_COUNT,))], []
    actions = [
        stack_actions(action_space, [action_space.sample() for _ in range(_ENV_COUNT)]) for _ in range(_STEP_COUNT)
    ]
    # The rollout ignores masks and episode ends, so it may reach a state that the environment need not handle.
    ignore_invalid_state = suppress(IndexError, RuntimeError)
    with ignore_invalid_state:
        step = _MethodProbe(env, "step", (states[0], actions[0]), generator)
        for action in actions:
            step_arguments.append((states[-1], action))
            states.append(step.call(step_arguments[-1])[0])
    for method in _STATE_METHODS:
        with ignore_invalid_state:
            _MethodProbe(env, method, (states[0],), generator).check_arguments([(state,) for state in states])
    if step_arguments:  # last, because `step` often calls the other methods
        with ignore_invalid_state:
            step.check_arguments(step_arguments)


class _MethodProbe:
    """Calls one method, always with the same random numbers. The constructor checks how the method uses them."""

    def __init__(self, env: TensorEnv, method: str, example: Arguments, generator: torch.Generator) -> None:
        self._function, self._label = getattr(env, method), f"{type(env).__name__}.{method}()"
        single_row = (1,) if method == "reset" else tree_map_only(Tensor, lambda part: part[:1], example)
        counts = self._count_random_numbers(example)
        if counts and counts != {kind: _ENV_COUNT * n for kind, n in self._count_random_numbers(single_row).items()}:
            self._reject_method(
                "shares random numbers between environments: their count is not proportional to env_count. "
                "Give each sample the env axis, as in torch.randn(env_count) or torch.randn_like(x)."
            )
        samplers = {"normal": torch.randn, "uniform": torch.rand}
        self._samples = {kind: samplers[kind](count, generator=generator) for kind, count in counts.items()}
        if counts:
            self._check_random_numbers(example)

    def call(self, arguments: Arguments, samples: Mapping[str, Tensor] | None = None) -> Any:
        copies = {kind: part.clone() for kind, part in (samples or self._samples).items()}  # a method may modify them
        with SuppliedRandomNumbers(CPU, copies) if copies else nullcontext():
            return self._function(*arguments)

    def check_arguments(self, examples: Sequence[Arguments]) -> None:
        """Rows keep their index, and the batch keeps its shape, so that neither can explain a difference."""
        for arguments, replacement in pairwise(examples):
            expected = self.call(arguments)
            for parity in (0, 1):
                is_kept = torch.arange(_ENV_COUNT) % 2 == parity
                actual = self.call(_merge_rows(is_kept, arguments, replacement))
                if _find_changed_rows(expected, actual)[is_kept].any():
                    self._reject_method(
                        f"returned a row that depends on the other rows of its arguments. {_MISSING_DIM}"
                    )

    def _check_random_numbers(self, arguments: Arguments) -> None:
        expected = self.call(arguments)
        for kind, samples in self._samples.items():
            for index in (0, -1):
                changed = samples.clone()
                changed[index] = (changed[index] + 0.5) % 1
                if _find_changed_rows(expected, self.call(arguments, self._samples | {kind: changed})).sum() > 1:
                    self._reject_method(f"returned several rows that depend on the same random number. {_MISSING_DIM}")

    def _count_random_numbers(self, arguments: Arguments) -> dict[str, int]:
        with SuppliedRandomNumbers(CPU) as counter:
            self._function(*arguments)
        return {kind: count for kind, count in counter.counts.items() if count}

    def _reject_method(self, problem: str) -> NoReturn:
        raise UsageError(f"{self._label} {problem}")


def _merge_rows(is_first: Tensor, first: Arguments, second: Arguments) -> Arguments:
    def merge_parts(if_true: Tensor, if_false: Tensor) -> Tensor:
        return torch.where(is_first.view(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)

    return tree_map(merge_parts, first, second)


def _find_changed_rows(expected: Any, actual: Any) -> Tensor:
    """Returns a bool [env]. A rounding difference is not a change."""
    is_changed = torch.zeros(_ENV_COUNT, dtype=torch.bool)
    for before, after in zip(tree_leaves(expected), tree_leaves(actual), strict=True):
        if isinstance(before, Tensor) and before.numel():
            is_close = before.double().isclose(after.double(), rtol=1e-4, atol=1e-5, equal_nan=True)
            is_changed |= ~is_close.reshape(_ENV_COUNT, -1).all(1)
    return is_changed
