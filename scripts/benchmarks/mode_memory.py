"""The memory of all processes, Ray's object store included, while streaming through ray.data."""

import contextlib
import threading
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
_WARM_UPS, _WARM_UP_STEPS = 6, 2000


def sizes_by_process() -> dict[int, int]:
    """Proportional set sizes, which count shared pages once."""
    sizes = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            sizes[process.pid] = process.memory_full_info().pss
    return sizes


def stream(folder: Path, budgets: str) -> timing.Result:
    """Over the run of shards that is nearest to this many budgets, once decoded."""
    files = sorted(folder.iterdir(), key=lambda file: file.stat().st_size)
    sizes = np.cumsum([file.stat().st_size for file in files])
    decoded = sizes / sizes[-1] * data.PONG_STEPS * FRAME_BYTES
    files = files[: 1 + np.abs(decoded - int(budgets) * BUDGET).argmin()]
    settings = {"connectors": [DecodePNG(), FrameStack(4)], "stream": True}
    # The idle figure is to include all imports, and a worker makes some only once it gets a role.
    for _ in range(_WARM_UPS):
        tiny = orl.read(data.episode_shards(_WARM_UP_STEPS), engine="ray")
        for _ in orl.batches(tiny, memory_budget="15MB", batch_size=16, **settings):
            pass
    heap.release_freed_memory()
    idle, readings, done = sizes_by_process(), [], threading.Event()
    idle_mb = sum(idle.values()) // 10**6

    def watch() -> None:
        while not done.wait(0.5):
            # An idle worker that Ray ends is not counted in our favour.
            readings.append(sum((idle | sizes_by_process()).values()) // 10**6 - idle_mb)

    threading.Thread(target=watch, daemon=True).start()
    batches = orl.batches(
        orl.read(files, engine="ray"), memory_budget=BUDGET, epochs=PASSES, **settings
    )
    steps = sum(len(batch["action"]) for batch in batches) // PASSES
    done.set()
    return {
        "data_over_budget": round(steps * FRAME_BYTES / BUDGET, 1),
        "idle_mb": idle_mb,
        "predicted_mb_more": batches._memory.predicted // 10**6,
        "peak_mb_more_in_each_third": [int(part.max()) for part in np.array_split(readings, 3)],
    }


def measure() -> list[timing.Result]:
    folder = data.episode_shards(data.PONG_STEPS)
    data.episode_shards(_WARM_UP_STEPS)
    return [
        peers.run("offline_rl", "stream", folder, budgets, script=Path(__file__))
        for budgets in (2, 10)
    ]


if __name__ == "__main__":
    timing.main(globals())
