"""Five million Pong steps under a budget of 1 GB: the time, the disk and the memory."""

import os
import time
from pathlib import Path

import data
import mode_memory
import peers
import timing

import offline_rl as orl
from offline_rl.data.prepared import cache

STEPS, UPDATES = 5_000_000, 1000


def train(folder: Path, warm_up_folder: str, engine: str) -> timing.Result:
    """With the default chain and model, from an empty cache."""
    os.environ["OFFLINE_RL_CACHE"] = os.path.abspath("cache")
    settings = {"memory_budget": "1GB", "log_every": 1, "progress": False}
    tiny = orl.read(warm_up_folder, engine=engine)
    for number in range(3):
        orl.train(orl.BC(), tiny, out=f"warm-up-{number}", steps=3, **settings)
    records = []
    with mode_memory.watched() as (idle_mb, readings):
        start = time.perf_counter()

        def note(record: dict[str, float]) -> None:
            records.append(record | {"at": time.perf_counter() - start, "readings": len(readings)})

        shards = orl.read(folder, engine=engine)
        result = orl.train(orl.BC(), shards, out="run", steps=UPDATES, callback=note, **settings)
    first = records[0]
    return {
        "engine": engine,
        "steps": result.data["steps"],
        "seconds_to_first_update": round(first["at"]),
        "samples_per_s": round(
            (UPDATES - 1) * orl.BC().batch_size / (records[-1]["at"] - first["at"])
        ),
        "cache_mb": cache.size_of(cache.root()) // 10**6,
        "idle_mb": idle_mb,
        "peak_mb_more_in_thirds_of_preparing": mode_memory.peaks_of_thirds(
            readings[: first["readings"]]
        ),
        "peak_mb_more_in_thirds_of_training": mode_memory.peaks_of_thirds(
            readings[first["readings"] :]
        ),
    }


def measure() -> list[timing.Result]:
    folder = data.repeated_shards(STEPS)
    tiny = data.episode_shards(mode_memory.WARM_UP_STEPS)
    return [
        peers.run("offline_rl", "train", folder, tiny, engine, script=Path(__file__))
        for engine in ("local", "ray")
    ]


if __name__ == "__main__":
    timing.main(globals())
