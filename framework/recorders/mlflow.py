"""Sends a run to MLflow."""

import os
import time
from pathlib import Path
from typing import Any

from noisyrl.extras import require_extra
from noisyrl.framework.config.schema import Config
from noisyrl.framework.recorders.trackers import TABLES, TrackerRecorder
from noisyrl.framework.registry import register
from noisyrl.framework.runs.run import Run

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # the run goes to the user's store, and nowhere else
require_extra("The MLflow recorder", "mlflow", "mlflow")

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param  # noqa: E402


@register("recorder", "mlflow")
class MLflowRecorder(TrackerRecorder):
    def __init__(
        self,
        config: Config,
        run_directory: Path,
        state: Any = None,
        *,
        uri: str | None = None,
        experiment: str | None = None,
        tags: dict[str, Any] | None = None,
    ) -> None:
        self._client = client = MlflowClient(uri)
        if state is None:
            name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "noisyrl")
            existing = client.get_experiment_by_name(name)
            experiment_id = existing.experiment_id if existing else client.create_experiment(name)
            run = client.create_run(experiment_id, tags=tags, run_name=run_directory.name)
            settings = Run(run_directory).stored_config().values
            client.log_batch(run.info.run_id, params=[Param(key, str(value)) for key, value in settings.items()])
        else:
            run = client.get_run(state["run_id"])
            client.update_run(run.info.run_id, "RUNNING")
        super().__init__(run.info.run_id, {table: run.data.metrics.get(f"{table}/step", -1) for table in TABLES}, state)

    def log_row(self, row: dict[str, float], step: int) -> None:
        timestamp = int(time.time() * 1000)
        self._client.log_batch(self.run_id, [Metric(key, float(value), timestamp, step) for key, value in row.items()])

    def close(self) -> None:
        self._client.set_terminated(self.run_id)
