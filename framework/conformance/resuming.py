"""Checks that a stopped and resumed run is bit-identical to an uninterrupted run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.framework.conformance.report import ConformanceFailure
from noisyrl.framework.conformance.trees import flatten_tree
from noisyrl.framework.conformance.trial import Trial
from noisyrl.framework.launch.launch import resume
from noisyrl.framework.runs.reopen import load_weights
from noisyrl.framework.runs.run import Run

_ITERATIONS_BEFORE_STOP = 7  # a prime, so that the stop falls inside most periods
_ITERATION_COUNT = 15


def check_exact_resume(trial: Trial) -> str:
    stop, end = trial.count_steps_after(_ITERATIONS_BEFORE_STOP), trial.count_steps_after(_ITERATION_COUNT)
    overrides = {"train.total_steps": end, "train.schedule_steps": end}
    uninterrupted, stopped = trial.train(overrides), trial.train(overrides | {"train.total_steps": stop})
    update_count = stopped.summary["updates"]
    if not 0 < update_count < uninterrupted.summary["updates"]:
        raise ConformanceFailure(
            f"the agent does not update both before and after step {stop:,} of {end:,}, so nothing was compared."
        )
    resumed = resume(stopped, {"train.total_steps": end}, progress=False, trust=True)
    if differing_key := _find_first_difference(uninterrupted, resumed):
        if _find_first_difference(uninterrupted, trial.train(overrides)):
            raise ConformanceFailure(
                "two uninterrupted runs with the same seed differ. Look for an unseeded generator, "
                "or for module-level or class-level state."
            )
        raise ConformanceFailure(
            f"{differing_key} differs at step {end:,}, after a stop at step {stop:,}. "
            "Look for state that is in neither a component's state_dict nor a policy's memory."
        )
    return f"identical weights and episodes at step {end:,}, after a stop at step {stop:,} (update {update_count:,})"


def _find_first_difference(first: Run, second: Run) -> str | None:
    expected, actual = _load_final_state(first), _load_final_state(second)
    for name in expected | actual:
        if name not in expected or name not in actual or not np.array_equal(expected[name], actual[name]):
            return name
    return None


def _load_final_state(run: Run) -> dict[str, NDArray[Any]]:
    return flatten_tree(load_weights(run, "last") | {"episodes.csv": (run.path / "episodes.csv").read_text("utf-8")})
