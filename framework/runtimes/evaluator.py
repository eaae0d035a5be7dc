"""The interface of evaluators, and the one that runs in this process."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from noisyrl.envs.instances import EnvFactory
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.tester import Score, Tester
from noisyrl.framework.networks.network import Model
from noisyrl.framework.seeding import SeedName, fork_global_rngs


class EvaluationRequest(NamedTuple):
    """A snapshot of the agent at `step`."""

    step: int
    train_seconds: float
    weights: dict[str, Any]  # as a checkpoint holds them
    metrics: dict[str, float]  # the row of metrics.csv at this step, if one of its columns chooses the best checkpoint


class Evaluator(Protocol):
    def submit(self, request: EvaluationRequest, is_last: bool) -> None:
        """An evaluator that has fallen behind may skip any request but the last."""

    def pop_results(self, wait: bool) -> list[tuple[EvaluationRequest, Score]]:
        """Returns the new scores, in order. With `wait`, it waits for every submitted request."""

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the state that its environments keep from one evaluation to the next, if it can be saved."""


class LocalEvaluator:
    """Its tester shares the learner's network, which has the request's weights when that is submitted."""

    def __init__(
        self, blueprint: Blueprint, factory: EnvFactory, network: Model, state: dict[str, Any] | None = None
    ) -> None:
        self._blueprint = blueprint
        self._tester = open_tester(blueprint, factory, network)
        try:
            if state is not None:
                self._tester.load_state_dict(state)
        except BaseException:
            self.close()
            raise
        self._results: list[tuple[EvaluationRequest, Score]] = []

    def submit(self, request: EvaluationRequest, is_last: bool) -> None:
        self._results.append((request, self._tester.evaluate(self._blueprint.seed(SeedName.EVALUATION, request.step))))

    def pop_results(self, wait: bool) -> list[tuple[EvaluationRequest, Score]]:
        results, self._results = self._results, []
        return results

    def state_dict(self) -> dict[str, Any] | None:
        return self._tester.state_dict() if hasattr(self._tester, "state_dict") else None  # a plugin's may have none

    def close(self) -> None:
        self._tester.close()


def open_tester(blueprint: Blueprint, factory: EnvFactory, network: Model) -> Tester:
    """Its environments take the indices that follow the collectors'."""
    config, blueprint = blueprint.config, replace(blueprint, validates_info_keys=False)
    factory = factory.offset_indices(config.training_env_count)
    with fork_global_rngs(blueprint.seed(SeedName.TESTER)):
        return blueprint.build("tester", factory, network, config.eval.episodes)
