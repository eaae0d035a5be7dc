"""Rejects components that are incompatible with each other or with the environment, before training starts."""

import copy
import logging
from typing import Any

import numpy as np
import torch

from noisyrl.envs.observations import MASK
from noisyrl.envs.spaces import check_env_count
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.gradient_learner import GradientLearner
from noisyrl.framework.components.policies import SamplingPolicy
from noisyrl.framework.config.algo import BufferSettings, EpochSettings, EpsilonSettings, NetworkSettings
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import MASKED_SCORE, Model
from noisyrl.framework.networks.noise import find_noisy_modules
from noisyrl.framework.networks.recurrent import find_recurrent_encoder
from noisyrl.framework.networks.weights import share_weights
from noisyrl.framework.seeding import SeedName, fork_global_rngs
from noisyrl.framework.user_code.modules import is_noisyrl_module

log = logging.getLogger(__name__)

_NETWORK_ONLY_SETTINGS = (
    *("hidden", "encoder", "convolutions", "normalise_pixels", "shared_body", "activation", "layer_norm"),
    *("sigma0", "plain_layers", "separate_bias"),
)


def validate_components(blueprint: Blueprint) -> None:
    """A component's `reads` is the `algo` settings class that it requires."""
    config, components = blueprint.config, blueprint.components
    for kind, name in vars(config.components).items():
        if not isinstance(config.algo, settings_class := getattr(components[kind], "reads", object)):
            raise UsageError(
                f"components.{kind}={name} needs {settings_class.__name__}, which {config.algo.name} lacks. "
                f"It is defined in {settings_class.__module__}."
            )
    if isinstance(config.algo, BufferSettings) and components["replay"].is_on_policy:
        raise UsageError(
            f"{config.algo.name} learns from a replay, but components.replay={config.components.replay} is on-policy."
        )
    if isinstance(config.algo, EpochSettings) and config.components.learner == "gradient":
        raise UsageError(f"{config.algo.name} trains in epochs, which components.learner=gradient does not support.")
    if blueprint.spaces.has_reset_steps and not getattr(components["replay"], "skips_reset_steps", False):
        raise UsageError(
            f"env.id={config.env.id} has next-step autoreset, and components.replay={config.components.replay} would "
            "learn from its reset steps. Skip those where `fragment.is_valid` is false, and set skips_reset_steps."
        )
    if blueprint.spaces.vector is not None:
        check_env_count(blueprint.spaces.vector.fixed_env_count, config.env.num_envs)
    has_image = any(leaf.kind == "image" for leaf in blueprint.spaces.observations.leaves.values())
    defaults = vars(NetworkSettings())
    for name in () if has_image else ("encoder", "convolutions", "normalise_pixels"):
        if getattr(config.algo, name, defaults[name]) != defaults[name]:
            raise UsageError(f"algo.{name} would be ignored: no part of the observation is an image.")
    blueprint.algorithm.check(blueprint.spaces)


def validate_network(blueprint: Blueprint, network: Model) -> None:
    config, spaces, algorithm = blueprint.config, blueprint.spaces, blueprint.algorithm
    label = f"components.network={config.components.network}"
    if not isinstance(network, Model):
        raise UsageError(f"{label} must be a subclass of noisyrl.Network, or of noisyrl.Model.")
    for method in algorithm.network_methods():
        if not hasattr(network, method):
            raise UsageError(f"{label} lacks the method `{method}`, which {config.algo.name} requires.")
    if config.algo.is_noisy and not find_noisy_modules(network):
        raise UsageError(f"algo.noise is set, but {label} has no noisy layer, so the agent would not explore.")
    if config.eval.noise and not find_noisy_modules(network):  # not an error: `compare` overrides every agent
        log.warning("eval.noise has no effect on %s, whose network has no noisy layer.", config.algo.name)
    # Check the weights, since a network may call conv2d without a Conv2d module.
    if config.train.precision != "float32" and not any(weight.ndim == 4 for weight in network.parameters()):
        raise UsageError("train.precision would be ignored: it applies only when the network has convolutions.")
    if algorithm.is_value_based:
        probe, observation = share_weights(network).eval(), _make_probe_observations(blueprint)
        with torch.no_grad(), torch.random.fork_rng([]):
            output, scores = probe(observation), probe.scores(observation)
        if not isinstance(output, torch.Tensor) or scores.shape != (2, spaces.actions.count):
            raise UsageError(f"{label} must return one Q-value per action for {config.algo.name}.")
        if MASK in observation and scores[0, 0] > MASKED_SCORE / 2:
            raise UsageError(f"{label} ignores the action mask. Return noisyrl.masked(q, observation) from it.")
    _validate_policy(blueprint, network)
    if getattr(config.algo, "recurrent", None):
        _validate_memory(blueprint, network)
    if not is_noisyrl_module(type(network).__module__):
        _report_unread_settings(blueprint)
    has_epsilon = isinstance(config.algo, EpsilonSettings)
    does_explore = has_epsilon or find_noisy_modules(network) or config.explorer.name
    if config.components.policy == "greedy" and not does_explore:
        raise UsageError(
            f"components.policy=greedy would never explore: {config.algo.name} has no epsilon or noise. "
            "components.policy=sampling samples from the softmax of the scores."
        )


