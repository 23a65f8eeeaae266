"""Keeps Ctrl-C out of a step, which it would leave with some tensors moved and others not."""

from types import FrameType
from typing import Any

# The public module wraps this one in conversions to enums, which take a fifth of a small step.
try:
    import _signal
except ImportError:
    import signal as _signal


class DeferredInterrupt:
    """Holds the first SIGINT until the block ends. A second acts at once, so nothing can stall."""

    _previous: Any = None
    _arrived = False

    def __enter__(self) -> None:
        # A handler that is not Python's cannot be put back.
        if callable(previous := _signal.getsignal(_signal.SIGINT)):
            self._previous = previous
            try:
                _signal.signal(_signal.SIGINT, self._hold)
            except ValueError:  # this is not the main thread, which alone runs handlers
                self._previous = None

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True
        _signal.signal(_signal.SIGINT, self._previous)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._previous is not None:
            _signal.signal(_signal.SIGINT, self._previous)
            if self._arrived and error_type is not KeyboardInterrupt:
                self._previous(_signal.SIGINT, None)
