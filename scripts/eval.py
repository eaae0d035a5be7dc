import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from json import dumps
from pathlib import Path
from typing import Any

import noisyrl
from noisyrl.scripts.cli import run_command


def command(
    run: Path,
    /,
    *overrides: str,
    episodes: int = 100,
    seed: int = 0,
    checkpoint: str = "best",
    baseline: str | None = None,
    json: bool = False,
    video: Path | None = None,
    video_seconds: float = 30.0,
    trust: bool = False,
) -> None:
    """Evaluate a trained agent on new episodes.

    Example: `noisyrl eval runs/first --episodes 100 --json --video first.mp4`

    Args:
        run: The run directory.
        overrides: Settings to change, such as eval.noise=true or train.device=cuda.
        episodes: The number of episodes.
        seed: The seed of the episodes.
        checkpoint: The checkpoint to evaluate: best, last, or a step that checkpoint.every_steps kept.
        baseline: Evaluate this function instead, on the same episodes, as in rules.py:reorder.
        json: Print one JSON object, with every episode's return and length.
        video: Also record the episodes to this .mp4 or .gif file.
        video_seconds: The maximum duration of the video.
        trust: Allow an untrusted run to import code.
    """
    options: dict[str, Any] = {"seed": seed, "checkpoint": checkpoint, "overrides": overrides, "trust": trust}
    if baseline and video:
        raise noisyrl.UsageError("--video records the run's agent, so it cannot be combined with --baseline.")
    function = _import_baseline(baseline) if baseline else None
    subject = baseline or f"the {checkpoint} checkpoint"
    with _redirect_output_to_stderr():  # an environment's output must not corrupt the JSON
        clip = None if video is None else noisyrl.record(run, video, episodes, seconds=video_seconds, **options)
        score = noisyrl.evaluate(run, episodes, baseline=function, **options)
    if clip is not None:
        print(clip.describe(score), file=sys.stderr)
    if score.capped:
        print(score.describe_step_cap(), file=sys.stderr)
    if json:
        print(
            dumps(
                score.to_json()
                | {"checkpoint": checkpoint, "seed": seed}
                | ({"baseline": baseline} if baseline else {})
            )
        )
    else:
        print(
            f"Mean return {score.mean_return:.6g} over {episodes} episodes of {subject} "
            f"(std {score.std_return:.3g}, min {min(score.returns):.6g}, max {max(score.returns):.6g})."
        )
        for name, mean in score.info_means.items():
            print(f"{name}: {mean:.6g}")


def _import_baseline(name: str) -> Any:
    from noisyrl.framework.config.baselines import find_baseline
    from noisyrl.framework.config.layers import make_override_layer
    from noisyrl.framework.user_code.plugins import import_plugins

    values = make_override_layer({"algo.function": name}).values
    import_plugins(values.get("plugins", []))
    return find_baseline(values["algo.function"])


@contextmanager
def _redirect_output_to_stderr() -> Iterator[None]:
    """Also redirects file descriptor 1, because native code and child processes bypass `sys.stdout`."""
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


if __name__ == "__main__":
    run_command("eval")
