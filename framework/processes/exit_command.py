"""Runs a cleanup command when this process exits for any reason, including SIGKILL."""

import os
import subprocess
from typing import BinaryIO


def register_exit_command(command: str) -> BinaryIO:
    """Runs a shell command when the returned pipe is closed, at the latest when this process exits."""
    reader, writer = os.pipe()
    pipe = os.fdopen(writer, "wb")
    # A forked child must not hold the pipe open.
    os.register_at_fork(after_in_child=pipe.close)
    watcher, devnull = f"trap '' TERM; exec 3<&0; (read -r line <&3; {command}) &", subprocess.DEVNULL
    subprocess.run(
        watcher,
        shell=True,
        env={"PATH": os.defpath},
        stdin=reader,
        stdout=devnull,
        stderr=devnull,
        start_new_session=True,
        check=True,
    )
    os.close(reader)
    return pipe
