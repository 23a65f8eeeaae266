"""Keeps Ctrl-C out of a step, which it would leave with some tensors moved and others not."""

import signal
import threading
from types import FrameType
from typing import Any


class DeferredInterrupt:
    """Holds the first SIGINT until the block ends. A second acts at once, so nothing can stall."""

    _previous: Any = None
    _arrived = False

    def __enter__(self) -> None:
        # Only the main thread runs handlers. One that is not Python's cannot be put back.
        if threading.current_thread() is threading.main_thread():
            previous = signal.getsignal(signal.SIGINT)
            if callable(previous):
                self._previous = previous
                signal.signal(signal.SIGINT, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True
        signal.signal(signal.SIGINT, self._previous)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)
            if self._arrived and error_type is not KeyboardInterrupt:
                self._previous(signal.SIGINT, None)
