"""Derives every random stream of a run from its one seed, by name, so that no stream shifts another."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

import numpy as np
import torch

Seed = np.random.SeedSequence


class SeedName(StrEnum):
    """The values are hashed into seeds. Changing one changes the results of every run."""

    AGENT = "agent"
    BONUS = "bonus"
    CONFIRMATION = "confirmation"
    DRIVER = "driver"
    ENVS = "envs"
    EVALUATION = "evaluation"
    EXPLORER = "explorer"
    EXPLORER_LEARNER = "explorer learner"
    VALIDATION = "fit"
    GLOBALS = "globals"
    INSPECTION = "inspection"
    LEARNER = "learner"
    MINIBATCHES = "minibatches"
    NETWORK = "network"
    NOISE_PROBE = "noise probe"
    NOISE_TABLE = "noise table"
    POLICY = "policy"
    PREDICT = "predict"
    REPLAY = "replay"
    RESET_STEPS = "reset steps"
    TESTER = "tester"
    USER_EVALUATION = "user evaluation"


def derive_seed(seed: int | Seed, *path: str | int) -> Seed:
    root = seed if isinstance(seed, Seed) else Seed(seed)
    keys = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    return Seed(root.entropy, spawn_key=(*root.spawn_key, *keys))


def make_generator(seed: Seed, device: torch.device) -> torch.Generator:
    return seed_generator(torch.Generator(device), seed)


def seed_generator(generator: torch.Generator, seed: Seed) -> torch.Generator:
    return generator.manual_seed(int(seed.generate_state(1)[0]))


def seed_global_rngs(seed: Seed) -> None:
    """Many environments and layers use the global generators."""
    python_seed, numpy_seed, torch_seed = seed.generate_state(3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)  # noqa: NPY002
    torch.default_generator.manual_seed(torch_seed)


@contextmanager
def fork_global_rngs(seed: Seed) -> Iterator[None]:
    """Seeds the global generators, and restores their state on exit."""
    outer_state = get_global_rng_state()
    seed_global_rngs(seed)
    try:
        yield
    finally:
        set_global_rng_state(outer_state)


def get_global_rng_state() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),  # noqa: NPY002
        "torch": torch.get_rng_state(),
    }


def set_global_rng_state(state: dict[str, Any]) -> None:
    version, words, spare_gaussian = state["python"]
    random.setstate((version, tuple(words), spare_gaussian))
    np.random.set_state(state["numpy"])  # noqa: NPY002
    restore_generator(torch.default_generator, state["torch"])


def restore_generator(generator: torch.Generator, stored: Any) -> None:
    state = torch.tensor(np.asarray(stored))
    if len(state) == len(generator.get_state()):
        generator.set_state(state)
    else:  # it was saved on another kind of device
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))
