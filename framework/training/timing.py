"""Where a run's time goes, and how stale its experience is."""

from dataclasses import dataclass, field


@dataclass
class Timing:
    """Totals since the start of the run, in the driver's time unless noted."""

    collect_seconds: float = 0.0  # summed over collectors
    learn_seconds: float = 0.0
    wait_seconds: float = 0.0  # for workers, including sending and receiving
    eval_seconds: float = 0.0
    build_seconds: float = 0.0  # capturing and compiling graphs, which the other totals exclude
    worker_seconds: float = 0.0  # the time available to workers, busy or not


@dataclass
class Lag:
    """Updates between the weights that collected a fragment and those that learn from it."""

    total: int = 0
    fragment_count: int = 0
    maximum: int = 0

    def add(self, lag: int) -> None:
        self.total, self.fragment_count, self.maximum = (
            self.total + lag,
            self.fragment_count + 1,
            max(self.maximum, lag),
        )

    def get_metrics(self) -> dict[str, float]:
        count = self.fragment_count
        return {"policy_lag": self.total / count, "max_policy_lag": self.maximum} if count else {}


@dataclass
class Statistics:
    """What an iteration reports to the trainer."""

    timing: Timing = field(default_factory=Timing)
    lag: Lag = field(default_factory=Lag)
    worker_engine_name: str | None = None  # if workers compute the gradients
