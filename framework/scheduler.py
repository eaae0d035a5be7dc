"""Writes the current value of each schedule into the settings that an algorithm and its components read."""

import copy
from typing import Any

import torch

from noisyrl.errors import UsageError
from noisyrl.framework.config.fields import Scheduling, get_rule
from noisyrl.framework.config.schedules import Schedule, find_scheduled_settings, parse_schedule
from noisyrl.framework.config.schema import Config


class Scheduler:
    """`settings` is a copy of `config.algo`. A scheduled value that a graph reads is a tensor there."""

    def __init__(self, config: Config) -> None:
        self._config, self.settings = config, copy.copy(config.algo)
        self.replacements: dict[str, Any] = {}  # the definitions that were set during the run
        self.is_active = False
        self._entries: dict[str, tuple[Schedule, list[str], torch.Tensor | None]] = {}
        for name, definition in config.schedules.items():
            if definition is not None:
                self._add_schedule(name, parse_schedule(config, name, definition))
        self.load_values(0.0)

    def load_values(self, progress: float) -> None:
        for schedule, field_names, tensor in self._entries.values():
            value = schedule.compute_value(progress)
            for field_name in field_names:
                setattr(self.settings, field_name, value if tensor is None else tensor.fill_(value))

    def replace_schedules(self, definitions: dict[str, Any]) -> None:
        for name, definition in definitions.items():
            schedule = parse_schedule(self._config, name, definition)
            if name not in self._entries and self._get_scheduling(name)[1].is_tensor:
                raise UsageError(f"{name} is fixed in this run's graphs. Start the run with schedules.{name}=constant.")
            self._add_schedule(name, schedule)
            self.replacements[name] = definition

    def _get_scheduling(self, name: str) -> tuple[str, Scheduling]:
        field_name = find_scheduled_settings(self._config)[name]
        return field_name, get_rule(self.settings, field_name).scheduling or Scheduling()

    def _add_schedule(self, name: str, schedule: Schedule) -> None:
        field_name, scheduling = self._get_scheduling(name)
        tensor = self._entries[name][2] if name in self._entries else torch.zeros(()) if scheduling.is_tensor else None
        self.is_active = True
        self._entries[name] = schedule, [field_name, *scheduling.end_fields], tensor
        for factor_field in scheduling.factor_fields:
            setattr(self.settings, factor_field, 1.0)
