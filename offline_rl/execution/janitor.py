"""Ends what is left of our private Ray, and removes its folder, once the program has ended.

Ray gives its workers a second to exit, which on a busy machine is not enough, and never removes
its logs. This file runs as a process of its own, so that it also works after a SIGKILL.
"""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil

# Ray's processes inherit this variable. Its value is their folder, which no other Ray has.
MARK = "OFFLINE_RL_PRIVATE_RAY"


class Janitor:
    """Starts the process, which waits until `finish` is called or this one dies."""

    def __init__(self, folder: str) -> None:
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # So that Ctrl-C, which goes to the whole process group, does not reach it.
            start_new_session=True,
        )

    def finish(self) -> None:
        """Returns once all is gone. In a fork it does nothing, since Ray is the parent's."""
        if os.getpid() == self._owner and self._process.returncode is None:
            self._process.communicate(b"\n")


def _marked(folder: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [each for each in processes if (each.info["environ"] or {}).get(MARK) == folder]


def _clean_up(folder: str) -> None:
    # A process may start another just before it is killed.
    while left := _marked(folder):
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.readline()
    _clean_up(sys.argv[1])
