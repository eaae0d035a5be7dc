"""Output paths and the `compare` call shared by the studies of docs/results.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from contenders import RESULTS, ROOT
from omegaconf import OmegaConf

import noisyrl

TABLES = ROOT / "docs/results"
FIRST_REPORTED_SEED = 100

Settings = dict[str, Any]  # by dotted key, as in a YAML file


def compare_settings(study: str, agents: Mapping[str, Settings], **options: Any) -> noisyrl.Comparison:
    """Write a YAML file per TASK/AGENT, and run `compare` on them in the study's directory."""
    files = [RESULTS / f"{study}-agents/{name}.yaml" for name in agents]
    for file, settings in zip(files, agents.values(), strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(settings, file)
    return noisyrl.compare(*files, out=RESULTS / study, **options)


def save_scores(study: str) -> None:
    get_table_path(study).write_bytes((RESULTS / study / "runs.csv").read_bytes())


def save_curves(study: str, *metrics: str) -> None:
    noisyrl.plot(RESULTS / study, metric=metrics, points=20, table=get_table_path(f"{study}-curves"))


def get_table_path(name: str) -> Path:
    TABLES.mkdir(exist_ok=True)
    return TABLES / f"{name}.csv"