def validate_epsilon_is_used(blueprint: Blueprint) -> None:
    """For new runs only, since a resume cannot change these settings."""
    algo = blueprint.config.algo
    has_epsilon = isinstance(algo, EpsilonSettings) and algo.uses_epsilon and (algo.epsilon_start or algo.epsilon_end)
    if has_epsilon and blueprint.components["policy"] is SamplingPolicy:
        raise UsageError(
            f"components.policy={blueprint.config.components.policy} would ignore the epsilon of {algo.name}. "
            "To explore by the softmax of the scores alone, add algo.epsilon_start=0 algo.epsilon_end=0."
        )


def _report_unread_settings(blueprint: Blueprint) -> None:
    """Rebuilds a custom network from a settings proxy that records attribute access."""
    settings, accessed = blueprint.config.algo, set()

    def record_access(proxy: object, name: str) -> Any:
        accessed.add(name)
        return object.__getattribute__(proxy, name)

    proxy = copy.copy(settings)
    proxy.__class__ = type("SettingsProxy", (type(settings),), {"__getattribute__": record_access})
    with fork_global_rngs(blueprint.seed(SeedName.VALIDATION)):
        blueprint.components["network"](proxy, blueprint.spaces)
    label, defaults = f"components.network={blueprint.config.components.network}", blueprint.algorithm.get_defaults()
    if getattr(settings, "dueling", False) and "dueling" not in accessed:
        raise UsageError(f"algo.dueling is set, but {label} does not read it. Set algo.dueling=false.")
    class_defaults = type(settings)()
    if unread := [
        f"algo.{name}"
        for name in _NETWORK_ONLY_SETTINGS
        if name not in accessed
        and getattr(settings, name, None) != defaults.get(f"algo.{name}", getattr(class_defaults, name, None))
    ]:
        log.warning("%s does not read these settings, so they have no effect: %s.", label, ", ".join(unread))


def _validate_memory(blueprint: Blueprint, network: Model) -> None:
    names = blueprint.config.components
    if not issubclass(blueprint.components["learner"], GradientLearner):
        raise UsageError(f"algo.recurrent needs a subclass of GradientLearner, not components.learner={names.learner}.")
    probe, calls = share_weights(network).eval(), []
    if (encoder := find_recurrent_encoder(probe)) is not None:
        encoder.register_forward_hook(lambda *_: calls.append(True))
        with torch.no_grad(), torch.random.fork_rng([]):
            probe(_make_probe_observations(blueprint))
    if not calls:
        raise UsageError(
            f"algo.recurrent is set, but components.network={names.network} does not call the `encoder` that "
            "noisyrl.Network creates, which holds the memory."
        )


def _validate_policy(blueprint: Blueprint, network: Model) -> None:
    if not (required := blueprint.algorithm.policy_extras):
        return
    policy = blueprint.build("policy", network, 2, blueprint.seed(SeedName.VALIDATION), exploring=True)
    with torch.no_grad(), torch.random.fork_rng([]):
        _, extras = policy.choose(_make_probe_observations(blueprint))
    if missing := [name for name in required if name not in extras]:
        raise UsageError(
            f"components.policy={blueprint.config.components.policy} does not return the extra '{missing[0]}', "
            f"which {blueprint.config.algo.name} requires with each action."
        )


def _make_probe_observations(blueprint: Blueprint) -> Observation:
    """Returns a batch of 2. Categories take their lowest value, which may be nonzero. Action 0 is masked."""
    codec = blueprint.spaces.observations
    arrays = codec.allocate(2, stacked=True)
    for name, leaf in codec.leaves.items():
        if leaf.kind == "categories":
            arrays[name][...] = np.reshape(leaf.starts, leaf.shape)
    if MASK in arrays:
        arrays[MASK][:, 0] = False
    return {name: torch.as_tensor(array, device=blueprint.device) for name, array in arrays.items()}
