"""What every contestant shares. It needs only NumPy, since each peer has its own environment."""

import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

BATCH, PASSES = 256, 2
Result = dict[str, Any]


def now() -> np.ndarray:
    """Wall seconds, and the busy seconds of the whole machine, which covers all processes."""
    user, nice, system, _, _, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    busy = (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK")
    return np.array([time.perf_counter(), busy])


def result(samples: int, start: np.ndarray, end: np.ndarray | None = None) -> Result:
    seconds, cpu_seconds = (now() if end is None else end) - start
    return {
        "rate": samples / seconds,
        "cpu_rate": samples / max(cpu_seconds, 0.01),
        "samples": samples,
    }


def drain(make: Callable[[], Iterable[Any]]) -> Result:
    """From before the pipeline is built until its last batch but one.

    At the end of its data, tf.data may sleep for up to as long again as it has run.
    """
    start = now()
    arrivals = [(len(batch), time.perf_counter()) for batch in make()]
    sizes, times = zip(*arrivals[:-1] or arrivals, strict=True)
    return result(sum(sizes), start, np.array([times[-1], now()[1]]))


def repeat(step: Callable[[], Any], samples: int, seconds: float = 3) -> Result:
    for _ in range(3):
        step()
    start, count = now(), 0
    while time.perf_counter() < start[0] + seconds:
        step()
        count += samples
    return result(count, start)


def pixels(stacks: Any) -> Result:
    """Checksums of stacks of frames, which must each be one of the data's."""
    return {"pixels": [zlib.crc32(np.ascontiguousarray(stack)) for stack in np.asarray(stacks)]}


def since_launch() -> Result:
    return {"rate": 1 / (time.time() - float(os.environ["LAUNCHED"]))}


def main(rows: dict[str, Any]) -> None:
    name, folder, *options = sys.argv[1:]
    print("\nRESULT", json.dumps(rows[name](Path(folder), *options)), flush=True)
