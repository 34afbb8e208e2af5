"""Our side of each row, through the public functions and their defaults."""

import collections
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import peers
import timing
from timing import BATCH, PASSES, Result

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack, Resize

STACKS = [DecodePNG(), FrameStack(4)]
FOUR_LAYERS = orl.Model(
    convs=((16, 4, 2, 1), (32, 4, 2, 1), (64, 4, 2, 1), (128, 4, 2, 1)), hidden=(256,)
)
BUDGET = 500_000_000
# Updates that are not timed.
WARM_UP = 40
STREAMING = {"stream": True, "memory_budget": BUDGET}


def shards(folder: Path, engine: str = "local", decoding: str = "threads") -> Result:
    # Options for ray.data's decoding tasks make it use them on one machine too, as on a cluster.
    options = {"map_batches_kwargs": {"num_cpus": 1}} if decoding == "tasks" else None

    def batches(files: Path, **length: int) -> Any:
        return orl.batches(
            orl.read(files, engine=engine, ray_options=options),
            connectors=STACKS,
            batch_size=BATCH,
            **STREAMING,
            **length,
        )

    # A pass over one shard starts every worker, with its imports.
    warm_up = batches(min(folder.iterdir()), epochs=1)
    pixels = timing.pixels(next(warm_up)["obs"])
    collections.deque(warm_up, maxlen=0)
    return timing.drain(lambda: (b["action"] for b in batches(folder, epochs=PASSES))) | pixels


