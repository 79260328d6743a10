"""Ctrl-C and SIGTERM, put off until a training step is whole and can be saved."""

import signal
import threading
from typing import Any, Self


class HeldSignals:
    """In its block the first signal only sets `number`. A second one acts at once."""

    def __init__(self) -> None:
        self.number = 0
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._usual[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._restore()
        if self.number and kind is None:
            signal.raise_signal(self.number)

    def deliver(self, number: int) -> None:
        """Let a signal act as it would have. A program's own handler may let the run go on."""
        self._restore()
        self.number = 0
        signal.raise_signal(number)
        self.__enter__()

    def _hold(self, number: int, _: object) -> None:
        self.number = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)
