import signal
import subprocess
import sys
import time

import psutil
import pytest

RECORD = """
import offline_rl as orl
from pathlib import Path

def play(obs):
    Path("playing").touch()
    return 0

orl.record("CartPole-v1", "out", policy=play, steps=10**9, workers=2)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_killed_recording_leaves_no_worker_and_if_it_can_no_folder(tmp_path, number):
    # A test runner may ignore SIGHUP, and its children would too.
    code = f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n{RECORD}"
    command = psutil.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        while not (tmp_path / "playing").exists() and command.poll() is None:
            time.sleep(0.05)
        children = command.children(recursive=True)
        command.send_signal(number)
        status = command.wait(60)
    finally:
        if command.poll() is None:
            command.kill()
    deadline = time.monotonic() + 30
    while (alive := list(filter(is_alive, children))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for child in alive:
        child.kill()
    assert len(children) >= 2 and alive == []
    if number != signal.SIGKILL:
        assert status == 128 + number and [path.name for path in tmp_path.iterdir()] == ["playing"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
