"""Checks that the engines compute the same updates."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.observations import Arrays
from noisyrl.framework.blueprint import Blueprint, inspect_env, make_env_factory
from noisyrl.framework.conformance.report import ConformanceFailure
from noisyrl.framework.conformance.trees import flatten_tree
from noisyrl.framework.conformance.trial import Trial
from noisyrl.framework.engine.choice import choose_device, configure_torch
from noisyrl.framework.engine.random_numbers import SuppliedRandomNumbers
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.networks.weights import export_weights
from noisyrl.framework.seeding import SeedName, fork_global_rngs
from noisyrl.framework.training.schedule import UpdateSchedule

TOLERANCE = 1e-4
_CHANGE_TOLERANCE = 1e-2  # Adam magnifies the rounding error of a near-zero gradient
_BATCH_COUNT = 4
_ITERATION_COUNT = 5


def check_engine_agreement(trial: Trial) -> str:
    """Trains briefly on each engine, then compares each with eager on the same batches.

    In training, the engine rejects an impure loss, policy or bonus, and verifies its graphs with real random numbers.
    """
    engines = ["traced", "compiled"] if trial.agent.config.train.engine == "compiled" else ["traced"]
    for engine in engines:
        trial.train({"train.engine": engine, "train.total_steps": trial.count_steps_after(_ITERATION_COUNT)})
    config = trial.make_config({})
    factory, device = make_env_factory(config), choose_device(config.train.device)
    eager = Blueprint.from_config(config, inspect_env(config, factory), Engine("eager"), device)
    with configure_torch(config.train.threads), fork_global_rngs(eager.seed(SeedName.DRIVER)):
        batches = _collect_batches(eager, factory)
        initial, expected = _compute_state_after(eager, []), _compute_state_after(eager, batches)
        states = {engine: _compute_state_after(replace(eager, engine=Engine(engine)), batches) for engine in engines}
    expected_change = _compute_weight_change(initial, expected)
    if not (np.isfinite(expected_change).all() and expected_change.any()):
        raise ConformanceFailure(f"the weights are unchanged or not finite after {len(batches)} batches.")
    details = []
    for engine, state in states.items():
        if unmatched := expected.keys() ^ state.keys():
            raise ConformanceFailure(f"only one of {engine} and eager has {min(unmatched)} in its state.")
        error, name = max((_compute_relative_error(expected[name], state[name]), name) for name in expected)
        if error > TOLERANCE:
            raise ConformanceFailure(f"{engine} differs from eager by {error:.1e} in {name} (limit {TOLERANCE:.0e}).")
        # At a small algo.lr, no step at all would be within TOLERANCE of the weights.
        change = _compute_weight_change(initial, state)
        change_error = np.abs(change - expected_change).sum() / np.abs(expected_change).sum()
        if change_error > _CHANGE_TOLERANCE:
            raise ConformanceFailure(
                f"{engine} differs from eager by {change_error:.1e} in the change of the weights "
                f"(limit {_CHANGE_TOLERANCE:.0e})."
            )
        details.append(f"{engine} is within {error:.1e} of eager")
    return f"{', '.join(details)} after {len(batches)} batches (limit {TOLERANCE:.0e})"


def _collect_batches(blueprint: Blueprint, factory: EnvFactory) -> list[Arrays]:
    config, replay = blueprint.config, blueprint.build("replay")
    schedule = UpdateSchedule(config.algo, config.env.num_envs)
    batches: list[Arrays] = []
    with closing(blueprint.build("collector", factory, blueprint.build_network(), 0)) as collector:
        for step in range(0, config.train.total_steps, config.round_steps):
            replay.add(collector.collect(config.algo.rollout_steps, step, 0))
            if replay.is_on_policy or schedule.count_due_updates(step + config.round_steps):
                batches += map(flatten_tree, replay.sample_batches(1, 0.0))
            if len(batches) >= _BATCH_COUNT:
                return batches[:_BATCH_COUNT]
    raise ConformanceFailure(f"{config.train.total_steps:,} steps gave {len(batches)} of {_BATCH_COUNT} batches.")


def _compute_state_after(blueprint: Blueprint, batches: list[Arrays]) -> dict[str, NDArray[Any]]:
    """The weights, and the floats in the learner's state. An optimiser's moments hold the gradients."""
    learner = blueprint.build("learner", blueprint.build_network())
    # Engines consume random numbers in different chunk sizes, so constants replace them.
    with SuppliedRandomNumbers(blueprint.device):
        for batch in batches:
            learner.update(flatten_tree(batch), 0.5)
    learner.pop_metrics()  # a mean near zero has no relative precision
    state = {"weights": export_weights(learner.network), "learner": learner.state_dict()}
    return {name: leaf for name, leaf in flatten_tree(state).items() if leaf.dtype.kind == "f"}


def _compute_weight_change(before: dict[str, NDArray[Any]], after: dict[str, NDArray[Any]]) -> NDArray[Any]:
    names = [name for name in before if name.startswith("weights.")]
    old, new = (np.concatenate([state[name] for name in names], axis=None) for state in (before, after))
    return np.subtract(new, old, out=np.zeros_like(new), where=new != old)  # a constant buffer may be infinite


def _compute_relative_error(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    if expected.shape != actual.shape or not np.array_equal(np.isfinite(expected), np.isfinite(actual)):
        return np.inf
    expected, actual = (array[np.isfinite(array)].astype(np.float64) for array in (expected, actual))
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-12))
