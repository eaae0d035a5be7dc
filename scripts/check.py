import sys

import noisyrl
from noisyrl.scripts.cli import run_command


def command(source: str, /, *overrides: str, only: str | None = None, trust: bool = False) -> None:
    """Check that an algorithm learns a toy task, matches across engines, resumes exactly and trains on a worker.

    Example: `noisyrl check my_dqn plugins=my_dqn.py --only learns,resume`

    Args:
        source: An algorithm's name, a preset, or a YAML file. Only its agent settings are used, scaled down.
        overrides: Settings to change, each as key=value. train.engine=compiled checks that engine too.
        only: A comma-separated subset of learns, engines, resume and worker.
        trust: Allow an untrusted run to import code, if SOURCE is or extends its config.yaml.
    """
    try:
        report = noisyrl.check(source, overrides, only, progress=lambda line: print(line, flush=True), trust=trust)
    except noisyrl.CheckFailed as failure:
        print(failure.report.verdict)
        sys.exit(1)
    print(report.verdict)


if __name__ == "__main__":
    run_command("check")
