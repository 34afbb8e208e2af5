"""How the cost of sampling and of reading grows with the data."""

import resource
from pathlib import Path

import data
import numpy as np
import peers
import timing

import offline_rl as orl
from offline_rl.sampling import Sampler, Sampling
from offline_rl.store import ENTRY, Store


def microseconds_a_batch(steps: int) -> float:
    """Choosing 256 three-step transitions from episodes of 1,000 steps."""
    entries = np.zeros(steps // 1000, ENTRY)
    entries["start"], entries["length"], entries["count"] = (
        1000 * np.arange(len(entries)),
        1000,
        1000,
    )
    sampler, positions = (
        Sampler(Store({}, entries), Sampling(n_step=3), 0),
        iter(range(0, 10**12, 256)),
    )
    return round(
        1e6 / timing.repeat(lambda: sampler.pick(next(positions), 256), 1, seconds=1)["rate"], 1
    )


def read(folder: Path) -> timing.Result:
    orl.inspect(orl.read(min(folder.iterdir())))
    start = timing.now()
    orl.inspect(orl.read(folder))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": round((timing.now() - start)[0], 2), "peak_mb": peak // 1000}


def measure() -> timing.Result:
    sizes = {"cartpole_rows": (2_000_000, 20_000_000)}
    return {
        "sampling_microseconds": {
            steps: microseconds_a_batch(steps) for steps in (10**5, 10**6, 10**7, 10**8)
        },
        "reading": {
            f"{name} {steps}": peers.run(
                "offline_rl", "read", getattr(data, name)(steps), script=Path(__file__)
            )
            for name, counts in sizes.items()
            for steps in counts
        },
    }


if __name__ == "__main__":
    timing.main(globals())
