"""Ending cleanly: on `kill`, on a closed terminal, and in workers whose parent has gone."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else (signal.SIGTERM,)


@contextlib.contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into `SystemExit`, so that `finally` blocks can clean up.

    A handler that the program has set itself, or `nohup`, is left as it is.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = [
        number
        for number in TERMINATION_SIGNALS
        if in_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in unhandled:
        signal.signal(number, _exit)
    try:
        yield
    finally:
        for number in unhandled:
            if signal.getsignal(number) is _exit:
                signal.signal(number, signal.SIG_DFL)


def process_pool(workers: int, variables: dict[str, str] | None = None) -> Any:
    """An executor whose processes leave Ctrl-C to this one, and end even if it is killed."""
    import loky

    return loky.ProcessPoolExecutor(
        workers, initializer=_follow_parent, initargs=(os.getpid(),), env=variables
    )


def _exit(number: int, frame: Any) -> NoReturn:
    raise SystemExit(128 + number)


def _follow_parent(parent: int) -> None:
    def exit_when_orphaned() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_orphaned, daemon=True).start()
