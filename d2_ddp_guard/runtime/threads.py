"""Starts the guard's threads, and waits for conditions that other threads or processes bring about."""

import threading
import time
from collections.abc import Callable


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Starts a daemon thread, so that it never keeps the process from exiting."""
    thread = threading.Thread(target=work, name=f"d2-guard-{name}", daemon=True)
    thread.start()
    return thread


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Polls `condition` for up to `seconds`. Returns True as soon as it holds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
