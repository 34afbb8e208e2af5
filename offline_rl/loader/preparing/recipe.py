"""`Recipe`: what preparing does to a source. `write_shards` does it, into a folder."""

import collections
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Collection, Generator, Iterable
from typing import Any

from offline_rl.connectors.builtin.observations import ChannelsFirst
from offline_rl.core.episodes import Episodes
from offline_rl.core.packed_rows import PackedRows
from offline_rl.core.progress import Progress
from offline_rl.core.specs import Spec
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data import packing
from offline_rl.data.packing import Item, Packer, PartEnd
from offline_rl.data.prepared.compressing import LEAST_IN_MEMORY
from offline_rl.data.prepared.folder import PreparedFolder
from offline_rl.data.prepared.manifest import Manifest, Part, ShardInfo
from offline_rl.data.prepared.writer import FolderWriter
from offline_rl.data.source import ReadRequest, Source
from offline_rl.loader.preparing.baking import Baker

# Blocks on their way: read, waiting for a worker, in its hands, and waiting to be written.
_BLOCKS_PER_WORKER = 16
_SMALLEST_SHARD_BYTES, _USUAL_SHARD_BYTES, _LARGEST_SHARD_BYTES = 2**16, 2**22, 2**25
# Larger data gets larger shards, since each takes milliseconds to open, at every start.
_USUAL_SHARDS = 8
# The disk space that the rest needs is estimated once this many parts are written.
_PARTS_TO_JUDGE_BY = 3


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A source, the columns to keep of it, and the stages to bake into them."""

    source: Source
    baker: Baker
    # The top-level columns to keep. None is all.
    wanted: frozenset[str] | None = None
    # For the manifest: the connectors that are baked, and those that the user gave after them.
    connectors: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    later_connectors: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def packer(self) -> Packer:
        room = self._affordable_block_bytes // max(1, len(self.baker.lineages))
        baker = dataclasses.replace(self.baker, room=max(LEAST_IN_MEMORY, room))
        if baker.lineages:
            baker = baker.without_growth(self.source.example)
        # With nothing to bake, Ray's workers need not import torch.
        return Packer(self.source.schema, baker if baker.lineages else None)

    @property
    def _affordable_block_bytes(self) -> int:
        return self.source.budget.nbytes // (_BLOCKS_PER_WORKER * self.source.engine.threads)

    @functools.cached_property
    def example(self) -> Episodes:
        return self.packer(self.source.example)

    @property
    def videos(self) -> list[str]:
        columns = self.source.example.columns
        return [name for name in columns if isinstance(columns[name], VideoFrames)]

    @property
    def turned(self) -> dict[str, tuple[str, int]]:
        """The picture columns that baking transposed to `[C, H, W]`, so reading can undo that.

        Each has its `ChannelsFirst` stage's signature, and its number of axes as users see it.
        """
        turned = {}
        for name in self.example.baked:
            spec = self.example.specs[name]
            stages = self.baker.lineages[name]
            turning = next((s for s in stages if isinstance(s.connector, ChannelsFirst)), None)
            channels_last = Spec((*spec.shape[1:], *spec.shape[:1]), spec.dtype)
            if turning and len(spec.shape) == 3 and channels_last.is_channels_last_image:
                was_grey = len(self.baker.inputs[name].shape) == 2
                is_grey = was_grey and spec.shape[0] == 1 and spec.dtype == "uint8"
                turned[name] = turning.signature, 2 if is_grey else 3
        return turned

    @property
    def least_bytes(self) -> int:
        """A low guess of the shards' size. Text and unused columns make files look larger."""
        return self.source.size * self.example.nbytes // self.source.example.nbytes // 4

    def items(self, numbers: Collection[int]) -> Generator[Item, None, None]:
        """Reads these partitions. Their blocks come in any order."""
        source = self.source
        budget = source.budget.nbytes
        engine = source.reading_engine.replace(
            queue_bytes=budget // 4, wants_gpu=self.baker.runs_a_model
        )
        usual = min(_LARGEST_SHARD_BYTES, max(_USUAL_SHARD_BYTES, source.size // _USUAL_SHARDS))
        shard_bytes = max(_SMALLEST_SHARD_BYTES, min(usual, self._affordable_block_bytes))
        rows = int(self.example.obs_offsets[-1])
        # Video is decoded a few frames at a time, so it does not count towards a block's memory.
        passing = [
            column.nbytes
            for name, column in self.example.columns.items()
            if isinstance(column, PackedRows) and name in self.videos
        ]
        sizes = -(-self.example.nbytes // rows), -(-(self.example.nbytes - sum(passing)) // rows)
        request = ReadRequest(self.wanted, shard_bytes, budget)
        read = functools.partial(packing.read_part, source.schema, request, shard_bytes, *sizes)
        tasks = [functools.partial(read, n, source.partitions[n]) for n in numbers]
        yield from engine.run(tasks, self.packer.of_item, ordered=False)
        source.check_files()


def write_shards(
    recipe: Recipe,
    writer: FolderWriter,
    shows_progress: bool,
    begun: Iterable[Item] | None = None,
    repairs: bool = True,
) -> PreparedFolder:
    """Writes the parts that the folder lacks, and then its manifest.

    Args:
        begun: A pass over all partitions that is already under way, to take the blocks from.
        repairs: Reuses the undamaged parts of a complete folder, not only of an unfinished one.
    """
    with writer.exclusively():
        # Another run may have done it all while we waited.
        present = writer.present() if repairs else None
        if present and present.manifest.key == writer.key and present.is_whole():
            return present
        spans = recipe.source.spans
        count = len(spans)
        manifest = _manifest(recipe, writer)
        parts = writer.begin(manifest, spans, repairs)
        missing = [number for number in range(count) if number not in parts]
        writer.make_room(recipe.least_bytes * len(missing) / count)
        progress = Progress("Preparing", "part", count, shows_progress, len(parts))
        with progress, contextlib.closing(recipe.items(missing)) as items:
            _write(begun or items, writer, parts, spans, progress)
        return writer.finish(dataclasses.replace(manifest, parts=[parts[n] for n in range(count)]))


def _manifest(recipe: Recipe, writer: FolderWriter) -> Manifest:
    source = recipe.source
    return Manifest(
        key=writer.key,
        description=source.description,
        format=source.format,
        size=source.size,
        spaces=source.spaces,
        reading=source.reading,
        fill=source.fill,
        kinds=source.kinds,
        connectors=recipe.connectors,
        later_connectors=recipe.later_connectors,
        turned=recipe.turned,
        example=writer.write_shard("example", recipe.example),
        source_example=writer.write_shard("source-example", source.example.without_video()),
        warnings=list(source.index_warnings),
        extent=source.spans[-1][1],
    )


def _write(
    items: Iterable[Item],
    writer: FolderWriter,
    parts: dict[int, Part],
    spans: list[tuple[int, int]],
    progress: Progress,
) -> None:
    """Adds each part to `parts`, once all its blocks have come."""
    count = len(spans)
    written: dict[int, dict[int, ShardInfo]] = collections.defaultdict(dict)
    ends: dict[int, PartEnd] = {}
    for item in items:
        number = item.part
        if number in parts:
            continue
        if isinstance(item, PartEnd):
            ends[number] = item
        else:
            label = f"{number:05d}-{item.number:04d}"
            written[number][item.number] = writer.write_shard(label, item.block)
            progress.advance(steps=item.block.steps)
        if number in ends and len(written[number]) == ends[number].blocks:
            shards = [shard for _, shard in sorted(written.pop(number).items())]
            end = ends.pop(number)
            parts[number] = Part(shards, end.warnings, spans[number], end.episodes)
            writer.finish_part(number, count, parts[number])
            progress.advance(1)
            if len(parts) == _PARTS_TO_JUDGE_BY:
                # Half, since parts may be uneven and some are under way.
                writer.make_room(_median_bytes(parts.values()) * (count - len(parts)) / 2)


def _median_bytes(parts: Iterable[Part]) -> float:
    return statistics.median(sum(shard.nbytes for shard in part.shards) for part in parts)
