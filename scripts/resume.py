from pathlib import Path

import noisyrl
from noisyrl.scripts.cli import run_command


def command(run: Path, /, *overrides: str, trust: bool = False) -> None:
    """Resume an interrupted run, or extend a finished one.

    Example: `noisyrl resume runs/first train.total_steps=100000`

    Args:
        run: The run directory.
        overrides: Settings to change, each as key=value.
        trust: Allow an untrusted run to import code and read environment variables.
    """
    print(noisyrl.resume(run, overrides, trust=trust).describe())


if __name__ == "__main__":
    run_command("resume")
