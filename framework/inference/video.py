"""Records a video of the episodes that `evaluate` runs for a stored checkpoint."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noisyrl.envs.factory import Creator
from noisyrl.envs.rendering import RecordingComplete
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import make_env_factory
from noisyrl.framework.components.tester import Score
from noisyrl.framework.config.layers import Overrides
from noisyrl.framework.config.references import redact_errors
from noisyrl.framework.console import make_progress_bar
from noisyrl.framework.inference.evaluation import evaluate
from noisyrl.framework.inference.video_file import open_video_writer, require_video_file
from noisyrl.framework.runs.reopen import load_weights, make_stored_layer, resolve_inference_config
from noisyrl.framework.runs.run import Run
from noisyrl.framework.tensor_envs.recording import make_rendering_factory

# pygame would otherwise open display and audio devices, print a banner to stdout, and intercept SIGTERM.
_HEADLESS_ENVIRON = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}


@dataclass(frozen=True)
class Clip:
    """A path-like video file. `returns` and `lengths` cover only the episodes that were recorded in full."""

    path: Path
    seconds: float
    returns: list[float]
    lengths: list[int]

    def __fspath__(self) -> str:
        return str(self.path)

    def describe(self, score: Score) -> str:
        """Returns a readable summary. `score` is the result of `evaluate` with the same arguments."""
        text = f"Wrote {self.path}: {self.seconds:.1f} s"
        text += f", showing {len(self.returns)} of the {len(score.returns)} episodes in full."
        recorded, evaluated = (Counter(zip(result.returns, result.lengths, strict=True)) for result in (self, score))
        if recorded - evaluated:
            text += " They differ from the evaluated ones: the environment is not determined by its seed and actions."
        return text


class _DurationReached(Exception):
    pass


@redact_errors()
def record(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    episodes: int = 100,
    *,
    seconds: float = 30.0,
    seed: int = 0,
    checkpoint: str | int = "best",
    overrides: Overrides = (),
    env: Creator | None = None,
    trust: bool = False,
    progress: bool = True,
) -> Clip:
    """Writes an MP4 or a GIF of the episodes that `evaluate` runs with the same arguments, in sequence.

    Args:
        seconds: the maximum duration of the video.
        progress: show a progress bar, if standard error is a terminal.
    """
    path = Path(file).expanduser()
    if not 0 < seconds < math.inf:
        raise UsageError(f"A video's length must be a positive number of seconds, not {seconds}.")
    require_video_file(path)
    bar = make_progress_bar(is_shown=progress, transient=True)

    def write_frame(frame: Any, frame_rate: float) -> None:
        if writer.seconds >= seconds:
            raise _DurationReached
        writer.add_frame(frame, frame_rate)
        bar.update(task, completed=writer.seconds)

    with _use_headless_rendering(), open_video_writer(path) as writer, bar, suppress(_DurationReached):
        config = resolve_inference_config(make_stored_layer(Run(run), overrides, trust), overrides)
        factory = make_env_factory(config, env, load_weights(Run(run), checkpoint))
        source = make_rendering_factory(factory, write_frame)
        task = bar.add_task("Recording", total=seconds)
        # The environments step in parallel, so the evaluation is repeated for each recorded environment.
        while source.env_index < source.size:
            with suppress(RecordingComplete):
                evaluate(run, episodes, seed=seed, checkpoint=checkpoint, overrides=overrides, env=source, trust=trust)
            source.env_index += 1
    return Clip(path, writer.seconds, [game.score for game in source.games], [game.length for game in source.games])


@contextmanager
def _use_headless_rendering() -> Iterator[None]:
    added = {name: value for name, value in _HEADLESS_ENVIRON.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
