"""Sends the trainer's events to a run's recorders, and detaches an optional one that raises."""

import inspect
import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from noisyrl.errors import UsageError
from noisyrl.framework.config.kwargs import decode_argument
from noisyrl.framework.config.references import redact_text
from noisyrl.framework.config.schema import Config
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.runs.tree_file import serialise_tree
from noisyrl.framework.training.events import Event

log = logging.getLogger(__name__)


def decode_recorder_kwargs(config: Config, classes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Rejects arguments that a constructor does not take, which would otherwise only detach its recorder."""
    decoded = {}
    for name in classes.keys() & config.recorder_kwargs.keys():
        key = f"recorder_kwargs.{name}"
        decoded[name] = decode_argument(key, config.recorder_kwargs[name]) or {}
        try:
            inspect.signature(classes[name]).bind(config, Path(), None, **decoded[name])
        except TypeError as error:
            raise UsageError(f"{key} does not fit {classes[name].__name__}: {error}.") from None
    return decoded


class RecorderGroup:
    """`states` and `failures` come from the resumed checkpoint. A detached recorder keeps its last state."""

    def __init__(self, step: int, states: Mapping[str, Any], failures: list[dict[str, Any]]) -> None:
        self._step, self._states = step, dict(states)
        self.failures = list(failures)
        self._recorders: dict[str, Recorder] = {}
        self._required: set[str] = set()

    def open(
        self, classes: Mapping[str, Any], config: Config, run_directory: Path, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """A constructor's UsageError aborts the run, since it indicates an invalid setting rather than an outage."""
        self._required = {name for name, item in classes.items() if getattr(item, "is_required", False)}
        self._states = {name: self._states.get(name) for name in classes}
        for name, recorder_class in classes.items():
            try:
                self._recorders[name] = recorder_class(
                    config, run_directory, self._states[name], **(kwargs or {}).get(name, {})
                )
            except UsageError:
                raise
            except Exception as error:
                self._detach_or_raise(name, error)

    def record(self, event: Event) -> None:
        self._step = event.step
        for name, recorder in list(self._recorders.items()):
            try:
                recorder.record(event)
            except Exception as error:
                self._detach_or_raise(name, error)

    def state_dict(self) -> dict[str, Any]:
        for name, recorder in list(self._recorders.items()):
            try:
                state = recorder.state_dict()
                serialise_tree(state)  # fail here rather than while saving the checkpoint
                self._states[name] = state
            except Exception as error:
                self._detach_or_raise(name, error)
        return dict(self._states)

    def close(self) -> None:
        """The states stay available for the final checkpoint."""
        with ExitStack() as stack:
            for name in self._recorders:
                stack.callback(self._close_recorder, name)

    def _close_recorder(self, name: str) -> None:
        try:
            self._recorders[name].close()
        except Exception as error:
            self._detach_or_raise(name, error, is_closed=True)

    def _detach_or_raise(self, name: str, error: Exception, is_closed: bool = False) -> None:
        if name in self._required:
            raise error
        cause = redact_text(f"{type(error).__name__}: {error}")
        self.failures.append({"recorder": name, "step": self._step, "error": cause})
        log.warning(
            "The recorder %s failed at step %s, so the run continues without it. %s", name, f"{self._step:,}", cause
        )
        if (recorder := self._recorders.pop(name, None)) is not None and not is_closed:
            with suppress(Exception):
                recorder.close()
