"""`ArrayStepReader`: gives a chain the stored values around some steps, one gather a column."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.base import Augmentation, Decoder
from offline_rl.connectors.graph.chain import Chain, Steps
from offline_rl.connectors.graph.stage import Stage, column_of
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import BadRowError
from offline_rl.core.packed_rows import FileArray, PackedRows
from offline_rl.core.randomness import uniform
from offline_rl.core.specs import Array
from offline_rl.core.video_frames import VideoFrames
from offline_rl.execution.engines import usable_cpus
from offline_rl.loader import prefetch

CPU = torch.device("cpu")


def to_device(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def zero_where(tensors: Iterable[Tensor], mask: Array) -> None:
    """Zeroes the tensors in place where `mask`, which covers their first two axes, is true."""
    rows = np.flatnonzero(mask)
    indices = np.divmod(rows, mask.shape[1])
    for values in tensors:
        if values.device.type != "cpu":
            on_device = tuple(to_device(index, values.device) for index in indices)
            values.index_put_(on_device, values.new_zeros(()))
            continue
        # In NumPy, since torch would wake its threads, which then spin while we decode.
        array = values.detach().numpy()
        if array.flags.c_contiguous and array.size:
            # Viewing each row as one void scalar makes the assignment faster.
            opaque = array.reshape(-1).view(f"V{array.nbytes // mask.size}")
            opaque[rows] = np.zeros((), opaque.dtype)
        else:
            array[indices] = 0


@dataclasses.dataclass
class ArrayStepReader:
    """The `StepReader` for training, over `EpisodeArrays`."""

    chain: Chain
    arrays: EpisodeArrays
    # For each step: its row, and how many rows before that belong to its episode.
    rows: Array
    earlier_rows: Array
    device: torch.device = CPU
    # Each step's seed for its augmentations, `[N]`. None turns them off.
    seeds: Array | None = None
    # For each step, how many later steps its episode has. Only chunks of actions need it.
    later_rows: Array | None = None

    @staticmethod
    def at(chain: Chain, arrays: EpisodeArrays, entries: Array, t: Array) -> "ArrayStepReader":
        """A reader of step `t[i]` of `entries[i]`, for each i."""
        rows = entries["start"] + t
        later_rows = entries["length"] - 1 - t
        return ArrayStepReader(chain, arrays, rows, t - entries["earliest"], later_rows=later_rows)

    def holds(self, key: str) -> bool:
        return key in self.arrays.columns or isinstance(self.chain.stages[key].connector, Decoder)

    def stored(self, key: str, offsets: Steps) -> Tensor:
        rows = self.rows
        if offsets != (0,):
            # A step before the episode's start reads its first row, and is then zeroed.
            within = np.maximum(offsets, -self.earlier_rows[:, None])
            if max(offsets) > 0:
                # A step past the episode's end repeats its last step.
                assert self.later_rows is not None
                within = np.minimum(within, self.later_rows[:, None])
            rows = (rows[:, None] + within).ravel()
        values = self._gather(key, rows)
        values = values.view(-1, len(offsets), *values.shape[1:])
        before_start = self._before_start(offsets)
        if before_start is not None:
            zero_where([values], before_start)
        return values

    def padded(self, values: Tensor, offsets: Steps) -> Tensor:
        before_start = self._before_start(offsets)
        if before_start is not None:
            values = values.clone()
            zero_where([values], before_start)
        return values

    def draws(self, stage: Stage) -> Tensor | None:
        assert isinstance(stage.connector, Augmentation)
        if self.seeds is None:
            return None
        # One connector on a Dict is a stage for each part, and each gets numbers of its own.
        parts = [key for key, other in self.chain.stages.items() if other.number == stage.number]
        count = stage.connector.draws
        first = parts.index(stage.output) * count
        numbers = uniform(self.seeds[:, None], stage.number, np.arange(first, first + count))
        return to_device(numbers, self.device)

    def _gather(self, key: str, rows: Array) -> Tensor:
        if self.arrays.row_map is not None:
            rows = self.arrays.row_map[rows]
        column = self.arrays.columns.get(key)
        if column is None:
            decoded = _decode_rows(self.chain, self.chain.stages[key], self.arrays, rows)
            return decoded.to(self.device)
        if isinstance(column, Tensor):
            return column.index_select(0, to_device(rows, self.device))
        if self.device.type != "cuda":
            return torch.from_numpy(_take(column, rows)).to(self.device)
        spec = self.chain.spec(key)
        pinned = torch.empty(
            (len(rows), *spec.shape), dtype=getattr(torch, spec.dtype), pin_memory=True
        )
        _take(column, rows, pinned.numpy())
        return pinned.to(self.device, non_blocking=True)

    def _before_start(self, offsets: Steps) -> Array | None:
        """`[N, offsets]`: which reads fall before the episode's start. None if none does."""
        if min(offsets) >= 0 or self.earlier_rows.min() >= -min(offsets):
            return None
        return np.asarray(offsets < -self.earlier_rows[:, None])


def _take(column: Column, rows: Array, out: Array | None = None) -> Array:
    if isinstance(column, PackedRows | VideoFrames):
        threads = usable_cpus() // prefetch.THREADS
        return np.asarray(column.take(rows).unpack(out, threads))
    if isinstance(column, FileArray):
        return column.take(rows, out=out)
    # With `out`, NumPy's default mode would gather into a buffer first.
    return np.asarray(column.take(rows, axis=0, out=out, mode="raise" if out is None else "clip"))


def _decode_rows(chain: Chain, stage: Stage, arrays: EpisodeArrays, rows: Array) -> Tensor:
    """These rows of an encoded column. A broken one is reported with its place."""
    key, _ = stage.inputs[0]
    try:
        decoded: Tensor = chain.decode(stage, cols.unpacked(arrays.columns[key].take(rows)))
    except BadRowError as error:
        origin = {name: arrays.columns[name] for name in (column_names.FILE, column_names.ROW)}
        place = cols.origin_of(cols.take_all(origin, rows[error.row : error.row + 1]), 0)
        raise error.at(place, column_of(key)) from error
    return decoded
