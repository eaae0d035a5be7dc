"""Stacks each environment's latest observations."""

from types import ModuleType
from typing import Any

import numpy as np


def push_frames(stacks: Any, frames: Any, is_first: Any = None, library: ModuleType = np) -> Any:
    """Returns new `stacks` [env, frame, ...], oldest first, that end with `frames`. `library` is NumPy or torch.

    Where `is_first`, the frame fills its whole stack.
    """
    newest = frames[:, None]
    pushed = library.concatenate([stacks[:, 1:], newest], 1)
    return pushed if is_first is None else library.where(is_first.reshape(-1, *[1] * (stacks.ndim - 1)), newest, pushed)
