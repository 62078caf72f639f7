"""Call Orbax without its side effects on the caller's process."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def call_isolated[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function`, and leave the root logger and this thread's event loop unchanged."""
    # Orbax logs through absl, which configures the root logger if that has no handler. The
    # caller's own `logging.basicConfig` would then do nothing.
    placeholder = logging.StreamHandler()
    placeholder.setLevel(logging.WARNING)
    if not logging.root.handlers:
        logging.root.addHandler(placeholder)
    try:
        # Orbax calls `asyncio.run`, which unsets the event loop of the thread that it runs in.
        with ThreadPoolExecutor(max_workers=1) as executor:
            return executor.submit(function, *args, **kwargs).result()
    finally:
        logging.root.removeHandler(placeholder)
