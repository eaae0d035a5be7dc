"""The `noisyrl` command. Commands import the framework only when they run, so that --help and `list` are fast."""

import importlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from noisyrl.errors import RunError, UsageError


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # resolved per record, because the progress bar redirects it


def main(arguments: Sequence[str] | None = None) -> None:
    app = App(
        name="noisyrl",
        help="Fast, modular reinforcement learning built around NoisyNet exploration.",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for name in ("train", "resume", "eval", "compare", "tune", "plot", "report", "export", "list", "new", "check"):
        app.command(importlib.import_module(f"noisyrl.scripts.{name}").command, name=name)
    logger = logging.getLogger("noisyrl")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(arguments, exit_on_error=False, print_error=False, verbose=False)
    except (UsageError, CycloptsError, RunError) as error:
        hint = " Settings are written as key=value, as in train.seed=3." * isinstance(error, UnknownOptionError)
        print(f"noisyrl: error: {error}{hint}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RunError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)


def run_command(command: str) -> None:
    """Makes `python scripts/train.py ...` equivalent to `noisyrl train ...`."""
    # Python puts this directory first in sys.path, where it would shadow a user's own train.py or eval.py.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    main([command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
