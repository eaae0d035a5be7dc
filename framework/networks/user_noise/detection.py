"""Detects user noise empirically: attributes that `reset_noise()` changes, and values that `forward` samples."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from noisyrl.errors import UsageError
from noisyrl.framework.networks.noisy_linear import NoiseLayer
from noisyrl.framework.networks.user_noise.per_environment import FixedGaussianMode
from noisyrl.framework.networks.user_noise.slots import convert_to_tensors, get_numeric_attributes
from noisyrl.framework.seeding import Seed, fork_global_rngs
from noisyrl.framework.user_code.modules import is_user_class
from noisyrl.signatures import get_signature

SlotKey = tuple[str, str]  # (module path, attribute name)

_TRIAL_COUNT = 16  # enough to detect a single Bernoulli sample
_PROBE_IMAGE_SIZE = 32


def is_built_in(module: nn.Module) -> TypeGuard[NoiseLayer]:
    return isinstance(module, NoiseLayer) and type(module).reset_noise is NoiseLayer.reset_noise


def has_custom_reset(module: nn.Module) -> bool:
    return hasattr(module, "reset_noise") and not is_built_in(module)


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def get_device(network: nn.Module) -> torch.device:
    return next(chain(network.parameters(), network.buffers(), [torch.empty(0)])).device


@dataclass
class DetectionResult:
    """Modules are identified by their paths."""

    resets: list[str] = field(default_factory=list)  # calling `reset_noise()` on these resamples all noise
    slots: dict[SlotKey, Any] = field(default_factory=dict)  # noise attributes, with example values
    layers: list[str] = field(default_factory=list)  # modules that can run once per environment
    forward_counts: dict[str, int | None] = field(default_factory=dict)  # Gaussians per pass; None if not repeatable
    opaque_modules: list[str] = field(default_factory=list)  # their `reset_noise()` has no detectable effect
    uses_external_rng: bool = False

    @property
    def noise_paths(self) -> set[str]:
        return {*self.forward_counts, *(path for path, _ in self.slots)}


def detect_noise_attributes(network: nn.Module) -> DetectionResult:
    """Modifies neither the network nor the global RNG state."""
    _reject_precomputed_weights(network)
    device = get_device(network)
    with fork_global_rngs(Seed(0)), torch.random.fork_rng([device] if device.type == "cuda" else []):
        return _NoiseDetector(copy.deepcopy(network).eval()).run()


class _NoiseDetector:
    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._modules = dict(network.named_modules())
        self._built_in = [path for path, module in self._modules.items() if is_built_in(module)]
        self._resettable = [path for path, module in self._modules.items() if has_custom_reset(module)]
        self._result = DetectionResult()

    def run(self) -> DetectionResult:
        result = self._result
        for path in self._resettable:  # outermost first, since a network may tie its layers' noise together
            self._probe_reset(path)
        for path, module in reversed(self._modules.items()):
            is_candidate = self._may_be_layer(path) and any(is_within(path, outer) for outer in self._resettable)
            if is_candidate and is_user_class(type(module)) and not _is_any_within(self._find_layers() - {path}, path):
                self._probe_forward(path)
        layers = self._find_layers()
        result.layers = sorted(path for path in layers if not any(is_within(path, outer) for outer in layers - {path}))
        detected = {*self._built_in, *result.noise_paths}
        for path in self._resettable:
            if not _is_any_within(detected | set(self._resettable) - {path}, path):
                if not _requires_no_arguments(self._modules[path].reset_noise):
                    raise UsageError(f"{type(self._modules[path]).__name__}.reset_noise() must require no arguments.")
                result.resets.append(path)
                result.opaque_modules.append(path)
        return result

    def _probe_reset(self, path: str) -> None:
        reset: Any = self._modules[path].reset_noise
        if not _requires_no_arguments(reset):
            return
        self._network.train()  # some resets do nothing in `eval()`
        changed = self._find_changed_slots(reset)
        _reject_precomputed_weights(self._network)
        if changed.keys() - self._result.slots.keys():
            self._result.resets.append(path)
            self._result.slots |= changed
            self._result.uses_external_rng |= bool(self._find_changed_slots(partial(_call_with_forked_rng, reset)))

    def _probe_forward(self, path: str) -> None:
        self._network.eval()
        layer = self._modules[path]
        layer.training = True
        for x in _generate_probe_inputs(layer):
            try:
                (outputs, count), (repeated, _), (_, batch_count) = map(partial(_run_forward, layer), (x[:1], x[:1], x))
            except Exception:  # the probe input may not fit the layer
                continue
            is_repeatable = all(map(torch.equal, outputs, repeated))
            if count or not is_repeatable:
                self._result.forward_counts[path] = count if is_repeatable and count == batch_count else None
                with torch.no_grad():
                    changed = self._find_changed_slots(partial(layer, x))
                plain = {key for key in changed if key[1] in vars(self._modules[key[0]])}  # temporaries
                self._result.slots |= {key: value for key, value in changed.items() if key not in plain}
            return

    def _find_changed_slots(self, function: Callable[[], object]) -> dict[SlotKey, Any]:
        function()  # the first call may create the attributes
        initial = {key: [leaf.clone() for leaf in convert_to_tensors(value)] for key, value in self._list_attributes()}
        changed: dict[SlotKey, Any] = {}
        for _ in range(_TRIAL_COUNT):
            function()
            changed |= {key: value for key, value in self._list_attributes() if _has_changed(value, initial.get(key))}
        for (path, name), value in changed.items():
            if isinstance(value, nn.Parameter) and value.requires_grad:
                raise UsageError(
                    f"{type(self._modules[path]).__name__}.{name} is resampled as noise, but is also learned. "
                    "Make it a buffer, or set requires_grad=False."
                )
        return changed

    def _list_attributes(self) -> Iterator[tuple[SlotKey, Any]]:
        for path, module in self._modules.items():
            if path not in self._built_in:
                yield from (((path, name), value) for name, value in get_numeric_attributes(module).items())

    def _find_layers(self) -> set[str]:
        """Return the nearest enclosing module that takes an input, for each noise source."""
        layers = set(self._result.forward_counts)
        for path, _ in self._result.slots:
            while path and not self._may_be_layer(path):
                path = path.rpartition(".")[0]
            layers.add(path)
        return layers - {""}

    def _may_be_layer(self, path: str) -> bool:
        forward = type(self._modules[path]).forward
        takes_input = forward is not nn.Module.forward and len(get_signature(forward).parameters) > 1
        takes_weight = "parametrizations" in path.split(".")
        return bool(path) and takes_input and not takes_weight and not _is_any_within(self._built_in, path)


def _is_any_within(paths: Iterable[str], outer: str) -> bool:
    return any(is_within(path, outer) for path in paths)


def _requires_no_arguments(method: Any) -> bool:
    try:
        get_signature(method).bind()
    except TypeError:
        return False
    return True


def _has_changed(value: Any, before: list[Tensor] | None) -> bool:
    leaves = convert_to_tensors(value)
    if before is None or [leaf.shape for leaf in leaves] != [leaf.shape for leaf in before]:
        return False  # e.g. a growing log
    return any(not torch.equal(new.nan_to_num(), old.nan_to_num()) for new, old in zip(leaves, before, strict=True))


def _call_with_forked_rng(function: Callable[[], object]) -> None:
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        function()


def _generate_probe_inputs(layer: nn.Module) -> Iterator[Tensor]:
    """Yield two-row inputs for weights of shape [out, in, *kernel], [in, out] or [features]."""
    for weight in layer.parameters():
        for features in reversed(weight.shape[:2]):
            yield weight.new_ones(2, features, *[_PROBE_IMAGE_SIZE] * (weight.dim() - 2))


@torch.no_grad()
def _run_forward(layer: nn.Module, x: Tensor) -> tuple[list[Tensor], int]:
    """Return the outputs with fixed Gaussian samples, and the sample count."""
    with FixedGaussianMode(x.device) as gaussians:
        outputs = [leaf.nan_to_num() for leaf in tree_leaves(layer(x)) if isinstance(leaf, Tensor)]
    return outputs, gaussians.count


def _reject_precomputed_weights(network: nn.Module) -> None:
    for module in network.modules():
        for name, value in get_numeric_attributes(module).items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                raise UsageError(
                    f"{type(module).__name__}.{name} is computed from parameters outside forward(), so it would not "
                    "track their updates. Only sample the noise in reset_noise(), and add it in forward()."
                )
