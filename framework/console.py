"""Terminal output: log filters and progress bars."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress, ProgressColumn


@contextmanager
def suppress_log_warnings(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def make_progress_bar(*columns: ProgressColumn, is_shown: bool = True, **options: Any) -> Progress:
    """The result's `disable` is true if the bar is hidden, and its `console` prints plain text above the bar."""
    # FORCE_COLOR, which CI systems often set, would otherwise fill a log with redrawn bars.
    is_terminal = None if sys.stderr.isatty() else False
    console = Console(stderr=True, force_terminal=is_terminal, highlight=False, markup=False, emoji=False)
    is_enabled = is_shown and (console.is_terminal or console.is_jupyter)
    return Progress(*columns, console=console, disable=not is_enabled, **options)
