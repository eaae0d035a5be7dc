"""Re-ranks the stored weights when a resume changes the environment or the evaluation."""

import logging
from typing import Any

from noisyrl.envs.instances import EnvFactory
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.config.keys import is_under
from noisyrl.framework.inference.evaluation import score_weights
from noisyrl.framework.launch.provenance import Provenance
from noisyrl.framework.seeding import SeedName
from noisyrl.framework.training.trainer import Trainer

log = logging.getLogger(__name__)


def affects_scores(key: str) -> bool:
    """Includes every `code` key, since any user module may define a wrapper, a policy or a tester."""
    return is_under(key, "env", "eval", "code") and key != "eval.every_steps"


def restore_best_weights(
    blueprint: Blueprint,
    factory: EnvFactory,
    trainer: Trainer,
    provenance: Provenance,
    stored_best: dict[str, Any] | None,
) -> dict[str, Any] | None:
    """Returns the better of `stored_best` and the last weights, and updates `trainer.ranking` to match."""
    config, ranking = blueprint.config, trainer.ranking
    best = None if ranking.best is None else stored_best  # without a rank, these are just the final weights
    changed_keys = provenance.find_changed_keys(config)
    if not (trainer.step_count and any(map(affects_scores, changed_keys))):
        return best
    is_new_environment = any(map(provenance.defines_environment, changed_keys))
    if not config.eval.episodes:
        if is_new_environment:
            ranking.best = trainer.last_mean_return = best = None
        return best
    # Loss metrics cannot be recomputed, so they stay valid only if the environment is unchanged.
    scalars = {} if is_new_environment else ranking.best or {}
    ranking.best, last = None, trainer.export_weights()
    candidates = [] if best is None else [(best, scalars)]
    if best is None or best["step"] != last["step"]:
        candidates.append((last, {}))
    best = None
    for weights, columns in candidates:
        seed = blueprint.seed(SeedName.EVALUATION, weights["step"])
        eval_factory = factory.offset_indices(config.training_env_count)
        score = score_weights(blueprint, eval_factory, weights["network"], config.eval.episodes, seed)
        log.info("Re-evaluated the weights of step %s: mean return %.6g.", f"{weights['step']:,}", score.mean_return)
        if ranking.update_best_metrics(columns | score.columns):
            best = weights
    trainer.last_mean_return = score.mean_return
    return best
