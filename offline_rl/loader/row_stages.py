"""Runs the stages that work row by row, a slice at a time, so that their temporaries stay small."""

import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch

from offline_rl.connectors.base import Decoder
from offline_rl.connectors.builtin.observations import COMPILED, ChannelsFirst
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage, column_of
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import BadRowError, DataError
from offline_rl.core.packed_rows import PackedRows
from offline_rl.core.specs import Array
from offline_rl.data.prepared.compressing import Compressor

# Turns a column's name and its bad row into an error that says where the row was read.
Placer = Callable[[str, BadRowError], DataError]

_SLICE_BYTES = 2**22
# Up to this much is done in one piece, which saves copying the slices together.
_UNSLICED_BYTES = 2**24


def computed(
    chain: Chain,
    stages: Sequence[Stage],
    columns: Columns,
    keys: Sequence[str],
    place: Placer,
    pack: bool = False,
    room: int = sys.maxsize,
) -> Columns:
    """Runs `stages` on `columns`, and returns their outputs in `keys`.

    `pack` compresses frames. Once a column has `room` bytes of them, it spills to a temporary file.
    """
    if not stages:
        return {}
    written = {stage.output for stage in stages}
    read = {key for stage in stages for key in stage.input_keys} - written
    count = len(columns[min(read)])
    row_bytes = max(1, *(chain.spec(key).nbytes for key in written | read))
    is_small = not pack and count * row_bytes <= _UNSLICED_BYTES
    size = max(1, count if is_small else _SLICE_BYTES // row_bytes)
    kept = written.intersection(keys)
    packed = {key: Compressor(room) for key in kept if pack and PackedRows.suits(chain.spec(key))}
    results: Columns = {}
    for key in kept - packed.keys():
        spec = chain.spec(key)
        results[key] = np.empty((count, *spec.shape), spec.dtype)

    slices = {key: cols.in_slices(columns[key], size) for key in read}
    for start in range(0, count, size):
        rows = slice(start, start + size)
        values = {key: next(slices[key]) for key in read}
        for stage in stages:
            try:
                values[stage.output] = _run(chain, stage, [values[key] for key in stage.input_keys])
            except BadRowError as error:
                fault = BadRowError(start + error.row, error.problem)
                raise place(column_of(stage.inputs[0].key), fault) from error
        for key, compressor in packed.items():
            compressor.add(values[key])
        for key, result in results.items():
            if size >= count and values[key].flags.c_contiguous:
                results[key] = values[key]
            else:
                result[rows] = values[key]
    return results | {key: compressor.column() for key, compressor in packed.items()}


def repacked(column: Column) -> Column:
    """Compresses a column of frames into a buffer of its own. Other columns are unpacked."""
    if not PackedRows.suits(cols.spec_of(column)):
        return cols.unpacked(column)
    if isinstance(column, PackedRows):
        return column.compacted()
    return PackedRows.compress(cols.unpacked(column))


def _run(chain: Chain, stage: Stage, inputs: list[Column]) -> Array:
    if isinstance(stage.connector, Decoder):
        return np.asarray(chain.decode(stage, inputs[0]).numpy())
    if isinstance(stage.connector, ChannelsFirst) and inputs[0].ndim == 3:
        # Grey frames only gain an axis, which needs no copy.
        return np.asarray(inputs[0][:, None])
    # A user's stage may change its input in place, and torch does not take every view.
    suits_torch = inputs[0].flags.writeable and min(inputs[0].strides) >= 0
    is_safe = type(stage.connector) in COMPILED and suits_torch
    arrays = inputs if is_safe else [column.copy() for column in inputs]
    return stage(*map(torch.from_numpy, arrays)).numpy()
