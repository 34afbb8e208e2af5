"""How the cost of sampling and of reading grows with the data."""

import itertools
import resource
from pathlib import Path

import data
import numpy as np
import peers
import timing

import offline_rl as orl
from offline_rl.core.episode_arrays import ENTRY
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.samplers import make_sampler


def microseconds_a_batch(steps: int) -> float:
    """Choosing 256 three-step transitions from episodes of 1,000 steps."""
    entries = np.zeros(steps // 1000, ENTRY)
    entries["start"] = 1000 * np.arange(len(entries))
    entries["length"] = entries["count"] = 1000
    sampler = make_sampler(entries, SampleSpec(n_step=3), seed=0)
    positions = itertools.count(0, 256)
    rate = timing.repeat(lambda: sampler.indices(next(positions), 256), 1, seconds=1)["rate"]
    return round(1e6 / rate, 1)


def read(folder: Path, copies: str) -> timing.Result:
    """Inspects the files, linked this many times over."""
    Path("links").mkdir()
    for number, file in enumerate(sorted(folder.iterdir()) * int(copies)):
        Path("links", str(number)).symlink_to(file)
    orl.inspect(orl.read("links/0"))
    start = timing.now()
    steps = orl.inspect(orl.read("links", engine="local", episode_ids="per_file"))["steps"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    return {"steps": steps, "seconds": round((timing.now() - start)[0], 1), "peak_mb": peak}


def measure() -> timing.Result:
    tables = data.cartpole_rows, data.cartpole_csv, data.cartpole_json_lines
    folders = [*(make(2_000_000) for make in tables), data.episode_shards(data.PONG_STEPS // 4)]
    return {
        "sampling_microseconds": {10**n: microseconds_a_batch(10**n) for n in (5, 6, 7, 8)},
        "reading": [
            peers.run("offline_rl", "read", folder, copies, script=Path(__file__))
            for folder in folders
            for copies in (1, 10)
        ],
    }


if __name__ == "__main__":
    timing.main(globals())
