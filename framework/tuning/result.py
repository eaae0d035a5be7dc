"""The result of a study, and its output files."""

import itertools
import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from noisyrl.framework.config.resolve import to_yaml
from noisyrl.framework.reports.comparison import Comparison
from noisyrl.framework.reports.search import draw_search
from noisyrl.framework.reports.style import PaperFigure, save_figure
from noisyrl.framework.reports.tables import Table, format_csv
from noisyrl.framework.runs.files import write_text
from noisyrl.framework.runs.identity import format_value
from noisyrl.framework.tuning.objective import Objective
from noisyrl.framework.tuning.plan import TrialPlan
from noisyrl.framework.tuning.ranges import Choices
from noisyrl.framework.tuning.space import Space
from noisyrl.framework.tuning.study import Study, Trial
from noisyrl.framework.user_code.plugins import is_python_file

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Tuning:
    """`confirmation` compares the best trial with the source on held-out seeds. If None, `verdict` says why."""

    trials: pd.DataFrame
    best_config: Path
    best_trial: int
    best_values: dict[str, Any]
    confirmation: Comparison | None
    verdict: str
    figure: PaperFigure
    objective: Objective

    def describe(self) -> str:
        """Returns a plain-text summary."""
        counts = self.trials["status"].value_counts()
        parts = [f"Trials: {', '.join(f'{count} {status}' for status, count in counts.items())}."]
        rows = self.trials[self.trials["trial"].isin([0, self.best_trial])].set_index("trial")
        searched_keys = [column for column in rows.columns if "." in column]
        cells = {"": ["value", *searched_keys]}
        for number, row in rows.iterrows():
            value = f"{row['value']:.4g}" if row["status"] == "complete" else row["status"]
            cells[f"trial {number}" if number else "source"] = [value, *map(format_value, row[searched_keys])]
        parts.append(Table(f"On the search's seeds: {self.objective}", pd.DataFrame(cells), label_count=1).to_text())
        if self.confirmation is not None:
            parts.append(f"On fresh seeds: {self.confirmation.format_tables()['table'].to_text()}")
            parts.append("\n".join([*self.confirmation.verdicts, *self.confirmation.notes]))
        parts.append(f"{self.verdict}\nConfig: {self.best_config}")
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.describe()


def write_trials(study: Study, space: Space) -> pd.DataFrame:
    """Writes trials.csv. A key's cell is None if the key is unset or inactive in that trial."""
    trials = study.trials
    frame = pd.DataFrame(
        {
            "trial": [trial.number for trial in trials],
            "status": [trial.status for trial in trials],
            "value": [math.nan if trial.value is None else trial.value for trial in trials],
        }
        | {key: _make_column([trial.values.get(key) for trial in trials]) for key in space.ranges}
        | {name: [getattr(trial, name) for trial in trials] for name in ("by_seed", "seconds", "error")}
    )
    write_text(study.directory / "trials.csv", format_csv(frame))
    return frame


def _make_column(values: list[Any]) -> pd.Series:
    """Uses dtype object with None, or pandas would convert None to NaN and integers to floats."""
    return pd.Series(values, dtype=object if None in values else None)


def write_figure(study: Study, space: Space, objective: Objective, trials: pd.DataFrame, best: Trial) -> PaperFigure:
    scales = {
        key: key_range.values if isinstance(key_range, Choices) else "log" if key_range.is_log else "linear"
        for key, key_range in space.ranges.items()
    }
    figure = draw_search(trials, best.number, objective.goal, str(objective), scales)
    save_figure(figure, study.directory / "search.png", dpi=150)
    return figure


def write_best_config(study: Study, plan: TrialPlan, best: Trial, verdict: str) -> Path:
    """Writes a self-contained best.yaml. Plugin paths are relative to it, so the project is relocatable."""
    file = study.directory / "best.yaml"
    config = plan.resolve_config(best)
    plugins = [
        os.path.relpath(name, study.directory.resolve()) if is_python_file(name) else name for name in config.plugins
    ]
    text = f"# Trial {best.number} of `noisyrl tune`. {verdict}\n{to_yaml(replace(config, plugins=plugins))}"
    if file.exists() and file.read_bytes() not in (study.best_yaml.encode(), text.encode()):
        names = (study.directory / f"best.edited-{number}.yaml" for number in itertools.count(1))
        backup = file.rename(next(name for name in names if not name.exists()))
        log.warning("%s was modified; renamed it to %s.", file, backup.name)
    write_text(file, text)
    study.best_yaml = text
    study.write()
    return file
