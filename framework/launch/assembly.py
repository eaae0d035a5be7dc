"""Builds the driver's components: new, from another run's weights, or from a checkpoint."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.normaliser import Normaliser
from noisyrl.framework.config.schema import Config
from noisyrl.framework.engine.choice import estimate_update_cost
from noisyrl.framework.launch.memory_check import build_checked_network
from noisyrl.framework.launch.validation import validate_components, validate_network
from noisyrl.framework.networks.network import Model
from noisyrl.framework.networks.weights import import_weights
from noisyrl.framework.runs.checkpoints import Checkpoints, CorruptCheckpointError
from noisyrl.framework.runs.reopen import load_weights, require_same_spaces
from noisyrl.framework.runs.run import Run
from noisyrl.framework.training.fused_updater import FusedOnPolicyUpdater, FusedReplayUpdater
from noisyrl.framework.training.trainer import Trainer
from noisyrl.framework.training.updater import OnPolicyUpdater, ReplayUpdater, Updater

log = logging.getLogger(__name__)

# By whether the iteration is fused, and whether the replay is on-policy.
_UPDATER_CLASSES: dict[tuple[bool, bool], type[Updater]] = {
    (False, False): ReplayUpdater,
    (False, True): OnPolicyUpdater,
    (True, False): FusedReplayUpdater,
    (True, True): FusedOnPolicyUpdater,
}


@dataclass
class LoadedCheckpoint:
    """The parts of a "last" checkpoint."""

    weights: dict[str, Any]
    training: dict[str, Any]
    replay: dict[str, Any] | None


def load_checkpoint(checkpoints: Checkpoints, may_roll_back: bool) -> LoadedCheckpoint:
    def load_parts(name: str) -> LoadedCheckpoint:
        weights, training, replay = (checkpoints.load(name, part) for part in ("weights", "training", "replay"))
        if weights is None or training is None:
            raise CorruptCheckpointError(f"The '{name}' checkpoint in {checkpoints.directory} is incomplete.")
        return LoadedCheckpoint(weights, training, replay)

    try:
        saved = load_parts("last")
    except CorruptCheckpointError as error:
        if not checkpoints.exists("previous"):
            raise
        saved = load_parts("previous")
        log.warning("%s Resuming from checkpoint 'previous', at step %s.", error, f"{saved.weights['step']:,}")
        checkpoints.fall_back_to_previous()
        return saved
    if may_roll_back and saved.training.get("should_roll_back"):  # see `Saver.save_after_error`
        with suppress(CorruptCheckpointError):
            saved = load_parts("previous")
            log.warning(
                "Checkpoint 'last' was written during a failed iteration. Resuming from 'previous', at step %s.",
                f"{saved.weights['step']:,}",
            )
            saved.training["follows_error"] = True
            checkpoints.fall_back_to_previous()
    return saved


def load_initial_weights(config: Config) -> dict[str, Any] | None:
    try:
        return load_weights(Run(run), config.train.init_checkpoint) if (run := config.train.init_from) else None
    except UsageError as error:
        raise UsageError(f"train.init_from: {error}") from None


def estimate_training_cost(blueprint: Blueprint) -> int:
    """Returns the run's update count, weighted by the size of an update."""
    validate_components(blueprint)
    algo, train, env_count = blueprint.config.algo, blueprint.config.train, blueprint.batch_env_count
    update_count = algo.count_planned_updates(train.schedule_steps or train.total_steps, env_count)
    batch_size = getattr(algo, "batch_size", algo.rollout_steps * env_count // getattr(algo, "minibatches", 1))
    network = build_checked_network(blueprint)
    parameters = sum(tensor.numel() for tensor in network.parameters()) if isinstance(network, Model) else 0
    # A fused step has half the operators of an update, and evaluation adds about as many steps again.
    step_cost = (train.schedule_steps or train.total_steps) // env_count if blueprint.is_fused else 0
    return estimate_update_cost(update_count, parameters, batch_size) + step_cost


def build_trainer(blueprint: Blueprint, saved: LoadedCheckpoint | None) -> Trainer:
    train = blueprint.config.train
    validate_components(blueprint)
    replay = blueprint.build("replay")
    network = build_checked_network(blueprint)
    validate_network(blueprint, network)
    normaliser = Normaliser(network, blueprint.algorithm.settings)
    weights = saved.weights if saved else load_initial_weights(blueprint.config)
    if weights is not None:
        require_same_spaces(blueprint.spaces, weights)
        import_weights(network, weights["network"])
        normaliser.load_state_dict(weights["normaliser"], continues=saved is not None)
    updater_class = _UPDATER_CLASSES[blueprint.is_fused, replay.is_on_policy]
    updater = updater_class(blueprint, blueprint.build("learner", network), replay, normaliser)
    trainer = Trainer(blueprint, updater)
    if saved is not None:
        trainer.load_state_dict(saved.training["trainer"])
        trainer.learner.load_state_dict(saved.training["learner"])
        if saved.replay is not None:
            updater.import_replay(saved.replay)
        elif not trainer.is_done:
            log.warning("The replay was dropped when this run finished. It refills before learning continues.")
        saved.replay = None  # frees the mapped file
    elif train.init_from and train.init_replay:
        stored = Checkpoints(Run(train.init_from).path).load("last", "replay")
        if replay.is_on_policy:
            raise UsageError(f"train.init_replay: {blueprint.config.algo.name} has no replay.")
        if not stored:
            raise UsageError(f"train.init_replay: {train.init_from} kept no replay. See checkpoint.keep_replay.")
        updater.import_replay(stored, continues=False)
    return trainer
