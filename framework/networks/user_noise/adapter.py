"""Exposes the noise of user layers as one vector that can be sampled, stored and set."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noisyrl.framework.engine.purity import NotTraceableError
from noisyrl.framework.engine.random_numbers import use_generator
from noisyrl.framework.networks.user_noise.detection import (
    DetectionResult,
    detect_noise_attributes,
    get_device,
    has_custom_reset,
    is_built_in,
    is_within,
)
from noisyrl.framework.networks.user_noise.per_environment import PerEnvForward
from noisyrl.framework.networks.user_noise.slots import (
    InPlaceDataMode,
    NoiseSlot,
    bind_attribute,
    get_numeric_attributes,
    swap_slots,
)
from noisyrl.framework.seeding import Seed, fork_global_rngs
from noisyrl.framework.user_code.modules import is_user_class

_ATTRIBUTE = "_user_noise"


def get_user_noise(network: nn.Module) -> "UserNoise | None":
    """Detect user noise on the first call, and cache it on the network so that a deep copy has its own."""
    if _ATTRIBUTE not in vars(network) and any(map(has_custom_reset, network.modules())):
        detected = detect_noise_attributes(network)
        vars(network)[_ATTRIBUTE] = UserNoise(network, detected) if detected.resets or detected.forward_counts else None
    return vars(network).get(_ATTRIBUTE)


class UserNoise:
    """The vector holds each layer's sample, then any noise stored outside a layer.

    The latter cannot vary by batch row, so all environments share the first environment's.
    """

    def __init__(self, network: nn.Module, detected: DetectionResult) -> None:
        self._network, get_module = network, network.get_submodule
        for (path, name), example in detected.slots.items():
            if name not in get_numeric_attributes(get_module(path)):  # the first reset would create it
                bind_attribute(get_module(path), name, example)
        slots = {key: NoiseSlot(get_module(key[0]), key[1]) for key in detected.slots}
        self.slots = list(slots.values())
        self._layers = []
        for path in detected.layers:
            layer_slots = [slots.pop(key) for key in list(slots) if is_within(key[0], path)]
            counts = [count for inner, count in detected.forward_counts.items() if is_within(inner, path)]
            layer = PerEnvForward(get_module(path), layer_slots, sum(filter(None, counts)), bool(counts))
            vars(layer.layer)["forward"] = layer
            self._layers.append(layer)
        self._shared = list(slots.values())
        self._shared_size = sum(slot.size for slot in self._shared)
        self.size = sum(layer.size for layer in self._layers) + self._shared_size
        self.is_repeatable = not detected.opaque_modules and None not in detected.forward_counts.values()
        self.modules = _find_noise_modules(network, detected)
        self._resets: list[Any] = [get_module(path) for path in detected.resets]
        self._built_in = [NoiseSlot(module, "noise") for module in network.modules() if is_built_in(module)]
        self._uses_external_rng = detected.uses_external_rng

    @property
    def is_partly_shared(self) -> bool:
        return bool(self._shared) or any(layer.has_shared_sample for layer in self._layers)

    def set_enabled(self, enabled: bool) -> None:
        """Other modules within the noisy ones, such as dropout, keep their mode."""
        other_modes = [(module, module.training) for module in self._network.modules() if module not in self.modules]
        for module in self.modules:
            module.train(enabled)
        for module, mode in other_modes:
            module.training = mode

    def sample(self, row_count: int, generator: torch.Generator | None) -> Tensor:
        """Return shape [row_count, size]. This overwrites the slots, so `set_sample` must follow."""
        with ExitStack() as stack:
            if generator is not None:
                stack.enter_context(use_generator(generator))
            if self._uses_external_rng:
                stack.enter_context(self._seed_external_rngs())
            return torch.stack([self._sample_row() for _ in range(row_count)])

    def set_sample(self, noise: Tensor) -> None:
        """One sample [size], or one for each environment [envs, size]."""
        *samples, shared = noise.split([*(layer.size for layer in self._layers), self._shared_size], dim=-1)
        for layer, sample in zip(self._layers, samples, strict=True):
            layer.samples = sample if noise.dim() == 2 else None
            _write_first_sample(layer.slots, sample)  # for code that reads a layer's noise without calling the layer
        _write_first_sample(self._shared, shared)

    @torch.no_grad()
    def _sample_row(self) -> Tensor:
        device = get_device(self._network)
        for slot in self.slots:
            slot.restore()
        swapped_slots = [*self.slots, *self._built_in]  # a network's reset may also affect built-in layers
        with swap_slots(swapped_slots, [slot.value for slot in swapped_slots]):
            with InPlaceDataMode():
                for module in self._resets:
                    module.reset_noise()
            parts = [torch.zeros(0, device=device)]
            for layer in self._layers:
                parts += [part for slot in layer.slots for part in slot.read(device)]
                parts += [torch.randn(layer.gaussian_count, device=device)] if layer.gaussian_count else []
            return torch.cat([*parts, *(part for slot in self._shared for part in slot.read(device))])

    @contextmanager
    def _seed_external_rngs(self) -> Iterator[None]:
        """Seed them from torch's RNG, which checkpoints store and which differs between network copies."""
        try:
            seed = Seed(int(torch.randint(2**62, (), device=get_device(self._network))))
        except NotTraceableError:
            raise NotTraceableError("reset_noise() uses NumPy or an RNG other than torch's global one") from None
        for module in self._network.modules():
            for value in vars(module).values():
                if isinstance(value, np.random.Generator):
                    value.bit_generator.state = type(value.bit_generator)(seed.spawn(1)[0]).state
                elif isinstance(value, np.random.RandomState | random.Random | torch.Generator):
                    reseed = value.manual_seed if isinstance(value, torch.Generator) else value.seed
                    reseed(int(seed.spawn(1)[0].generate_state(1)[0]))
        with fork_global_rngs(seed):
            yield


def _write_first_sample(slots: list[NoiseSlot], samples: Tensor) -> None:
    """Write one sample, or the first environment's, to `slots`."""
    sample, start = samples[0] if samples.dim() == 2 else samples, 0
    for slot in slots:
        slot.write(sample[start : start + slot.size])
        start += slot.size


def _find_noise_modules(network: nn.Module, detected: DetectionResult) -> list[nn.Module]:
    """Return the modules whose training mode may enable noise."""
    noisy = {*detected.layers, *detected.noise_paths, *detected.opaque_modules}
    return [
        module
        for path, module in network.named_modules()
        if path in noisy
        or (has_custom_reset(module) and any(is_within(inner, path) for inner in noisy))
        or (is_user_class(type(module)) and any(is_within(path, outer) for outer in detected.opaque_modules))
    ]
