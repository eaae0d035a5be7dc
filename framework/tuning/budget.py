"""The trial limit of a study and the time limit of one `tune` call."""

import math
from dataclasses import dataclass
from time import monotonic

_SAFETY_FACTOR = 1.5  # multiplies the estimated confirmation time
_RUN_OVERHEAD_SECONDS = 1.5  # the final checkpoint, evaluation and plot, which trials skip
_COMPARISON_SECONDS = 4.0  # to start the confirmation, and write its report
_REPORT_SECONDS = 2.0


class BudgetTimeout(Exception):
    pass


@dataclass(frozen=True)
class Budget:
    max_trials: float  # per study; may be infinite
    max_seconds: float  # per call; may be infinite
    job_count: int
    confirmation_run_count: int
    start_time: float

    def estimate_confirmation_seconds(self, seconds_per_run: float) -> float:
        rounds = math.ceil(self.confirmation_run_count / self.job_count)
        return _SAFETY_FACTOR * rounds * (seconds_per_run + _RUN_OVERHEAD_SECONDS) + _COMPARISON_SECONDS * (rounds > 0)

    def get_remaining_search_seconds(self, seconds_per_run: float) -> float:
        """Reserves time for the confirmation, but at most half of `max_seconds`, so that the search has a result."""
        reserved_seconds = min(self.estimate_confirmation_seconds(seconds_per_run), self.max_seconds / 2)
        return self.get_remaining_seconds() - reserved_seconds

    def get_remaining_seconds(self) -> float:
        return self.start_time + self.max_seconds - _REPORT_SECONDS - monotonic()

    def check_deadline(self) -> None:
        if self.get_remaining_seconds() <= 0:
            raise BudgetTimeout
