"""The memory of all processes, Ray's object store included, while streaming through ray.data."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import data
import numpy as np
import peers
import psutil
import timing

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack
from offline_rl.core import heap

BUDGET, PASSES, FRAME_BYTES = 140_000_000, 12, 84 * 84
_WARM_UPS, WARM_UP_STEPS = 6, 2000
_STREAMING = {"connectors": [DecodePNG(), FrameStack(4)], "stream": True}


def sizes_by_process() -> dict[int, int]:
    """Proportional set sizes, which count shared pages once."""
    sizes = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            sizes[process.pid] = process.memory_full_info().pss
    return sizes


@contextlib.contextmanager
def watched() -> Iterator[tuple[int, list[int]]]:
    """Gives the megabytes in use now, and a list that gains those above them twice a second."""
    heap.release_freed_memory()
    idle, readings, done = sizes_by_process(), [], threading.Event()
    idle_mb = sum(idle.values()) // 10**6

    def watch() -> None:
        while not done.wait(0.5):
            # An idle worker that Ray ends is not counted in our favour.
            readings.append(sum((idle | sizes_by_process()).values()) // 10**6 - idle_mb)

    threading.Thread(target=watch, daemon=True).start()
    yield idle_mb, readings
    done.set()


def peaks_of_thirds(readings: list[int]) -> list[int]:
    return [int(part.max()) for part in np.array_split(readings, 3)]


def warm_up(engine: str) -> None:
    """So that the idle figure has all imports. A worker makes some only once it gets a role."""
    for _ in range(_WARM_UPS):
        tiny = orl.read(data.episode_shards(WARM_UP_STEPS), engine=engine)
        for _ in orl.batches(tiny, memory_budget="15MB", batch_size=16, **_STREAMING):
            pass


def stream(folder: Path, budgets: str) -> timing.Result:
    """Over the run of shards that is nearest to this many budgets, once decoded."""
    files = sorted(folder.iterdir(), key=lambda file: file.stat().st_size)
    sizes = np.cumsum([file.stat().st_size for file in files])
    decoded = sizes / sizes[-1] * data.PONG_STEPS * FRAME_BYTES
    files = files[: 1 + np.abs(decoded - int(budgets) * BUDGET).argmin()]
    warm_up("ray")
    with watched() as (idle_mb, readings):
        shards = orl.read(files, engine="ray")
        batches = orl.batches(shards, memory_budget=BUDGET, epochs=PASSES, **_STREAMING)
        steps = sum(len(batch["action"]) for batch in batches) // PASSES
    return {
        "data_over_budget": round(steps * FRAME_BYTES / BUDGET, 1),
        "idle_mb": idle_mb,
        "predicted_mb_more": batches._memory.predicted // 10**6,
        "peak_mb_more_in_each_third": peaks_of_thirds(readings),
    }


def measure() -> list[timing.Result]:
    folder = data.episode_shards(data.PONG_STEPS)
    data.episode_shards(WARM_UP_STEPS)
    return [
        peers.run("offline_rl", "stream", folder, budgets, script=Path(__file__))
        for budgets in (2, 10)
    ]


if __name__ == "__main__":
    timing.main(globals())
