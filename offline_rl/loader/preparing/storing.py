"""Writes a recipe's blocks into a folder, and leaves out the parts that are already there."""

import collections
import contextlib
import dataclasses
import statistics
from collections.abc import Iterable

from offline_rl.core.progress import Progress
from offline_rl.data.packing import Item, PartEnd
from offline_rl.data.prepared.folder import PreparedFolder
from offline_rl.data.prepared.manifest import Manifest, Part, ShardInfo
from offline_rl.data.prepared.writer import FolderWriter
from offline_rl.loader.preparing.recipe import Recipe

# After this many parts, their size tells the size of the rest.
_PARTS_TO_JUDGE_BY = 3


def store(
    recipe: Recipe,
    writer: FolderWriter,
    shows_progress: bool,
    begun: Iterable[Item] | None = None,
    repairs: bool = True,
) -> PreparedFolder:
    """Writes the parts that the folder lacks, and then its manifest.

    Args:
        begun: A pass over all partitions that is already under way, to take the blocks from.
        repairs: Keeps the sound parts of a complete folder, and not only of an unfinished one.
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
        source_example=writer.write_shard("source-example", source.example),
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
