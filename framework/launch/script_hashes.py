"""Migrates the script hashes of a run stored by version 0.1.0.

That version hashed bytecode, so other Python versions cannot reproduce its hashes.
"""

import json
import logging
import math
from typing import Any

from noisyrl.envs.factory import Creator
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint, inspect_env, make_env_factory
from noisyrl.framework.config.schema import Config
from noisyrl.framework.engine.choice import configure_torch
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.inference.evaluation import score_weights
from noisyrl.framework.runs import code
from noisyrl.framework.runs.files import write_text
from noisyrl.framework.runs.identity import SCRIPT, SCRIPT_ENV, convert_hashes_to_settings, find_bytecode_hashes
from noisyrl.framework.runs.reopen import load_weights, require_same_spaces
from noisyrl.framework.runs.run import Run
from noisyrl.framework.seeding import SeedName

log = logging.getLogger(__name__)

_SCORE_TOLERANCE = 1e-3  # rounding differs between torch versions


def migrate_script_hashes(run: Run, config: Config, env: Creator | None, training: dict[str, Any]) -> None:
    """Adopts the current script's hashes, unless that script fails to reproduce the run's `best_return`.

    Modifies `training`, a part of the last checkpoint, in memory and `summary.json` on disk.
    """
    provenance = json.loads(training["provenance"])
    if not (outdated := find_bytecode_hashes(provenance["settings"])):
        return
    summary = run.summary if (run.path / "summary.json").exists() else {}
    if summary and not find_bytecode_hashes(convert_hashes_to_settings(summary["code_hashes"])):
        current = _select_script_hashes(summary["code_hashes"])  # from an earlier call, which wrote no checkpoint
    else:
        try:
            current = _verify_script(run, config, env, summary.get("best_return"))
            if convert_hashes_to_settings(current).keys() != outdated.keys():
                raise UsageError("the current script defines different components of the run.")
        except UsageError as error:
            log.warning("%s keeps its script hash from an earlier release: %s", run.path, error)
            return
        _report_migration(run, current, summary.get("best_return") is not None)
        if summary:
            summary["code_hashes"] |= current
            write_text(run.path / "summary.json", json.dumps(summary, indent=2) + "\n")
    provenance["code_hashes"] |= current
    provenance["settings"] |= convert_hashes_to_settings(current)
    training["provenance"] = json.dumps(provenance)


def _select_script_hashes(hashes: dict[str, str]) -> dict[str, str]:
    return {name: hashes[name] for name in (SCRIPT, SCRIPT_ENV) if name in hashes}


def _verify_script(run: Run, config: Config, env: Creator | None, best_return: float | None) -> dict[str, str]:
    """Repeats the evaluation that produced `best_return`, and returns the current script's hashes."""
    weights = load_weights(run, "last")
    factory = make_env_factory(config, env, weights)
    with code.track_code_hashes(config, env) as hashes, configure_torch(1):
        if best_return is not None:
            engine = Engine("traced", may_fall_back=True)
            blueprint = Blueprint.from_config(config, inspect_env(config, factory, weights), engine)
            weights, seed = load_weights(run, "best"), blueprint.seed(SeedName.CONFIRMATION)
            require_same_spaces(blueprint.spaces, weights)
            score = score_weights(blueprint, factory, weights["network"], config.eval.episodes, seed).mean_return
            if not math.isclose(score, best_return, rel_tol=_SCORE_TOLERANCE):
                raise UsageError(f"its best_return is {best_return:.6g}, but the current script scores {score:.6g}.")
    return _select_script_hashes(hashes)


def _report_migration(run: Run, hashes: dict[str, str], has_score: bool) -> None:
    outcome = f"{run.path} had a script hash from an earlier release, and now has the current script's."
    if not has_score:
        log.warning("%s It has no best_return to verify, so the script is assumed to be unchanged.", outcome)
    elif hashes[SCRIPT] != hashes.get(SCRIPT_ENV):
        log.warning("%s Its best_return was reproduced, which cannot detect a changed loss or learner.", outcome)
    else:
        log.info("%s Its best_return was reproduced.", outcome)
