"""Lets a user's code observe a run and act on it, at steps that depend only on the config."""

import copy
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from noisyrl.envs.calls import EnvCall
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.tester import Score
from noisyrl.framework.data import Episode
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.inference.agent import Agent
from noisyrl.framework.runs.tree_file import serialise_tree
from noisyrl.framework.seeding import SeedName, fork_global_rngs
from noisyrl.framework.training.events import EpisodesEnded, Evaluated, Event, Measured
from noisyrl.framework.training.iterations.iteration import Iteration
from noisyrl.framework.training.trainer import Trainer

log = logging.getLogger(__name__)


class RunControl:
    """What a callback can read and change. `episodes` are the training episodes since the last `on_metrics`."""

    def __init__(self, blueprint: Blueprint, trainer: Trainer, iteration: Iteration) -> None:
        self._blueprint, self._trainer, self._iteration = blueprint, trainer, iteration
        self.config = blueprint.config
        self.episodes: list[Episode] = []

    @property
    def step(self) -> int:
        return self._trainer.step_count

    @cached_property
    def agent(self) -> Agent:
        """Shares the learner's weights, so it is always current. Using it has no effect on training."""
        blueprint = replace(self._blueprint, engine=Engine("traced", may_fall_back=True))
        with fork_global_rngs(blueprint.seed(SeedName.AGENT)):
            return Agent(blueprint, self._trainer.learner.network)

    def call_env_method(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Calls the method on every training environment, on workers too, and returns the results."""
        return self._apply_call(EnvCall(name, False, arguments, keywords))

    def set_env_attribute(self, name: str, value: Any) -> None:
        """Sets an existing attribute of every training environment, or of the wrapper that has it."""
        self._apply_call(EnvCall(name, True, [value], {}))

    def set_schedule(self, name: str, definition: float | str) -> None:
        """Replaces `schedules.NAME` with a number, or with a schedule over the whole run."""
        definitions = {name.removeprefix("algo."): str(definition)}
        self._blueprint.scheduler.replace_schedules(definitions)
        self._iteration.send_schedules(definitions)

    def stop(self) -> None:
        """Finishes the run at this step."""
        self._trainer.is_stop_requested = True

    def _apply_call(self, call: EnvCall) -> list[Any]:
        if not _is_plain_data([list(call.arguments), call.keywords], sequence_types=(list, tuple)):
            raise UsageError(
                f"The values for the environment's '{call.name}' must be numbers, strings, arrays, or lists, tuples or "
                "dicts with string keys of those, so that a checkpoint can hold them."
            )
        calls = self._blueprint.env_calls
        calls.append(copy.deepcopy(call))  # first, for a worker that is replaced meanwhile
        try:
            return self._iteration.call_envs(call)
        except BaseException:
            calls.pop()
            raise


class Callback:
    """Override any of the `on_` methods. Attributes that hold plain data are saved, and restored on a resume."""

    def on_start(self, run: RunControl) -> None:
        """Runs before the first step, and not on a resume."""

    def on_metrics(self, run: RunControl, metrics: dict[str, float]) -> None:
        """Runs for each row of metrics.csv, which `train.log_every_steps` spaces."""

    def on_evaluation(self, run: RunControl, score: Score) -> None:
        """Runs for each row of evals.csv."""

    def state_dict(self) -> Any:
        state = {name: value for name, value in vars(self).items() if _is_plain_data(value)}
        skipped = [name for name, value in vars(self).items() if name not in state and isinstance(value, Collection)]
        if skipped:
            _warn_of_skipped_attributes(type(self).__name__, ", ".join(skipped))
        return state

    def load_state_dict(self, state: Any) -> None:
        vars(self).update(state)


class CallbackGroup:
    """`state` comes from the resumed checkpoint. Construct it before any collector, which repeats the stored calls."""

    def __init__(self, callbacks: Sequence[Callback], blueprint: Blueprint, state: dict[str, Any] | None) -> None:
        self._callbacks, self._blueprint = callbacks, blueprint
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise UsageError(f"Each callback must be an instance of noisyrl.Callback, not {callback!r}.")
        state = copy.deepcopy(state) or {"states": [], "env_calls": [], "schedules": {}, "episodes": []}
        remaining = list(callbacks)
        for name, callback_state in state["states"]:
            if (match := next((item for item in remaining if type(item).__name__ == name), None)) is not None:
                remaining.remove(match)
                match.load_state_dict(callback_state)
        blueprint.env_calls[:] = [EnvCall(*call) for call in state["env_calls"]]
        blueprint.scheduler.replace_schedules(state["schedules"])
        self._episodes = [Episode(*episode) for episode in state["episodes"]]

    def connect_trainer(self, trainer: Trainer, iteration: Iteration, is_new_run: bool) -> None:
        self._control = RunControl(self._blueprint, trainer, iteration)
        self._control.episodes = self._episodes
        for callback in self._callbacks if is_new_run else ():
            callback.on_start(self._control)

    def handle_event(self, event: Event) -> None:
        for callback in self._callbacks:
            if isinstance(event, Measured):
                callback.on_metrics(self._control, dict(event.metrics))
            elif isinstance(event, Evaluated):
                callback.on_evaluation(self._control, event.score)
        if isinstance(event, Measured):
            self._control.episodes = []
        elif isinstance(event, EpisodesEnded) and self._callbacks:
            self._control.episodes += event.episodes

    def state_dict(self) -> dict[str, Any]:
        states = [(type(callback).__name__, callback.state_dict()) for callback in self._callbacks]
        for name, state in states:
            try:
                serialise_tree(state)
            except TypeError as error:
                raise UsageError(f"{name}.state_dict() must return plain data: {error}.") from None
        changes = {"env_calls": self._blueprint.env_calls, "schedules": self._blueprint.scheduler.replacements}
        return {"states": states, "episodes": self._control.episodes, **changes}


def require_stored_callbacks(names: list[str], state: dict[str, Any] | None) -> None:
    """`names` are the class names of the callbacks that a resumed run has."""
    if missing := Counter(name for name, _ in (state or {}).get("states", ())) - Counter(names):
        raise UsageError(
            f"This run had the callbacks {', '.join(missing)}, which were passed from Python. "
            "Pass them again as callbacks= of noisyrl.resume, or pass callbacks=[] to continue without them."
        )


def _is_plain_data(value: Any, sequence_types: tuple[type, ...] = (list,)) -> bool:
    """Whether a checkpoint returns an equal value."""
    if type(value) is dict:
        return all(isinstance(key, str) and _is_plain_data(item, sequence_types) for key, item in value.items())
    if type(value) in sequence_types:
        return all(_is_plain_data(item, sequence_types) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | str)


@cache
def _warn_of_skipped_attributes(class_name: str, names: str) -> None:
    log.warning(
        "Checkpoints omit these attributes of %s, which are not plain data: %s. "
        "To save them, define state_dict() and load_state_dict().",
        *(class_name, names),
    )
