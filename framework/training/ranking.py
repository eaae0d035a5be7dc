"""Chooses the best checkpoint by `eval.metric` and `eval.goal`."""

import math
from collections.abc import Mapping, Sequence

from noisyrl.errors import UsageError
from noisyrl.framework.config.columns import list_evaluation_columns
from noisyrl.framework.config.schema import Config, EvalSettings


class Ranking:
    """Keeps every column of the best evaluation, so that a run can be resumed with another metric."""

    def __init__(self, settings: EvalSettings) -> None:
        self._metric, self._sign = settings.metric, 1 if settings.goal == "max" else -1
        self.best: dict[str, float] | None = None

    def update_best_metrics(self, columns: Mapping[str, float]) -> bool:
        """Returns whether `columns` are the new best. The later of a tie is best, and a missing metric is worst."""
        value, best_value = (self._sign * row.get(self._metric, math.nan) for row in (columns, self.best or {}))
        if math.isnan(value) or value < best_value:
            return False
        self.best = dict(columns)
        return True


def check_ranking_metric(config: Config, training_metrics: Sequence[str]) -> None:
    """A loss names its metrics only when it runs, so `training_metrics` are known only after the first updates."""
    if config.eval.metric not in (names := [*list_evaluation_columns(config), *training_metrics]):
        raise UsageError(
            f"eval.metric={config.eval.metric} is not a column of this run's evals.csv or metrics.csv. "
            f"Choose from: {', '.join(names)}. env.info_keys=[K] adds mean_K. "
            "To continue: noisyrl resume RUN eval.metric=NAME"
        )
