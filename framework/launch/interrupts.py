"""Defers SIGINT and SIGTERM until the run can be checkpointed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class Interrupts:
    """A second signal raises immediately."""

    def __init__(self) -> None:
        self._signal_number: int | None = None
        self._old_handlers: dict[int, Any] = {}
        self._is_compiling = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._old_handlers = {sig: signal.signal(sig, self._on_signal) for sig in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def is_pending(self) -> bool:
        return self._signal_number is not None

    def make_exception(self) -> BaseException:
        return KeyboardInterrupt() if self._signal_number == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    @contextmanager
    def allow_keyboard_interrupt(self, label: str) -> Iterator[None]:
        """Encloses a compilation, which would delay the next checkpoint by seconds. SIGTERM is still deferred."""
        if self._signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._is_compiling = True
        try:
            yield
        finally:
            self._is_compiling = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        was_pending, self._signal_number = self.is_pending, number
        if was_pending or (self._is_compiling and number == signal.SIGINT):
            raise self.make_exception()
