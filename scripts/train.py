from pathlib import Path

import noisyrl
from noisyrl.scripts.cli import run_command


def command(source: str, /, *overrides: str, out: Path | None = None, trust: bool = False) -> None:
    """Train an agent.

    Example: `noisyrl train cartpole/noisy_dqn train.seed=3 --out runs/first`

    Args:
        source: A preset, an algorithm's name, or a YAML file. `noisyrl list` shows the first two.
        overrides: Settings to change, each as key=value.
        out: A new or empty run directory. The default is a new one under runs/.
        trust: Allow an untrusted run to import code and read environment variables, if SOURCE is or extends its
            config.yaml.
    """
    print(noisyrl.train(source, overrides, out, trust=trust).describe())


if __name__ == "__main__":
    run_command("train")
