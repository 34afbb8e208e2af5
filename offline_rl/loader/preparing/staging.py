"""Reads a source once before training: into memory if it fits there, and else into the cache."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from offline_rl.connectors.base import Fitted
from offline_rl.connectors.builtin import defaults
from offline_rl.core import column_names, heap
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import warn
from offline_rl.core.progress import Progress
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.options import Packing
from offline_rl.data.packing import Item, PartBlock
from offline_rl.data.prepared import cache
from offline_rl.data.prepared.folder import PreparedFolder
from offline_rl.data.prepared.manifest import ShardInfo, key_of
from offline_rl.data.prepared.writer import FolderWriter
from offline_rl.data.source import Partition, ReadRequest, Source
from offline_rl.data.stats import DataSize
from offline_rl.execution.engines import Engine
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.memory_plan import StreamSizes, resident_bytes
from offline_rl.loader.preparing import baking
from offline_rl.loader.preparing.recipe import Recipe, write_shards

# With fewer, a stream's pools would each be a stretch of the same few files.
_MIN_PARTITIONS_TO_STREAM = 8


def staged(
    source: Source, plan: BatchPlan, stream: bool, shows_progress: bool
) -> tuple[Source, bool]:
    """Returns a source that is cheap to read again and False, or the original and True: stream."""
    source.check_files()
    try:
        if source.prepared:
            return _with_local_shards(source), False
        if stream and _streams_well(source, plan):
            return source, True
        recipe = _recipe(source, plan)
        if source.is_in_memory and not recipe.baker.runs_a_model and _fits_as_it_is(source, plan):
            return source, False
        result = _read_once(recipe, plan, shows_progress)
    except cache.NoRoomError as error:
        warn(f"{error} Until then it is streamed, with a shuffle that is not global.")
        return source, True
    source.release()
    heap.release_freed_memory()
    return result, False


def _with_local_shards(source: Source) -> Source:
    """Checks that this node has room for its copies of remote shards."""
    for folder in source.prepared:
        if not folder.is_local:
            entry = folder.node_entry()
            cache.make_room(folder.nbytes - cache.size_of(entry.path), entry)
    return source.wrapped(_packed, engine=Engine())


def _packed(partition: Partition, request: ReadRequest) -> Iterator[Episodes | ReadWarning]:
    packing = (request.packing or Packing())._replace(copies=True)
    return partition(dataclasses.replace(request, packing=packing))


def _streams_well(source: Source, plan: BatchPlan) -> bool:
    # A stream's pool might hold nothing of a mix's smaller datasets.
    if source.shares:
        return False
    if len(source.partitions) >= _MIN_PARTITIONS_TO_STREAM:
        return True
    return (
        source.size <= StreamSizes.of(plan, source, source.budget.nbytes, batch_size=1).pool_bytes
    )


def _fits_as_it_is(source: Source, plan: BatchPlan) -> bool:
    """Whether arrays or tables can be used as they are: they fit, and need no decoding."""
    if plan.is_encoded or not source.budget.holds(source.size):
        return False
    return source.budget.holds(resident_bytes(plan, source, source.measure(plan.wanted)))


def _recipe(source: Source, plan: BatchPlan) -> Recipe:
    chain = plan.chain
    fitted = [key for key, stage in chain.stages.items() if isinstance(stage.connector, Fitted)]
    wanted = plan.wanted | {"reward", *map(column_names.root, chain.reach(fitted))}
    lineages = baking.cached_lineages(chain)
    lineages = {name: lineages[name] for name in lineages if column_names.root(name) in wanted}
    return Recipe(source, baking.Baker(chain.inputs, lineages), wanted)


def _read_once(recipe: Recipe, plan: BatchPlan, shows_progress: bool) -> Source:
    """Reads the source into memory, and moves on to the cache if it turns out not to fit."""
    source = recipe.source
    settings = key_of(sorted(recipe.wanted or ()), recipe.baker.signatures)
    # A user's stage may be edited between runs, so its results get no reusable cache key.
    has_key = source.content_key and all(stage.is_built_in for stage in recipe.baker.stages)
    key = f"{source.content_key}-{settings}" if has_key else None
    if (key and (cache.root() / key).exists()) or source.size > source.budget.nbytes:
        return _cached(recipe, key, shows_progress)

    count = len(source.partitions)
    held: collections.deque[Item] = collections.deque()
    size = DataSize(0, 0, 0)
    with contextlib.closing(recipe.items(range(count))) as items:
        with Progress("Preparing", "part", count, shows_progress) as progress:
            for item in items:
                held.append(item)
                if not isinstance(item, PartBlock):
                    progress.advance(1)
                    continue
                progress.advance(steps=item.block.steps)
                size = size.plus(DataSize.of(item.block))
                if not source.budget.holds(resident_bytes(plan, source, size), beside=size.nbytes):
                    break
            else:
                return _in_memory(source, held, size)
        # Each held block is freed as it is written.
        emptying = (held.popleft() for _ in range(len(held)))
        return _cached(recipe, key, shows_progress, itertools.chain(emptying, items))


def _in_memory(source: Source, items: collections.deque[Item], size: DataSize) -> Source:
    blocks = [item for item in items if isinstance(item, PartBlock)]
    blocks.sort(key=lambda item: (item.part, item.number))
    ends = [item for item in items if not isinstance(item, PartBlock)]
    for end in sorted(ends):
        for warning in end.warnings:
            source.warnings.record(warning)
    partitions: list[Partition] = [functools.partial(_held_block, item.block) for item in blocks]
    return source.with_partitions(partitions, engine=Engine(), files=(), known_size=size)


def _held_block(block: Episodes, request: ReadRequest) -> Iterator[Episodes]:
    yield block


def _cached(
    recipe: Recipe, key: str | None, shows_progress: bool, begun: Iterator[Item] | None = None
) -> Source:
    """Prepares the source into the cache, and returns a source that reads those shards."""
    source = recipe.source
    _refuse_full_size_video(recipe)
    entry = cache.entry(key, source.description)
    writer = FolderWriter.in_cache(entry, key or key_of(entry.path))
    try:
        folder = write_shards(recipe, writer, shows_progress, begun)
    except cache.NoRoomError:
        # Remove the partial shards: a stream cannot use them, and checkpoints need the disk.
        with contextlib.suppress(OSError), writer.exclusively():
            writer.remove_all_but(set())
        raise
    for warning in folder.manifest.all_warnings:
        source.warnings.record(warning)
    shards = folder.manifest.shards
    partitions: list[Partition] = [functools.partial(_shard, folder, shard) for shard in shards]
    size = DataSize(sum(s.episodes for s in shards), sum(s.rows for s in shards), folder.nbytes)
    return source.with_partitions(
        partitions, engine=Engine(), files=(), key=key, prepared=(folder,), known_size=size
    )


def _refuse_full_size_video(recipe: Recipe) -> None:
    """Refuses to cache large video that is not resized, which grows about a hundredfold."""
    for name in recipe.videos:
        spec = recipe.source.schema.specs[name]
        is_shrunk = recipe.example.specs[name].nbytes < spec.nbytes
        if defaults.shrinking(name, spec) and not is_shrunk:
            raise cache.NoRoomError(
                f"The video of '{name}' does not fit in memory, and is not unpacked onto the disk "
                f"at its full size of {spec.shape[0]}x{spec.shape[1]}. Start the chain with Resize "
                "(--resize), or call prepare with connectors of your choice."
            )


def _shard(folder: PreparedFolder, shard: ShardInfo, request: ReadRequest) -> Iterator[Episodes]:
    yield folder.packed(shard, request.packing)
