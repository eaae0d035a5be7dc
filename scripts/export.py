from pathlib import Path

import noisyrl
from noisyrl.scripts.cli import run_command


def command(
    run: Path,
    /,
    *overrides: str,
    out: Path | None = None,
    checkpoint: str = "best",
    values: bool = False,
    probabilities: bool = False,
    trust: bool = False,
) -> None:
    """Write an agent as an ONNX file, which runs without torch or noisyrl.

    Example: `noisyrl export runs/first`

    Args:
        run: The run directory.
        overrides: The new location of a moved plugin, as plugins=NEW_PATH.
        out: A .onnx file. The default is policy.onnx in the run directory.
        checkpoint: The checkpoint to export: best, last, or a step that checkpoint.every_steps kept.
        values: Also output the Q-values, or the state's value.
        probabilities: Also output the probability of each discrete action.
        trust: Allow an untrusted run to import code.
    """
    outputs = {"values": values, "probabilities": probabilities}
    print(noisyrl.export(run, out, checkpoint=checkpoint, overrides=overrides, trust=trust, **outputs))


if __name__ == "__main__":
    run_command("export")
