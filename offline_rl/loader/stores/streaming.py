"""Data larger than memory: batches come from one buffer while a second one fills."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

import numpy as np
import torch

from offline_rl.core import heap
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.randomness import mix
from offline_rl.data.blocks import ReadWarning
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.collation import Collator, FlatBatch
from offline_rl.loader.prefetch import in_background
from offline_rl.loader.samplers import Sampler
from offline_rl.loader.step_reader import CPU
from offline_rl.loader.stores.rank_reader import RankReader
from offline_rl.loader.stores.resident import Cursor, no_samples


def batches(
    shards: RankReader,
    batch_size: int,
    *,
    passes: int | None = None,
    reuse: int = 1,
    cursor: Cursor | None = None,
    device: torch.device = CPU,
    on_note: Callable[[ReadWarning], None] = lambda note: None,
) -> Iterator[tuple[FlatBatch, Cursor]]:
    """Batches of this learner's own episodes, and the cursor after each."""
    start = _starting_point(shards, cursor or {})
    assemble = Collator(shards.batch_plan, device)
    used = start["used"] if shards.readers == 1 else 0
    parts: list[FlatBatch] = []
    missing, cursor = batch_size, start
    with contextlib.closing(in_background(_windows(shards, start, passes, on_note))) as windows:
        for arrays, window in windows:
            heap.release_now_and_then()
            seed = mix(shards.seed, shards.rank, window["window"])
            sampler = Sampler(arrays, shards.batch_plan.sample_spec, int(seed[0]))
            while used < reuse * len(sampler):
                count = min(missing, reuse * len(sampler) - used)
                noise = seed + np.arange(used, used + count, dtype=np.uint64)
                parts.append(assemble(arrays, sampler.pick(used, count), noise))
                used, missing = used + count, missing - count
                cursor = window | {"used": used}
                if not missing:
                    yield _joined(parts), cursor
                    parts, missing = [], batch_size
            used = 0
    if parts:
        yield _joined(parts), cursor


def _joined(parts: list[FlatBatch]) -> FlatBatch:
    return parts[0] if len(parts) == 1 else {n: _cat([p[n] for p in parts]) for n in parts[0]}


def _cat(tensors: list[torch.Tensor]) -> torch.Tensor:
    # In NumPy, since torch would wake its threads, which then spin while we decode.
    return torch.from_numpy(np.concatenate(tensors)) if tensors[0].is_cpu else torch.cat(tensors)


def _starting_point(shards: RankReader, cursor: Cursor) -> Cursor:
    if cursor.get("layout") == shards.layout:
        return cursor
    # The parts are shared out differently now, so the next pass begins.
    pass_, window = cursor.get("pass", -1) + 1, cursor.get("window", -1) + 1
    return {"layout": shards.layout, "pass": pass_, "taken": [], "window": window, "used": 0}


def _windows(
    shards: RankReader, start: Cursor, passes: int | None, on_note: Callable[[ReadWarning], None]
) -> Generator[tuple[EpisodeArrays, Cursor], None, None]:
    """Full buffers, each with the cursor at which it began to fill."""
    buffers = itertools.cycle([EpisodeBuffer(bytes=shards.memory.window_bytes) for _ in range(2)])
    buffer, begun, entry_bytes = next(buffers), start, 0
    taken, barren_passes = dict(start["taken"]), 0
    for pass_ in itertools.count(start["pass"]) if passes is None else range(passes):
        barren_passes += 1
        # Reading is the slowest thread, so it does not also copy into the buffer.
        for item in in_background(shards.read(pass_, dict(taken))):
            if isinstance(item, ReadWarning):
                on_note(item)
                continue
            if item.arrays is not None:
                if (
                    len(buffer)
                    and buffer.nbytes + entry_bytes + item.arrays.nbytes
                    > shards.memory.window_bytes
                ):
                    yield buffer._store, begun
                    begun = start | {
                        "pass": pass_,
                        "taken": list(taken.items()),
                        "window": begun["window"] + 1,
                    }
                    buffer, entry_bytes = next(buffers), 0
                    buffer.clear()
                buffer._extend(item.arrays)
                entry_bytes += item.arrays.entries.nbytes
                barren_passes *= not len(Sampler(item.arrays, shards.batch_plan.sample_spec, 0))
            taken[item.group] = item.steps_so_far
        taken = {}
        if barren_passes > 8 * shards.world:
            raise no_samples()
        # Data that is smaller than a buffer is not held in it many times over.
        if len(buffer) and pass_ > begun["pass"] - (not begun["taken"]):
            yield buffer._store, begun
            begun = start | {"pass": pass_ + 1, "taken": [], "window": begun["window"] + 1}
            buffer, entry_bytes = next(buffers), 0
            buffer.clear()
    if len(buffer):
        yield buffer._store, begun
