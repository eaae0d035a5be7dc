"""Trains a preset for ten times its steps, and prints throughput and memory per tenth, and the checkpoint time."""

import tempfile
from pathlib import Path
from typing import Any

import cyclopts
import psutil
from stopwatch import print_row

import noisyrl
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.config.schema import Config
from noisyrl.framework.recorders.recorder import Recorder
from noisyrl.framework.training.events import Event, Measured


@noisyrl.register("recorder", "deciles")
class DecileRecorder(Recorder):
    def __init__(self, config: Config, directory: Path, state: Any = None) -> None:
        self._interval_steps, self._step, self._seconds = config.train.total_steps // 10, 0, 0.0
        print_row("Step", "Steps/s", "Resident MB", is_header=True)

    def record(self, event: Event) -> None:
        if isinstance(event, Measured) and event.step // self._interval_steps > self._step // self._interval_steps:
            speed = (event.step - self._step) / (event.train_seconds - self._seconds)
            print_row(f"{event.step:,}", f"{speed:,.0f}", f"{psutil.Process().memory_info().rss / 1e6:,.1f}")
            self._step, self._seconds = event.step, event.train_seconds


def main(preset: str = "cartpole/noisy_dqn", *overrides: str) -> None:
    steps = 10 * load_config(preset).train.total_steps
    with tempfile.TemporaryDirectory(dir=".") as directory:  # on a real disk, which /tmp may not be
        settings = [f"train.total_steps={steps}", "train.seed=100", "recorders=[deciles]"]
        settings = list({text.partition("=")[0]: text for text in (*settings, *overrides)}.values())
        summary = noisyrl.train(preset, settings, directory, progress=False).summary
    save_seconds, total_seconds = summary["checkpoint_seconds"], summary["total_seconds"]
    print(f"Checkpoints took {save_seconds:.1f} s of {total_seconds:.0f} s: {save_seconds / total_seconds:.1%}.")


if __name__ == "__main__":
    cyclopts.run(main)
