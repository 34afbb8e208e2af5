"""Reads a store around chosen steps, with one indexed read for each column."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.base import Augmentation, Decoder
from offline_rl.connectors.graph.chain import Chain, Steps
from offline_rl.connectors.graph.stage import Stage, column_of
from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.images import BadRowError
from offline_rl.core.randomness import uniform
from offline_rl.core.specs import Array

CPU = torch.device("cpu")
_WIDE_ROW_BYTES = 1024


def to_device(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def zero(values: Tensor, where: Array) -> None:
    """In place. `where` is a mask over the first two axes."""
    indices = np.divmod(np.flatnonzero(where), where.shape[1])
    if values.device.type == "cpu":
        # In NumPy, since torch would wake its threads, which then spin while we decode.
        values.detach().numpy()[indices] = 0
    else:
        values.index_put_([to_device(i, values.device) for i in indices], values.new_zeros(()))


def on_device(arrays: EpisodeArrays, device: torch.device) -> EpisodeArrays:
    """For a store whose rows do not wrap. On a CPU, torch gathers wide rows on all its threads."""
    columns = dict(arrays.columns)
    # Columns in shared memory are read-only, which torch warns of. They are only read.
    with warnings.catch_warnings(action="ignore"):
        for name, column in columns.items():
            if device.type != "cpu" or column[:1].nbytes >= _WIDE_ROW_BYTES:
                columns[name] = torch.from_numpy(column).to(device)
    return arrays.replace(columns=columns)


@dataclasses.dataclass
class ArrayStepReader:
    chain: Chain
    arrays: EpisodeArrays
    # For each moment: its row, and how many earlier rows belong to its episode.
    rows: Array
    depth: Array
    device: torch.device = CPU
    # A number for each moment that decides its augmentations. None leaves them out.
    noise_keys: Array | None = None

    @staticmethod
    def at(
        chain: Chain, arrays: EpisodeArrays, entries: Array, t: Array, **others: Any
    ) -> "ArrayStepReader":
        return ArrayStepReader(
            chain, arrays, entries["start"] + t, t - entries["earliest"], **others
        )

    def holds(self, key: str) -> bool:
        return key in self.arrays.columns or isinstance(self.chain.stages[key].connector, Decoder)

    def stored(self, key: str, offsets: Steps) -> Tensor:
        rows = self.rows
        if offsets != (0,):
            # A step before the episode's start reads its first row, and is then zeroed.
            rows = (rows[:, None] + np.maximum(offsets, -self.depth[:, None])).ravel()
        column = self.arrays.columns.get(key)
        if column is None:
            values = decoded(self.chain, self.chain.stages[key], self.arrays, rows).to(self.device)
        elif isinstance(column, Tensor):
            values = column.index_select(0, to_device(rows, self.device))
        elif self.device.type == "cuda":
            dtype = torch.from_numpy(column[:0].copy()).dtype
            pinned = torch.empty((len(rows), *column.shape[1:]), dtype=dtype, pin_memory=True)
            column.take(rows, 0, pinned.numpy(), "wrap")
            values = pinned.to(self.device, non_blocking=True)
        else:
            values = torch.from_numpy(column.take(rows, 0, mode="wrap")).to(self.device)
        values = values.view(-1, len(offsets), *values.shape[1:])
        if (missing := self._missing(offsets)) is not None:
            zero(values, missing)
        return values

    def padded(self, values: Tensor, offsets: Steps) -> Tensor:
        if (missing := self._missing(offsets)) is not None:
            zero(values := values.clone(), missing)
        return values

    def _missing(self, offsets: Steps) -> Array | None:
        if min(offsets) >= 0 or self.depth.min() >= -min(offsets):
            return None
        return np.asarray(offsets < -self.depth[:, None])

    def draws(self, stage: Stage) -> Tensor | None:
        assert isinstance(stage.connector, Augmentation)
        if self.noise_keys is None:
            return None
        numbers = uniform(self.noise_keys[:, None], stage.number, np.arange(stage.connector.draws))
        return to_device(numbers, self.device)


def decoded(chain: Chain, stage: Stage, arrays: EpisodeArrays, rows: Array | None = None) -> Tensor:
    """These rows, or all, of an encoded column. A broken one is reported with its place."""
    key = stage.inputs[0][0]
    try:
        column = arrays.columns[key]
        result: Tensor = chain.decode(stage, column if rows is None else column.take(rows))
    except BadRowError as error:
        row = error.row if rows is None else rows[error.row]
        raise error.at(cols.origin_of(arrays.columns, row), column_of(key)) from error
    return result
