"""The first pass over step tables: it settles the reading, and finds the episodes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import Block, BlockReader, FileSlice, ReadWarning, merge_small, row_type
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import NUMBER, Reading
from offline_rl.data.stitching import revision as revising
from offline_rl.data.stitching.evidence import Evidence
from offline_rl.data.stitching.keeping import BlockKeeper, KeptBlocks
from offline_rl.data.stitching.revision import Revision
from offline_rl.data.stitching.segments import Indexer, SliceIndex, require_room
from offline_rl.data.tables import kinds, roles
from offline_rl.execution.engines import Engine

_MARKS = (*roles.FLAGS, "discount", "episode_start")
# Roles that only some of the data may have.
_OPTIONAL = ("action_prob", "action_logp", "discount")


@dataclasses.dataclass
class TableReader:
    """Reads a slice as the first pass settled, or serves the blocks that it kept."""

    read: BlockReader
    revision: Revision
    kept: KeptBlocks | None = None

    def __call__(self, options: ReadOptions) -> Iterator[Block]:
        if self.kept is not None:
            return iter(self.kept)
        blocks = skipping(self.read(self.revision.applied(options)), options)
        return merge_small(blocks, options.block_bytes)

    def __reduce__(self) -> tuple[Callable[..., "TableReader"], tuple[Any, ...]]:
        """Blocks that are kept in memory are not sent along."""
        is_on_disk = self.kept is not None and not self.kept.in_memory
        return TableReader, (self.read, self.revision, self.kept if is_on_disk else None)


@dataclasses.dataclass
class TableIndex:
    readers: list[TableReader]
    indices: list[SliceIndex]
    evidence: Evidence
    reading: Reading
    # The columns that all the data has, with no rows, in the types that hold every block's values.
    schema: Columns


def index_tables(
    slices: Sequence[FileSlice],
    options: ReadOptions,
    engine: Engine,
    keeper: BlockKeeper,
    row_by_row: bool,
) -> TableIndex:
    """Reads everything, and again where the whole shows that a block guessed wrong."""
    by_record = options.to_steps is None and options.episode_ids != "global"
    # RLlib cuts its batches anywhere.
    indexer = Indexer(row_by_row, by_record and slices[0].format != "rllib-json", options.budget)
    revision = Revision.of(options)
    warnings: list[ReadWarning] = []
    while True:
        readers = [TableReader(each.read, revision) for each in slices]
        indices = _index_all(indexer, readers, options.replace(is_indexing=True), engine, keeper)
        warnings += revising.roleless_warnings(indices)
        revision, some_block_differs = revising.agree(revision, indices)
        if indexer.by_record and any(index.ends_inside_a_record for index in indices):
            indexer = dataclasses.replace(indexer, by_record=False)
            continue
        if some_block_differs:
            continue
        index = _joined(slices, readers, indices, revision, options)
        known = len(index.evidence.warnings)
        by_clock = revising.ordered_by_clock(revision, index.reading, index.evidence)
        if by_clock is None:
            break
        warnings += index.evidence.warnings[known:]
        revision = by_clock
    for reader in readers:
        reader.revision = revision
    index.evidence.warnings += warnings
    if len(index.evidence.segments):
        revising.check_chosen_kinds(options, index.reading)
    return index


def _index_all(
    indexer: Indexer,
    readers: list[TableReader],
    options: ReadOptions,
    engine: Engine,
    keeper: BlockKeeper,
) -> list[SliceIndex]:
    """Gives each reader its blocks too, where the keeper has room for them."""
    keeper.clear()
    sends_blocks = keeper.has_room
    tasks = [functools.partial(_index, indexer, each, options, sends_blocks) for each in readers]
    indices: list[SliceIndex] = []
    segments = 0
    stretches = 0
    for item in engine.run(tasks):
        if isinstance(item, SliceIndex):
            readers[len(indices)].kept = keeper.finish_slice()
            indices.append(item)
            segments += len(item.segments)
            stretches += len(item.stretches)
            require_room(segments, stretches, options.budget)
        else:
            keeper.add(item)
    return indices


def _index(
    indexer: Indexer, reader: TableReader, options: ReadOptions, sends_blocks: bool
) -> Iterator[Columns | SliceIndex]:
    """The slice's blocks of steps if they are asked for, and then its index."""
    for item in indexer.index(reader(options)):
        if sends_blocks or isinstance(item, SliceIndex):
            yield item


