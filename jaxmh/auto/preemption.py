"""Signals wait for the next point at which `sample` can save."""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Iterator

# `struct sigaction` is treated as opaque, since its layout varies. On Linux it has 152 bytes.
_MAX_SIGACTION_BYTES = 1024


class PreemptedError(Exception):
    """All is saved, and the work is to end."""


class Notice:
    given = False


@contextlib.contextmanager
def _preserve_native_action(number: signal.Signals) -> Iterator[None]:
    """On exit, restore the operating system's handler, mask and flags for a signal.

    `signal.getsignal` does not see a handler that native code installed, such as the one of
    `jax.distributed`, so `signal.signal` alone would replace it with the default action.
    """
    if sys.platform == "win32":  # which has no sigaction
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved_action = ctypes.create_string_buffer(_MAX_SIGACTION_BYTES)
    sigaction(number, None, saved_action)
    try:
        yield
    finally:
        sigaction(number, saved_action, None)


@contextlib.contextmanager
def _deferred(number: signal.Signals) -> Iterator[Notice]:
    """Only note the signal, and on leaving hand it to the handler that there was."""
    notice = Notice()
    previous_handler = signal.getsignal(number)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or previous_handler in (None, signal.SIG_IGN):
        yield notice
        return
    with _preserve_native_action(number):
        signal.signal(number, lambda *_: setattr(notice, "given", True))
        try:
            yield notice
        finally:
            signal.signal(number, previous_handler)
    if notice.given and callable(previous_handler):
        previous_handler(number, None)
    elif notice.given and number != signal.SIGTERM:  # for which `deferred_sigterm` exits
        signal.raise_signal(number)


def uninterrupted() -> contextlib.AbstractContextManager[Notice]:
    return _deferred(signal.SIGINT)


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Notice]:
    """On leaving after a notice, call the program's own handler, if it has one, and exit."""
    with _deferred(signal.SIGTERM) as notice, contextlib.suppress(PreemptedError):
        yield notice
    if notice.given:
        raise SystemExit(128 + signal.SIGTERM)
