"""Applies the reading options that hold for every format, once the episodes are whole."""

from collections.abc import Iterator

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError
from offline_rl.core.packed_rows import PackedRows
from offline_rl.data.bad_records import BadRecordError, skip_or_raise
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.options import ReadOptions
from offline_rl.data.schema import CORE_COLUMNS
from offline_rl.data.shifting import shifted


def apply_options(block: Episodes, options: ReadOptions) -> Iterator[Episodes | ReadWarning]:
    """Yields a warning for the episodes that are left out, then a block of the rest, if any."""
    if options.shift:
        block = shifted(block, options.shift, keeps_steps=options.acting is not None)
    if not block.lengths.all():
        yield ReadWarning("Records that hold no step, only an observation, are left out.")
        block = block.select(np.flatnonzero(block.lengths))
    if options.skip_bad and len(block):
        faults = _faults_by_episode(block, fills=options.fill is not None)
        for fault in faults.values():
            yield skip_or_raise(BadRecordError(fault), options)
        block = block.select(np.setdiff1d(np.arange(len(block)), list(faults)))
    if not len(block):
        return
    block = _without_unwanted_extras(block, options)
    if options.ends == "terminated":
        block = block.replace(terminated=~block.truncated)
    if options.time_limit is not None and block.ordered:
        block = _truncate_at_limit(block, options.time_limit)
    yield block


def _without_unwanted_extras(block: Episodes, options: ReadOptions) -> Episodes:
    def is_kept(name: str) -> bool:
        is_core = column_names.root(name) in CORE_COLUMNS
        return is_core or name.startswith("@") or options.wants(name)

    columns = {name: column for name, column in block.columns.items() if is_kept(name)}
    return block.replace(columns=columns)


def _truncate_at_limit(block: Episodes, time_limit: int) -> Episodes:
    at_limit = block.first_step + block.lengths == time_limit
    return block.replace(
        terminated=block.terminated & ~at_limit, truncated=block.truncated | at_limit
    )


def _faults_by_episode(block: Episodes, fills: bool) -> dict[int, str]:
    """By each bad episode's position: a message about a broken image or non-finite value in it."""
    faults: dict[int, str] = {}
    for name, column in block.columns.items():
        if name.startswith("@"):
            continue
        if not _holds_numbers(column):
            faults = _broken_images(block, name) | faults
        elif column_names.root(name) in CORE_COLUMNS and cols.spec_of(column).is_float:
            faults = _values_not_finite(block, name, fills) | faults
    return dict(sorted(faults.items()))


def _holds_numbers(column: Column) -> bool:
    if isinstance(column, PackedRows):
        return not column.spec.encoding
    return isinstance(column, np.ndarray)


def _broken_images(block: Episodes, name: str) -> dict[int, str]:
    faults = {}
    for episode in range(len(block)):
        try:
            block.select(slice(episode, episode + 1)).check_images(name)
        except DataError as error:
            faults[episode], _, _ = str(error).partition(". Repair")
    return faults


def _values_not_finite(block: Episodes, name: str, fills: bool) -> dict[int, str]:
    rows = np.flatnonzero(block.not_finite(name, fills))
    episode_of_row = np.searchsorted(block.offsets_for(name), rows, "right") - 1
    episodes, first_rows = np.unique(episode_of_row, return_index=True)
    return {
        int(episode): f"{block.place(name, row)}: '{name}' is not finite"
        for episode, row in zip(episodes, rows[first_rows], strict=True)
    }
