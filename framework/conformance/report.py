"""The results of the checks."""

from dataclasses import dataclass

from noisyrl.errors import RunError


class ConformanceFailure(Exception):
    """Raised by a check that ran to completion and failed."""


@dataclass(frozen=True)
class Outcome:
    check: str
    action_kind: str
    passed: bool
    detail: str
    seconds: float

    def __str__(self) -> str:
        title = f"{self.check} ({self.action_kind})"
        return f"{'ok' if self.passed else 'FAILED':<6} {title:<20} {self.detail} [{self.seconds:.1f} s]"


@dataclass(frozen=True)
class Report:
    algorithm: str
    outcomes: tuple[Outcome, ...]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.passed]

    @property
    def verdict(self) -> str:
        result = f"fails {len(self.failures)}" if self.failures else f"passes {len(self.outcomes)}"
        return f"{self.algorithm} {result} of {len(self.outcomes)} checks."

    def __str__(self) -> str:
        return "\n".join([*map(str, self.outcomes), self.verdict])


class CheckFailed(RunError):
    """Its message has a line for each failure, and `report` has every outcome."""

    def __init__(self, report: Report) -> None:
        super().__init__("\n".join([report.verdict, *map(str, report.failures)]))
        self.report = report
