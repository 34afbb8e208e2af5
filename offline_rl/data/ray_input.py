"""Reads the blocks of a user's ray.data dataset as if they were slices of a file."""

import functools
from collections.abc import Iterator
from typing import Any

from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.options import ReadOptions
from offline_rl.execution.ray_engine import StoredBlock, materialize

_NAME = "the ray.data dataset"


def slices_of(dataset: Any, options: ReadOptions) -> list[FileSlice]:
    """The dataset is run once, and its blocks stay in Ray's object store."""
    blocks = materialize(dataset)
    if not blocks:
        return []
    layout = arrow_tables.layout_of(blocks[0].table().schema, _NAME, options)
    slices = []
    first_row = 1
    for block in blocks:
        read = functools.partial(_read_block, block, first_row)
        slices.append(FileSlice(_NAME, "ray", block.nbytes, read, layout.has_whole_episodes))
        first_row += block.rows
    return slices


def _read_block(block: StoredBlock, first_row: int, options: ReadOptions) -> Iterator[Block]:
    yield from arrow_tables.read_in_blocks(block.table(), f"{_NAME}, row", first_row, options)
