"""Sampling and pruning with Optuna.

Each call rebuilds an Optuna study from the recorded trials, so a worker needs no connection to the driver, and a
resumed search matches an uninterrupted one.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.trial import FrozenTrial, TrialState, create_trial

from noisyrl.framework.console import suppress_log_warnings
from noisyrl.framework.tuning.objective import Objective
from noisyrl.framework.tuning.ranges import Choices, Range
from noisyrl.framework.tuning.space import Space
from noisyrl.framework.tuning.study import Trial

_SAMPLER_STARTUP_TRIALS = 8  # sampled uniformly
_PRUNER_STARTUP_TRIALS = 4
_PRUNER_WARMUP_STEPS = 3
_KEPT_PERCENTILE = 75  # a noisy curve is tested repeatedly, so the median would prune nearly every trial
_MAX_TPE_SAMPLES, _MAX_SAMPLES = 10, 200  # attempts to sample untried values
# TPE ignores FAIL trials and would resample their region. It ranks PRUNED trials without intermediate values last.
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
    "running": TrialState.RUNNING,
}


def propose_values(space: Space, objective: Objective, trials: Sequence[Trial], seed: int) -> dict[str, Any] | None:
    """Returns untried values, or None if `_MAX_SAMPLES` attempts find none."""
    has_complete_trial = any(trial.status == "complete" for trial in trials)  # else TPE would model failures
    with _suppress_optuna_logs():
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_SAMPLER_STARTUP_TRIALS if has_complete_trial else len(trials) + _MAX_SAMPLES,
            multivariate=True,
            group=True,
            constant_liar=True,
            seed=seed,
        )
        study = _create_study(objective, [_to_frozen_trial(trial, space) for trial in trials], sampler=sampler)
        for attempt in range(1, _MAX_SAMPLES):
            values = _sample_values(study.ask(), space)
            if all(values != trial.values for trial in trials):
                return values
            if attempt == _MAX_TPE_SAMPLES:  # TPE keeps repeating tried values
                study.sampler = optuna.samplers.RandomSampler(seed)
    return None


def should_prune(objective: Objective, finished: Sequence[Trial], progress: Sequence[float]) -> bool:
    """Returns whether `progress[-1]` is in the worst quartile of the complete trials at the same report index."""
    pruner = optuna.pruners.PercentilePruner(
        _KEPT_PERCENTILE, n_startup_trials=_PRUNER_STARTUP_TRIALS, n_warmup_steps=_PRUNER_WARMUP_STEPS
    )
    with _suppress_optuna_logs():
        complete = [_to_frozen_trial(trial, Space({}, {})) for trial in finished if trial.status == "complete"]
        optuna_trial = _create_study(objective, complete, pruner=pruner).ask()
        optuna_trial.report(progress[-1], len(progress))  # only the latest: the pruner uses the best value
        return optuna_trial.should_prune()


def _create_study(objective: Objective, trials: Sequence[FrozenTrial], **kwargs: Any) -> optuna.Study:
    study = optuna.create_study(direction="maximize" if objective.goal == "max" else "minimize", **kwargs)
    study.add_trials(trials)
    return study


def _to_frozen_trial(trial: Trial, space: Space) -> FrozenTrial:
    """Omits keys whose value is outside the range, as the source config's may be."""
    parameters, distributions = {}, {}
    for key, key_range in space.ranges.items():
        if key in trial.values and (value := trial.values[key]) in key_range:
            parameters[key] = key_range.values.index(value) if isinstance(key_range, Choices) else value
            distributions[key] = _to_distribution(key_range)
    return create_trial(
        state=_STATES[trial.status],
        value=trial.value if trial.status == "complete" else None,
        params=parameters,
        distributions=distributions,
        intermediate_values={} if trial.status == "failed" else dict(enumerate(trial.progress, 1)),
    )


def _to_distribution(key_range: Range) -> BaseDistribution:
    if isinstance(key_range, Choices):  # by index, because Optuna rejects lists as choices
        return CategoricalDistribution(range(len(key_range.values)))
    if key_range.is_integer:
        return IntDistribution(int(key_range.low), int(key_range.high), log=key_range.is_log)
    return FloatDistribution(key_range.low, key_range.high, log=key_range.is_log)


def _sample_values(optuna_trial: optuna.Trial, space: Space) -> dict[str, Any]:
    sampled: dict[str, Any] = {}
    for key, key_range in space.ranges.items():
        if not space.is_active(key, sampled):
            continue
        if isinstance(key_range, Choices):
            sampled[key] = key_range.values[optuna_trial.suggest_categorical(key, range(len(key_range.values)))]
        elif key_range.is_integer:
            sampled[key] = optuna_trial.suggest_int(key, int(key_range.low), int(key_range.high), log=key_range.is_log)
        else:
            value = optuna_trial.suggest_float(key, key_range.low, key_range.high, log=key_range.is_log)
            sampled[key] = key_range.round_value(value)
    return sampled


@contextmanager
def _suppress_optuna_logs() -> Iterator[None]:
    with suppress_log_warnings("optuna"), warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        yield