def _joined(
    slices: Sequence[FileSlice],
    readers: list[TableReader],
    indices: list[SliceIndex],
    revision: Revision,
    options: ReadOptions,
) -> TableIndex:
    warnings = [warning for index in indices for warning in index.warnings]
    lookalikes: dict[str, ReadWarning] = {}
    # In reverse, so that each column's first warning is the one that stays.
    for index in reversed(indices):
        lookalikes |= index.lookalikes
    warnings += lookalikes.values()
    schema, left_out = _common_schema(indices, warnings)
    reading = Reading.merge(reading for index in indices for reading in index.readings)
    found_kinds = {name: revision.kinds.get(name, kind) for name, kind in reading.kinds.items()}
    reading = dataclasses.replace(
        reading,
        kinds={name: kind for name, kind in found_kinds.items() if kinds.is_decided(kind)},
        left_out={**reading.left_out, **left_out},
    )
    is_per_file = options.episode_ids == "auto" and all(each.self_contained for each in slices)
    t_source = reading.roles.get("t", ("t",))[0]
    evidence = Evidence(
        segments=_all_segments(slices, indices),
        labels=[label for index in indices for label in index.labels],
        has_ids="episode_id" in schema,
        has_t="t" in schema,
        id_scope="per_file" if is_per_file else options.episode_ids,
        t_source=t_source,
        t_kind=reading.kinds.get(t_source, NUMBER),
        flag_sources=[name for role in _MARKS for name in reading.roles.get(role, ())],
        warnings=warnings,
    )
    return TableIndex(readers, indices, evidence, reading, schema)


def _all_segments(slices: Sequence[FileSlice], indices: list[SliceIndex]) -> Array:
    """The segments of all slices in one array, with per-slice numbers made global."""
    segments = np.concatenate([index.segments for index in indices])
    bounds = cols.offsets_of(np.array([len(index.segments) for index in indices]))
    file_numbers: dict[str, int] = {}
    skips = 0
    labels = 0
    ids = 0
    for number, (file_slice, index) in enumerate(zip(slices, indices, strict=True)):
        own = segments[bounds[number] : bounds[number + 1]]
        own["slice"] = number
        own["file"] = file_numbers.setdefault(file_slice.name, len(file_numbers))
        own["skips"] += skips
        own["label"] += labels
        own["id"] += ids
        skips += sum(warning.skipped for warning in index.warnings)
        labels += len(index.labels)
        ids += sum(map(len, index.ids))
        index.segments = own
    if ids:
        # If some ids are text, this makes the others text too.
        all_ids = np.concatenate([block_ids for index in indices for block_ids in index.ids])
        _, ranks = np.unique(all_ids, return_inverse=True)
        segments["id"] = ranks.take(segments["id"], mode="clip")
    return segments


def _common_schema(
    indices: list[SliceIndex], warnings: list[ReadWarning]
) -> tuple[Columns, dict[str, str]]:
    """The columns that all blocks have alike, and why each other extra column is left out."""
    schemas = {place: schema for index in indices for place, schema in index.schemas.items()}
    policies = sorted(set().union(*(index.policies for index in indices)))
    common = {}
    left_out = {}
    for name in dict.fromkeys(name for schema in schemas.values() for name in schema):
        problem = _difference(name, schemas)
        if problem is None:
            common[name] = cols.concat([schema[name] for schema in schemas.values()])
        elif roles.has_role(name) and name not in _OPTIONAL:
            advice = "Repair the data, or read the files separately."
            if len(policies) > 1:
                advice = f"Choose one of {policies} with --policy (policy=)."
            raise DataError(f"The data is not uniform: {problem}. {advice}")
        else:
            left_out[name] = "it is not alike in all the data"
            if column_names.root(name) not in ("info", "infos"):
                warnings.append(ReadWarning(f"An extra column is left out: {problem}."))
    if len(policies) > 1:
        mixed = f"The data mixes the policies {policies}. --policy (policy=) chooses one."
        warnings.append(ReadWarning(mixed))
    return common, left_out


def _difference(name: str, schemas: dict[str, Columns]) -> str | None:
    types = {
        place: row_type(schema[name]) if name in schema else "absent"
        for place, schema in schemas.items()
    }
    first, *others = types
    for place in others:
        if types[place] != types[first]:
            return f"column '{name}' is {types[place]} at {place}, but {types[first]} at {first}"
    return None
