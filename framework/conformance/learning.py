"""Checks that the agent learns the toy task: in this process, and with a Ray worker collecting."""

from typing import Any

from noisyrl.framework.conformance.report import ConformanceFailure
from noisyrl.framework.conformance.tasks import TASKS
from noisyrl.framework.conformance.trial import Trial

_EVALUATION_COUNT = 25
_EPISODE_COUNT = 64


def check_learning_with_worker(trial: Trial) -> str:
    return check_learning(trial, {"runtime.workers": 1, "runtime.mode": "sync"})  # sync, for reproducibility


def check_learning(trial: Trial, overrides: dict[str, Any] | None = None) -> str:
    threshold = TASKS[trial.action_kind].return_threshold
    period = max(1, trial.agent.config.train.total_steps // _EVALUATION_COUNT)
    evaluation = {"train.stop_at_return": threshold, "eval.every_steps": period, "eval.episodes": _EPISODE_COUNT}
    summary = trial.train(evaluation | (overrides or {})).summary
    detail = (
        f"return {summary['last_return']:.2f} (threshold {threshold}) "
        f"after {summary['steps']:,} steps and {summary['updates']:,} updates"
    )
    if not summary["last_return"] >= threshold:  # also NaN
        raise ConformanceFailure(
            f"{detail}. Check the sign of the loss, and that it bootstraps with batch.discount. "
            "A slow learner may need a larger train.total_steps or algo.lr."
        )
    return detail
