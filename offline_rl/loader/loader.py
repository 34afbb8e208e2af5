"""`Loader`: shuffled batches from a store, for `train` and for a user's own loop alike."""

import copy
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from offline_rl.core.errors import UserError
from offline_rl.core.randomness import below
from offline_rl.loader.batch_builder import BatchBuilder, BuiltBatch
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.collation import Batch, nested
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.prefetch import on_side_stream
from offline_rl.loader.step_reader import CPU
from offline_rl.loader.stores.base import Cursor, Store
from offline_rl.loader.stores.live import LiveStore, SnapshotStore

_STATE_VERSION = 1
_WORKER_ADVICE = (
    "Iterate over it directly, or use num_workers=0. To use workers, call batches() in your "
    "dataset's __iter__, with rank=worker.id and world_size=worker.num_workers."
)


class Loader(IterableDataset[Batch]):
    """Batches as dicts of tensors. Printing it shows the shape after each stage of the chain.

    An epoch is `passes` passes over the data, or `steps` batches, or else endless. A loop over a
    finished loader starts the next epoch, and one over a half-used loader goes on where it was.
    """

    def __init__(
        self,
        store: Store,
        plan: BatchPlan,
        batch_size: int,
        seed: int,
        *,
        passes: int | None = None,
        steps: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        device: torch.device = CPU,
        augment: bool = True,
        cursor: Cursor | None = None,
        memory: MemoryPlan | None = None,
        labels: dict[str, list[str]] | None = None,
    ) -> None:
        # For each column that was text: the label of each code.
        self.labels = labels or {}
        self._store = store
        self._plan = plan
        self._batch_size = batch_size
        self._seed = seed
        self._passes = passes
        self._steps = steps
        self._device = device
        self._memory = memory
        self._builder = BatchBuilder(plan, batch_size, rank, world_size, device, augment)
        # Built ahead, to tell whether the epoch is over.
        self._upcoming: BuiltBatch | None = None
        self._process = os.getpid()
        # Shared with forked processes: how many DataLoader workers have taken an epoch.
        self._epochs_in_workers = np.frombuffer(mmap.mmap(-1, 8), np.int64)
        self._seek(epoch=0, given=0, cursor=cursor or {})

    def __len__(self) -> int:
        """The batches in one epoch. Streamed data is read once to count them."""
        if self._steps is not None:
            return self._steps
        if self._passes is None:
            raise TypeError("An endless loader has no length.")
        samples = self._passes * self._store.samples_per_pass()
        return -(-samples // self._batch_size)

    def __bool__(self) -> bool:
        # Otherwise Python would ask for the length.
        return True

    def __iter__(self) -> Iterator[Batch]:
        self._check_process()
        if self._is_finished():
            self._seek(self._epoch + 1, given=0, cursor={})
        elif isinstance(self._store, SnapshotStore) and not self._given:
            # The buffer may have grown since this loader was made.
            self._seek(self._epoch, given=0, cursor=self._cursor)
        return self._rest_of_epoch(self._epoch)

    def __next__(self) -> Batch:
        self._check_process()
        upcoming = self._peek()
        if upcoming is None:
            raise StopIteration
        self._upcoming = None
        self._given += 1
        self._cursor = upcoming.cursor
        return nested(upcoming.columns)

    def __repr__(self) -> str:
        held = f" ({self._memory})" if self._memory else ""
        return f"Loader{held} through this chain:\n{self._plan.chain}"

    def __reduce__(self) -> NoReturn:
        raise UserError(
            f"A loader cannot be pickled; state_dict() saves its position. {_WORKER_ADVICE}"
        )

    @property
    def cursor(self) -> Cursor:
        """The store's position after the last batch that was given."""
        return self._cursor

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was given, in plain values that JSON can hold."""
        return {
            "version": _STATE_VERSION,
            "epoch": self._epoch,
            "batches": self._given,
            "cursor": copy.deepcopy(self._cursor),
            "settings": self._order_settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on at the batch after the saved one. `rank` and `world_size` may have changed."""
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise UserError(
                f"Expected what a loader's state_dict() gave, in version {_STATE_VERSION}."
            )
        for name, current in self._order_settings().items():
            saved = state["settings"].get(name)
            if saved != current:
                raise UserError(
                    "This state is from a loader with another order of batches:",
                    f"  {name}",
                    f"    saved: {saved}",
                    f"    new:   {current}",
                    "Call batches() with the data and the arguments that it was saved with.",
                )
        self._seek(state["epoch"], state["batches"], copy.deepcopy(state["cursor"]))

    def _order_settings(self) -> dict[str, Any]:
        """The settings that determine the order of samples, which a loaded state must match."""
        spec = self._plan.sample_spec
        fields = ("n_step", "gamma", "seq_len", "burn_in", "lookback")
        settings = self._store.identity() | {name: getattr(spec, name) for name in fields}
        settings["seed"] = self._seed
        # As they come back from a file, where a tuple is a list.
        return dict(json.loads(json.dumps(settings, default=lambda number: number.item())))

    def _seek(self, epoch: int, given: int, cursor: Cursor) -> None:
        seed = self._seed if epoch == 0 else int(below(2**62, self._seed, epoch)[0])
        pools = self._store.pools(seed, self._passes, cursor)
        self._batches: Iterator[BuiltBatch] = self._builder.batches(pools)
        # Building ahead would read a live buffer while its owner adds to it.
        if not isinstance(self._store, LiveStore):
            self._batches = on_side_stream(self._batches, self._device)
        self._upcoming = None
        self._epoch = epoch
        self._given = given
        self._cursor = cursor

    def _peek(self) -> BuiltBatch | None:
        """The next batch of this epoch, if there is one."""
        if self._steps is not None and self._given >= self._steps:
            return None
        if self._upcoming is None:
            try:
                self._upcoming = next(self._batches, None)
            except BaseException:
                # Restart: a generator that has raised is exhausted, and would end the epoch.
                self._seek(self._epoch, self._given, self._cursor)
                raise
        return self._upcoming

    def _is_finished(self) -> bool:
        if self._steps is not None:
            return self._given >= self._steps
        return self._given > 0 and self._peek() is None

    def _rest_of_epoch(self, epoch: int) -> Iterator[Batch]:
        while self._epoch == epoch and (batch := next(self, None)) is not None:
            yield batch

    def _check_process(self) -> None:
        """Restarts the loader on its first use after a fork, unless it would hang or repeat."""
        if self._process == os.getpid():
            return
        worker = get_worker_info()
        if worker is not None and worker.num_workers > 1:
            raise UserError(
                f"Each of the {worker.num_workers} DataLoader workers has a copy of this loader, "
                f"and would give the same batches. {_WORKER_ADVICE}"
            )
        if not self._store.survives_fork:
            raise UserError(
                "This loader streams with threads or Ray tasks that a forked process does not "
                f"have. {_WORKER_ADVICE}"
            )
        self._process = os.getpid()
        # Batches that the parent's threads were building would never come.
        self._seek(self._epoch, self._given, self._cursor)
        if worker is None:
            return
        # A DataLoader forks anew for each epoch, from a loader that has not moved.
        earlier = int(self._epochs_in_workers[0])
        self._epochs_in_workers += 1
        if earlier:
            first = self._epoch + 1 if self._is_finished() else self._epoch
            self._seek(first + earlier, given=0, cursor={})
