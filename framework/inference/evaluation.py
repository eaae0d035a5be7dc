"""Evaluates a stored checkpoint on held-out episodes."""

import os
from contextlib import closing
from dataclasses import replace
from typing import Any

from noisyrl.envs.factory import Creator
from noisyrl.envs.instances import EnvFactory
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint, inspect_env, make_env_factory
from noisyrl.framework.components.function_policy import FunctionPolicy
from noisyrl.framework.components.tester import Score
from noisyrl.framework.config.baselines import Baseline
from noisyrl.framework.config.layers import Overrides, make_override_layer
from noisyrl.framework.config.references import redact_errors
from noisyrl.framework.engine.choice import choose_device, configure_torch
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.networks.weights import import_weights
from noisyrl.framework.runs.reopen import load_weights, make_stored_layer, require_same_spaces, resolve_inference_config
from noisyrl.framework.runs.run import Run
from noisyrl.framework.seeding import Seed, SeedName, derive_seed, fork_global_rngs


@redact_errors()
def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 100,
    *,
    seed: int = 0,
    checkpoint: str | int = "best",
    baseline: Baseline | None = None,
    overrides: Overrides = (),
    env: Creator | None = None,
    trust: bool = False,
) -> Score:
    """Runs `episodes` episodes, with seeds that are never used for training or checkpoint selection.

    With `baseline`, a function from an observation to an action, that function acts instead, on the same episodes.
    """
    for name, value, minimum in (("episodes", episodes, 1), ("seed", seed, 0)):
        if value < minimum:
            raise UsageError(f"{name} must be at least {minimum}, not {value}.")
    stored_run = Run(run)
    weights = load_weights(stored_run, checkpoint)
    config = resolve_inference_config(make_stored_layer(stored_run, overrides, trust), overrides)
    factory = make_env_factory(config, env, weights)
    spaces = inspect_env(config, factory, weights)
    require_same_spaces(spaces, weights)
    engine, device = Engine("traced", may_fall_back=True), choose_device(config.train.device)
    blueprint = Blueprint.from_config(config, spaces, engine, device)
    blueprint = replace(blueprint, validates_info_keys="env.info_keys" in make_override_layer(overrides).values)
    if baseline is not None:
        if not callable(baseline):
            raise UsageError(f"baseline must be a function from an observation to an action, not {baseline!r}.")
        policy_class = type("BaselinePolicy", (FunctionPolicy,), {"function": staticmethod(baseline)})
        blueprint = replace(blueprint, components=blueprint.components | {"policy": policy_class})
    episode_seed = derive_seed(seed, SeedName.USER_EVALUATION)
    with configure_torch(config.train.threads):
        return score_weights(blueprint, factory, weights["network"], episodes, episode_seed)


def score_weights(
    blueprint: Blueprint, factory: EnvFactory, weights: dict[str, Any], episodes: int, seed: Seed
) -> Score:
    blueprint = replace(blueprint, engine=blueprint.engine.without_compiler())  # one evaluation amortises no build
    network = blueprint.build_network()
    import_weights(network, weights)
    with fork_global_rngs(seed), closing(blueprint.build("tester", factory, network, episodes)) as tester:
        return tester.evaluate(seed)
