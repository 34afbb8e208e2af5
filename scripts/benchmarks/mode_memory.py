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
from offline_rl.feeding.memory import Memory

BUDGET, PASSES = 140_000_000, 3


def megabytes() -> int:
    """Proportional set sizes, which count shared pages once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total // 10**6


def stream(folder: Path, shards: str) -> timing.Result:
    files = sorted(folder.iterdir())[: int(shards)]
    chain = [DecodePNG(), FrameStack(4)]
    # A tiny budget first, so that the idle figure has every worker and its imports in it.
    list(
        orl.batches(
            orl.read(files[0], engine="ray"),
            connectors=chain,
            memory_budget="20MB",
            stream=True,
            steps=8,
        )
    )
    idle, readings, done = megabytes(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            readings.append(megabytes())

    threading.Thread(target=watch, daemon=True).start()
    batches = orl.batches(
        orl.read(files, engine="ray"),
        connectors=chain,
        memory_budget=BUDGET,
        stream=True,
        epochs=PASSES,
    )
    steps = sum(len(batch["action"]) for batch in batches) // PASSES
    done.set()
    plan = Memory("streamed", BUDGET, 0, 7056)
    return {
        "data_over_budget": round(steps * 7056 / BUDGET, 1),
        "idle_mb": idle,
        "predicted_mb": idle + (2 * plan.window_bytes + plan.in_flight_bytes) // 10**6,
        "peak_mb_in_each_third": [int(part.max()) for part in np.array_split(readings, 3)],
    }


def measure() -> list[timing.Result]:
    folder = data.episode_shards(data.PONG_STEPS)
    return [
        peers.run("offline_rl", "stream", folder, shards, script=Path(__file__))
        for shards in (2, 99)
    ]


if __name__ == "__main__":
    timing.main(globals())
