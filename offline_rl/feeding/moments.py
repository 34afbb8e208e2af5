"""Reads a store around chosen steps, with one indexed read for each column."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl import paths
from offline_rl.connectors.base import Augmentation, Decoder
from offline_rl.connectors.chain import Chain, Steps
from offline_rl.connectors.stage import Stage, column_of
from offline_rl.errors import DataError
from offline_rl.images import BadRowError
from offline_rl.randomness import uniform
from offline_rl.specs import Array
from offline_rl.store import Store

CPU = torch.device("cpu")


def to_device(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def on_device(store: Store, device: torch.device) -> Store:
    # Columns in shared memory are read-only, which torch warns of. They are only read.
    with warnings.catch_warnings(action="ignore"):
        return store.replace(
            columns={n: torch.from_numpy(c).to(device) for n, c in store.columns.items()}
        )


@dataclasses.dataclass
class StoreMoments:
    chain: Chain
    store: Store
    # For each moment: its row, and how many earlier rows belong to its episode.
    rows: Array
    depth: Array
    device: torch.device = CPU
    # A number for each moment that decides its augmentations. None leaves them out.
    noise_keys: Array | None = None

    @staticmethod
    def at(chain: Chain, store: Store, entries: Array, t: Array, **others: Any) -> "StoreMoments":
        return StoreMoments(chain, store, entries["start"] + t, t - entries["earliest"], **others)

    def holds(self, key: str) -> bool:
        return key in self.store.columns or isinstance(self.chain.stages[key].connector, Decoder)

    def stored(self, key: str, offsets: Steps) -> Tensor:
        steps = np.array(offsets)
        # A step before the episode's start reads its first row, and is then zeroed.
        rows = (
            self.rows
            if offsets == (0,)
            else (self.rows[:, None] + np.maximum(steps, -self.depth[:, None])).ravel()
        )
        column = self.store.columns.get(key)
        if column is None:
            values = decoded(self.chain, self.chain.stages[key], self.store, rows).to(self.device)
        elif isinstance(column, Tensor):
            values = column.index_select(0, to_device(rows % len(column), self.device))
        elif self.device.type == "cuda":
            dtype = torch.from_numpy(column[:0].copy()).dtype
            pinned = torch.empty((len(rows), *column.shape[1:]), dtype=dtype, pin_memory=True)
            column.take(rows, 0, pinned.numpy(), "wrap")
            values = pinned.to(self.device, non_blocking=True)
        else:
            # In NumPy, since torch would wake its threads, which then spin while we decode.
            array = column.take(rows, 0, mode="wrap")
            if (missing := self._missing(offsets)) is not None:
                array[missing.numpy()] = 0
            return torch.from_numpy(array.reshape(-1, len(offsets), *array.shape[1:]))
        if (missing := self._missing(offsets)) is not None:
            values.index_fill_(0, missing, 0)
        return values.view(-1, len(offsets), *values.shape[1:])

    def padded(self, values: Tensor, offsets: Steps) -> Tensor:
        if (missing := self._missing(offsets)) is None:
            return values
        return values.flatten(0, 1).index_fill(0, missing, 0).view(values.shape)

    def _missing(self, offsets: Steps) -> Tensor | None:
        if min(offsets) >= 0 or self.depth.min() >= -min(offsets):
            return None
        return to_device(np.flatnonzero(np.array(offsets) < -self.depth[:, None]), self.device)

    def draws(self, stage: Stage) -> Tensor | None:
        assert isinstance(stage.connector, Augmentation)
        if self.noise_keys is None:
            return None
        numbers = uniform(self.noise_keys[:, None], stage.number, np.arange(stage.connector.draws))
        return to_device(numbers, self.device)


def decoded(chain: Chain, stage: Stage, store: Store, rows: Array | None = None) -> Tensor:
    """These rows, or all, of an encoded column. A broken one is reported with its place."""
    key = stage.inputs[0][0]
    try:
        column = store.columns[key]
        result: Tensor = chain.decode(stage, column if rows is None else column.take(rows))
    except BadRowError as error:
        row = error.row if rows is None else rows[error.row]
        raise DataError(
            f"{store.columns[paths.FILE][row].as_py()} {store.columns[paths.ROW][row]}, column "
            f"'{column_of(key)}': {error.problem}. Repair the file, or leave such episodes out "
            "with --skip-bad (skip_bad=True)."
        ) from error
    return result
