"""The scalar objective that ranks trials."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from noisyrl.errors import UsageError
from noisyrl.framework.runs.run import Run


@dataclass(frozen=True)
class Objective:
    metric: str
    goal: Literal["max", "min"]
    kind: Literal["area", "score"]

    def __str__(self) -> str:
        return f"{self.metric} averaged over training" if self.kind == "area" else f"{self.metric} of the finished run"

    @property
    def sign(self) -> int:
        return 1 if self.goal == "max" else -1

    def evaluate_run(self, run: Run, total_steps: int) -> float:
        if self.kind == "score":
            return run.score(self.metric)
        curve = run.curve(self.metric)
        if curve.empty:
            raise UsageError(f"The run has no value for {self.metric}.")
        return compute_normalised_area(curve, total_steps)


def compute_normalised_area(curve: pd.DataFrame, end_step: float) -> float:
    """Returns the area under `curve` on [0, `end_step`] divided by `end_step`, with constant extrapolation."""
    points = curve.groupby("step")["value"].mean()
    steps = np.array([0, *points.index[points.index < end_step], end_step])
    return float(np.trapezoid(np.interp(steps, points.index, points.to_numpy()), steps) / end_step)
