"""Sends a run to Weights & Biases."""

import os
from pathlib import Path
from typing import Any

from noisyrl.extras import require_extra
from noisyrl.framework.config.schema import Config
from noisyrl.framework.recorders.trackers import TABLES, TrackerRecorder
from noisyrl.framework.registry import register
from noisyrl.framework.runs.run import Run

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # the run goes to the user's project, and nowhere else
require_extra("The Weights & Biases recorder", "wandb", "wandb")

import wandb  # noqa: E402

# By default it would also upload the terminal's output and the command line, which can hold a secret of env.kwargs.
_PRIVATE_SETTINGS: dict[str, Any] = {"console": "off", "x_disable_meta": True, "disable_git": True, "silent": True}


@register("recorder", "wandb")
class WandbRecorder(TrackerRecorder):
    def __init__(
        self,
        config: Config,
        run_directory: Path,
        state: Any = None,
        *,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Any = None,
    ) -> None:
        self._run = run = wandb.init(
            project=project or os.environ.get("WANDB_PROJECT", "noisyrl"),
            entity=entity,
            group=group,
            tags=tags,
            mode=mode,
            name=run_directory.name,
            dir=run_directory,
            config=Run(run_directory).stored_config().values,
            id=state and state["run_id"],
            resume=state and "allow",
            reinit="create_new",
            settings=_PRIVATE_SETTINGS,
        )
        for table in TABLES:  # its own step must increase, but an evaluation can arrive after later metrics
            run.define_metric(f"{table}/*", step_metric=f"{table}/step")
        super().__init__(run.id, {table: run.summary.get(f"{table}/step", -1) for table in TABLES}, state)

    def log_row(self, row: dict[str, float], step: int) -> None:
        self._run.log(row)

    def close(self) -> None:
        self._run.finish()
