"""The tasks of preparing: they cut a partition into the blocks of shards, and compress frames."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core import memory
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.packed_rows import PackedRows
from offline_rl.core.specs import Spec
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.prepared.compressing import Compressor
from offline_rl.data.prepared.shards import WIDE_ROW_BYTES
from offline_rl.data.schema import Schema
from offline_rl.data.source import Partition, ReadRequest, checked_blocks

# An episode is held as it was read, as it is packed, and as it is written.
_EPISODE_COPIES = 3


class PartBlock(NamedTuple):
    """The `number`-th block of a partition."""

    part: int
    number: int
    block: Episodes


class PartEnd(NamedTuple):
    """Ends a partition: its numbers of blocks and episodes, and the warnings from reading it."""

    part: int
    blocks: int
    episodes: int
    warnings: list[ReadWarning]


Item = PartBlock | PartEnd


def read_part(
    schema: Schema,
    request: ReadRequest,
    shard_bytes: int,
    row_bytes: int,
    held_row_bytes: int,
    part: int,
    partition: Partition,
) -> Iterator[Item]:
    """Cuts a partition into blocks for shards.

    `row_bytes` estimates one packed row's size, and `held_row_bytes` how much of that is in memory.
    """
    count = 0
    episodes = 0
    warnings = []
    for block in checked_blocks(partition, request, schema):
        if isinstance(block, ReadWarning):
            warnings.append(block)
            continue
        episodes += len(block)
        longest = int(block.lengths.argmax())
        steps = int(block.lengths[longest])
        place = block.place("action", int(block.offsets[longest]))
        what = f"{place}: an episode of {steps:,} steps"
        advice = ", or make its pictures smaller with Resize"
        memory.require(_EPISODE_COPIES * steps * held_row_bytes, request.budget, what, advice)
        for piece in block.in_blocks(2 * shard_bytes // row_bytes):
            yield PartBlock(part, count, piece)
            count += 1
    yield PartEnd(part, count, episodes, list(dict.fromkeys(warnings)))


@dataclasses.dataclass(frozen=True)
class Packer:
    """Runs the baked connectors on a block and compresses its frames, ready for a shard."""

    schema: Schema
    bake: Callable[[Episodes], Episodes] | None = None

    def __call__(self, block: Episodes) -> Episodes:
        block = self.bake(block) if self.bake else block
        columns = dict(block.columns)
        for name, column in block.columns.items():
            if isinstance(column, VideoFrames):
                columns[name] = _packed_video(column)
            elif isinstance(column, np.ndarray) and name in self.schema.specs:
                usual = cols.spec_of(column) if name in block.baked else self.schema.specs[name]
                columns[name] = _packed(column, usual)
        return block.replace(columns=columns)

    def of_item(self, item: Item) -> Item:
        return item._replace(block=self(item.block)) if isinstance(item, PartBlock) else item


def _packed_video(column: VideoFrames) -> Column:
    if not PackedRows.suits(column.spec):
        return column.unpack()
    compressor = Compressor()
    for frames in cols.in_slices(column):
        compressor.add(frames)
    return compressor.column()


def _packed(column: Column, usual: Spec) -> Column:
    # Wide rows are later read straight from every shard, and so must have one type in all.
    if max(usual.nbytes, column[:1].nbytes) >= WIDE_ROW_BYTES and column.dtype.kind != "U":
        with np.errstate(over="ignore"):
            column = column.astype(usual.dtype, copy=False)
    return PackedRows.compress(column) if PackedRows.suits(usual) else column