def cluster_path(folder: Path) -> Result:
    """The cache starts empty, and ray.data's tasks prepare the shards into it."""

    def batches(files: Path, **length: int) -> Any:
        data = orl.read(files, engine="ray")
        return orl.batches(data, connectors=STACKS, batch_size=BATCH, **length)

    with tempfile.TemporaryDirectory() as cache:
        os.environ["OFFLINE_RL_CACHE"] = cache
        warm_up = batches(min(folder.iterdir()), memory_budget=BUDGET // 10)
        pixels = timing.pixels(next(warm_up)["obs"])
        both = functools.partial(batches, folder, memory_budget=BUDGET, epochs=PASSES)
        return timing.drain(lambda: (b["action"] for b in both())) | pixels


def prepared_stacks(folder: Path) -> Result:
    with tempfile.TemporaryDirectory() as out:
        steps = orl.inspect(orl.prepare(orl.read(folder), out))["steps"]

        def batches() -> Any:
            settings = {"batch_size": BATCH, "epochs": PASSES, "memory_budget": steps * 7056 // 10}
            return orl.batches(orl.read(out), connectors=STACKS, **settings)

        pixels = timing.pixels(next(batches())["obs"])
        return timing.drain(lambda: (b["action"] for b in batches())) | pixels


def lerobot(folder: Path) -> Result:
    """Ten passes, from opening the folder."""

    def batches() -> Any:
        chain = [FrameStack(2, pad="first", column="obs/image")]
        return orl.batches(
            orl.read(folder), connectors=chain, chunk=16, batch_size=BATCH, epochs=10
        )

    pixels = timing.pixels(next(batches())["obs"]["image"])
    return timing.drain(lambda: (b["action"] for b in batches())) | pixels


def cameras(folder: Path) -> Result:
    """Ten passes, from opening the folder."""
    stacks = [
        FrameStack(2, pad="first", column=f"obs/images.{name}") for name in ("front", "wrist")
    ]

    def batches() -> Any:
        chain = [Resize(224), *stacks]
        return orl.batches(orl.read(folder), connectors=chain, batch_size=BATCH // 8, epochs=10)

    return timing.drain(lambda: (b["action"] for b in batches()))


def camera_prepare(folder: Path) -> Result:
    start = timing.now()
    prepared = orl.prepare(orl.read(folder), "prepared", connectors=[Resize(224)])
    shards = prepared._source.prepared[0].manifest.shards
    return timing.result(sum(shard.rows for shard in shards), start)


def from_arrays(folder: Path) -> orl.Dataset:
    obs, action, episode = (
        np.load(folder / f"{n}.npy", mmap_mode="r") for n in ("obs", "action", "episode")
    )
    return orl.from_arrays(obs, action, episode_id=episode)


def stacks(folder: Path) -> Result:
    batches = orl.batches(from_arrays(folder), connectors=STACKS, batch_size=BATCH, steps=10**9)
    return timing.repeat(lambda: next(batches), BATCH) | timing.pixels(next(batches)["obs"])


def sequences(folder: Path) -> Result:
    batches = orl.batches(from_arrays(folder), batch_size=64, seq_len=32, steps=10**9)
    return timing.repeat(lambda: next(batches), 64)


def step_rows(folder: Path) -> Result:
    list(orl.batches(orl.read(min(folder.iterdir()))))
    return timing.drain(
        lambda: (b["action"] for b in orl.batches(orl.read(folder), batch_size=1024))
    )


def episodes(folder: Path) -> Result:
    """From the file to an `Episode` for each of its episodes."""
    list(orl.from_arrays([0, 1], [0, 1]).episodes())
    return timing.drain(lambda: orl.read(folder, engine="local").episodes())


def training(
    algorithm: orl.Algorithm, data: orl.Dataset, updates: int, skipped: int, **settings: Any
) -> Result:
    """The wall time of `updates` updates, after the first few."""
    marks = {}
    with tempfile.TemporaryDirectory() as out:
        orl.train(
            algorithm,
            data,
            out=out,
            steps=skipped + updates + 1,
            log_every=int(np.gcd(skipped, updates)),
            checkpoint_every=10**9,
            holdout=0,
            progress=False,
            callback=lambda record: marks.update({record["step"]: timing.now()}),
            **settings,
        )
    return timing.result(updates * algorithm.batch_size, marks[skipped], marks[skipped + updates])


def pong_streaming(folder: Path, precision: str = "auto") -> Result:
    data = orl.read(folder)
    updates, chain = (
        PASSES * orl.inspect(data)["steps"] // BATCH,
        [DecodePNG(), Resize(64), FrameStack(4)],
    )
    # A buffer holds under a tenth of the two passes, so little is decoded ahead of the clock.
    budget = min(BUDGET, updates * BATCH // PASSES * 7056)
    return training(
        orl.BC(batch_size=BATCH),
        data,
        updates,
        1,
        connectors=chain,
        model=FOUR_LAYERS,
        precision=precision,
        stream=True,
        memory_budget=budget,
    )


def pong_resident(folder: Path, precision: str = "auto", updates: int = 160) -> Result:
    settings = {"connectors": STACKS, "precision": precision}
    return training(orl.BC(batch_size=BATCH), from_arrays(folder), updates, WARM_UP, **settings)


def learner_and_batch(
    data: orl.Dataset, device: str, batch_size: int, chain: Any = STACKS, model: Any = None
) -> tuple[Any, Any]:
    from offline_rl.core.memory import Budget, budget_bytes
    from offline_rl.distributed.group import LearnerGroup
    from offline_rl.training import devices
    from offline_rl.training.learner import Learner
    from offline_rl.training.request import RunRequest
    from offline_rl.training.setup import set_up
    from offline_rl.training.start import Start

    # Learning one batch by heart leaves subnormal gradients, which halve an Intel CPU's speed.
    request = RunRequest.of(orl.BC(batch_size=batch_size, lr=1e-9), data, chain, model, {})
    group = LearnerGroup(devices.local_device(device))
    batch = next(orl.batches(data, connectors=chain, batch_size=batch_size, device=group.device))
    return Learner(set_up(request, Start(), Budget(budget_bytes(None))).task, group), batch


def bare_updates(data: orl.Dataset, batch_size: int, **settings: Any) -> Result:
    learner, batch = learner_and_batch(data, "cpu", batch_size, **settings)
    with learner.sped_up():
        for _ in range(WARM_UP):
            learner.update(batch)
        return timing.repeat(lambda: learner.update(batch), batch_size, seconds=8)


def pong_bare(folder: Path) -> Result:
    return bare_updates(from_arrays(folder), BATCH)


def _example() -> Any:
    sys.path.append(str(Path(__file__).parents[2] / "tuned_examples"))
    return importlib.import_module("pong_bc")


def pong_example(folder: Path) -> Result:
    example = _example()
    settings = {"connectors": example.CHAIN, "model": example.MODEL}
    return training(orl.BC(batch_size=example.BATCH_SIZE), orl.read(folder), 1000, 100, **settings)


def pong_example_bare(folder: Path) -> Result:
    example = _example()
    return bare_updates(
        orl.read(folder), example.BATCH_SIZE, chain=example.CHAIN, model=example.MODEL
    )


def cartpole(folder: Path, precision: str = "auto") -> Result:
    return training(orl.BC(batch_size=1024), orl.read(folder), 1500, 100, precision=precision)


def iql(folder: Path) -> Result:
    obs, action, reward, episode = (
        np.load(folder / f"{name}.npy") for name in ("obs", "action", "reward", "episode")
    )
    data = orl.from_arrays(obs, action, reward, episode_id=episode)
    # The paper's form, which is what the peers run.
    algorithm = orl.IQL(batch_size=BATCH, lr=3e-4, beta=3, expectile=0.7, target_rate=0.005)
    return training(algorithm, data, 1000, 100)


def busy(folder: Path, work: str, threads: str = "default") -> Result:
    """Beside one process that spins."""
    import torch

    if threads == "one":
        torch.set_num_threads(1)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            return iql(folder) if work == "iql" else pong_resident(folder, updates=60)
        finally:
            spinner.kill()


def _until_first_update(algorithm: Any, folder: Path, **settings: Any) -> Result:
    found: list[Result] = []
    with tempfile.TemporaryDirectory() as out:
        orl.train(
            algorithm,
            orl.read(folder),
            out=out,
            steps=2,
            log_every=1,
            callback=lambda _: found.append(timing.since_launch()),
            **settings,
        )
    return found[0]


def first_update(folder: Path) -> Result:
    return _until_first_update(orl.BC(batch_size=1024), folder)


def first_pong_update(folder: Path) -> Result:
    return _until_first_update(orl.BC(), folder, memory_budget="1GB")


def restart(folder: Path) -> Result:
    """The second of two runs that share a cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OFFLINE_RL_CACHE"] = cache
        return [peers.run("offline_rl", "first_pong_update", folder) for _ in range(2)][1]


if __name__ == "__main__":
    timing.main(globals())
