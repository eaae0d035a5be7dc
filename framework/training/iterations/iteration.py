"""The interface between the trainer and an iteration strategy."""

from typing import Any, Protocol

from noisyrl.envs.calls import EnvCall
from noisyrl.framework.runtimes.evaluator import Evaluator
from noisyrl.framework.runtimes.messages import CollectorInitialState


class Iteration(Protocol):
    evaluator: Evaluator | None  # if evaluation has its own process

    def run_steps(self, target_step_count: int) -> None:
        """Collects and learns, up to the first round that reaches `target_step_count` further steps.

        It may take fewer steps, or none. On return, the state of every component can be saved.
        """

    def call_envs(self, call: EnvCall) -> list[Any]:
        """Returns the results of all training environments."""

    def send_schedules(self, definitions: dict[str, Any]) -> None:
        """Repeats `Scheduler.replace_schedules` in any other process that collects."""

    def get_collector_states(self) -> list[CollectorInitialState]:
        """A collector without a state starts new episodes when the run resumes."""

    def close(self) -> None: ...
