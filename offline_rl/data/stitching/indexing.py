"""The first pass over step tables. It settles each column's type, and indexes the rows."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names, memory
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import (
    IS_FINAL,
    Block,
    BlockReader,
    FileSlice,
    ReadWarning,
    merge_small,
    row_type,
)
from offline_rl.data.options import ReadOptions
from offline_rl.data.questions import as_flags
from offline_rl.data.reading import Reading
from offline_rl.data.stitching import segments as segmenting
from offline_rl.data.stitching.keeping import BlockKeeper, KeptBlocks
from offline_rl.data.stitching.segments import STRETCH, Tally
from offline_rl.data.tables import hints, kinds, roles
from offline_rl.execution.engines import Engine

# Roles that only some of the data may have.
_OPTIONAL = ("action_prob", "action_logp", "discount")
# The index is held as it was read and as it is sorted, beside the arrays that link it.
_INDEX_COPIES = 2.5


@dataclasses.dataclass
class TableReader:
    """Reads a slice, or serves the blocks that the first pass kept."""

    read: BlockReader
    kept: KeptBlocks | None = None
    # The columns that the first pass left on the disk.
    unread: frozenset[str] = frozenset()

    def __call__(self, options: ReadOptions) -> Iterator[Block]:
        if self.kept is not None and not any(map(options.wants, self.unread)):
            return iter(self.kept)
        return merge_small(skipping(self.read(options), options), options.block_bytes)

    def __reduce__(self) -> tuple[Callable[..., "TableReader"], tuple[Any, ...]]:
        """Blocks that are kept in memory are not sent along."""
        is_on_disk = self.kept is not None and not self.kept.in_memory
        return TableReader, (self.read, self.kept if is_on_disk else None, self.unread)


@dataclasses.dataclass
class SliceIndex:
    """What the first pass learns of one slice."""

    # One entry for each block.
    segments: list[Columns] = dataclasses.field(default_factory=list)
    stretches: list[Array] = dataclasses.field(default_factory=list)
    # Where rows were read, such as `a.json, line`. A segment's `label` is an index into these.
    labels: list[str] = dataclasses.field(default_factory=list)
    # Each distinct set of columns, with no rows, by the place where it first appears.
    schemas: dict[str, Columns] = dataclasses.field(default_factory=dict)
    readings: list[Reading] = dataclasses.field(default_factory=list)
    warnings: list[ReadWarning] = dataclasses.field(default_factory=list)
    tally: Tally = dataclasses.field(default_factory=Tally)
    policies: set[str] = dataclasses.field(default_factory=set)
    # Whether an end flag is set inside a record. Then records are chunks of a log, not episodes.
    ends_inside_a_record: bool = False
    segment_count: int = 0
    # The sizes in memory of the steps, and of their index.
    nbytes: int = 0
    index_bytes: int = 0


@dataclasses.dataclass
class TableIndex:
    """The segments of all slices, and what was found of the columns."""

    slices: Sequence[FileSlice]
    readers: list[TableReader]
    parts: list[SliceIndex]
    # With the kinds and roles that all blocks agree on.
    options: ReadOptions
    reading: Reading
    # The columns that all the data has, with no rows, in the types that hold every block's values.
    schema: Columns
    # One row a segment, in the order of the files. It has the columns of `segments.cut`, and also
    # `file`, `number` (its position when indexed) and `skips` (the bad records skipped before it).
    # Its `id` is an index into `ids`.
    segments: Columns
    # The distinct episode ids, sorted.
    ids: Array
    labels: list[str]
    tally: Tally
    has_spilled: bool

    @property
    def has_ids(self) -> bool:
        return "episode_id" in self.schema

    @property
    def has_t(self) -> bool:
        return "t" in self.schema

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def source(self, *roles: str) -> str:
        """The source columns of the first of these roles that the data has, as `A,B`."""
        found = (self.reading.roles[role] for role in roles if role in self.reading.roles)
        return ",".join(next(found, ()))

    def place(self, segments: Columns, where: Array | None = None) -> str:
        """Where the first of the segments that `where` marks was read."""
        number = 0 if where is None else int(where.argmax())
        return f"{self.labels[segments['label'][number]]} {segments['row'][number]}"


def index_tables(
    slices: Sequence[FileSlice],
    options: ReadOptions,
    engine: Engine,
    keeper: BlockKeeper,
    most_bytes: float = math.inf,
) -> TableIndex:
    """Reads the slices, or `most_bytes` of each. Reads them again if their blocks disagree."""
    keeper.clear()
    readers = [TableReader(each.read) for each in slices]
    index_one = functools.partial(_index, options.replace(is_indexing=True), most_bytes)
    tasks = [functools.partial(index_one, each, keeper.has_room) for each in readers]
    parts: list[SliceIndex] = []
    index_bytes = 0
    for item in engine.run(tasks):
        if isinstance(item, SliceIndex):
            readers[len(parts)].kept = keeper.finish_slice()
            parts.append(item)
            index_bytes += item.index_bytes
            _require_room(index_bytes, options)
        else:
            keeper.add(item)
    options, some_block_differs = _agreed(options, parts)
    if some_block_differs:
        del readers, tasks, parts
        return index_tables(slices, options, engine, keeper, most_bytes)

    schema, left_out = _common_schema(parts)
    reading = Reading.merge(reading for part in parts for reading in part.readings)
    found_kinds = {name: options.kinds.get(name, kind) for name, kind in reading.kinds.items()}
    reading = dataclasses.replace(
        reading,
        kinds={name: kind for name, kind in found_kinds.items() if kinds.is_decided(kind)},
        left_out={**reading.left_out, **left_out},
    )
    tally = Tally()
    for reader, part in zip(readers, parts, strict=True):
        reader.unread = reading.unread
        tally.add(part.tally)
    labels = [label for part in parts for label in part.labels]
    segments, ids = _all_segments(slices, parts, options.newest_first)
    return TableIndex(
        slices,
        readers,
        parts,
        options,
        reading,
        schema,
        segments,
        ids,
        labels,
        tally,
        keeper.has_spilled,
    )


def _require_room(index_bytes: int, options: ReadOptions) -> None:
    what = "An index of so many short episodes, or of rows in no order,"
    memory.require(_INDEX_COPIES * index_bytes, options.budget, what)


def _index(
    options: ReadOptions, most_bytes: float, reader: TableReader, sends_blocks: bool
) -> Iterator[Columns | SliceIndex]:
    """The slice's blocks of steps if they are asked for, and then its index."""
    part = SliceIndex()
    seen_types = []
    for block in reader(options):
        # Every block of a file may give the same warning, and the same reading.
        if isinstance(block, ReadWarning) and block not in part.warnings[-8:]:
            part.warnings.append(block)
        elif isinstance(block, Reading) and block not in part.readings[-8:]:
            part.readings.append(block)
        elif isinstance(block, dict):
            steps = {name: column for name, column in block.items() if not hints.is_hint(name)}
            types = {name: (row_type(c), getattr(c, "dtype", None)) for name, c in steps.items()}
            if types not in seen_types and not steps[IS_FINAL].all():
                seen_types.append(types)
                part.schemas[cols.origin_of(steps, 0)] = cols.take_all(steps, np.empty(0, int))
            _add_block(part, block, options)
            if sends_blocks:
                yield steps
            if part.nbytes > most_bytes:
                break
    yield part


def _add_block(part: SliceIndex, steps: Columns, options: ReadOptions) -> None:
    by_record = not (options.records_are_chunks or steps.keys() & {"episode_id", "t"})
    if by_record:
        is_ended = steps["terminated"] | steps["truncated"]
        part.ends_inside_a_record |= bool((is_ended & segmenting.in_same_record(steps)).any())
    segments, stretches, tally = segmenting.cut(steps, options, by_record)
    skips = sum(warning.skipped for warning in part.warnings)
    segments["skips"] = np.full(len(segments["row"]), skips, np.int32)
    segments["label"] += len(part.labels)
    stretches["segment"] += part.segment_count
    part.segments.append(segments)
    part.stretches.append(stretches)
    part.segment_count += len(segments["row"])
    part.labels += steps[column_names.FILE].dictionary.to_pylist()
    part.tally.add(tally)
    part.tally.rows.update(_unlike_the_action(steps, part.readings))
    part.nbytes += cols.nbytes(steps)
    part.index_bytes += cols.nbytes(segments) + stretches.nbytes
    if "policy" in steps:
        part.policies.update(np.unique(steps["policy"]).astype(str).tolist())
    _require_room(part.index_bytes, options)


def _unlike_the_action(steps: Columns, readings: Sequence[Reading]) -> dict[tuple[str, str], int]:
    """For each observation column named after the action: the rows in which the two differ.

    A count of 0 suggests that the action has leaked into the observation.
    """
    found = Reading.merge(readings[-2:]).roles
    if "action" not in found or "action" not in steps:
        return {}
    names = ("action", roles.plain(found["action"][0]))
    counts = {}
    for ours in set(column_names.under("obs", found)) & steps.keys():
        is_vector = len(found[ours]) > 1 and steps[ours].shape[1] == len(found[ours])
        for position, source in enumerate(found[ours]):
            words = f"_{roles.plain(source).replace('.', '_')}_"
            if any(f"_{name}_" in words for name in names):
                column = steps[ours][:, position] if is_vector else steps[ours]
                differs = cols.fingerprint(column) != cols.fingerprint(steps["action"])
                counts["unlike the action", source] = int((differs & ~steps[IS_FINAL]).sum())
    return counts


def _agreed(options: ReadOptions, parts: Sequence[SliceIndex]) -> tuple[ReadOptions, bool]:
    """Options that make every block read alike, and whether some block was read otherwise."""
    # For each column, each kind that it was found to have, and where first.
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    roleless = set(options.roleless)
    with_role = set()
    for part in parts:
        for reading in part.readings:
            roleless.update(reading.roleless)
            sources = {name.removeprefix("-") for each in reading.roles.values() for name in each}
            with_role |= sources
            for source in sources & reading.kinds.keys():
                place = part.labels[0].partition(", ")[0] if part.labels else "a file"
                found[source].setdefault(reading.kinds[source], place)
    are_chunks = any(part.ends_inside_a_record for part in parts)
    agreed = options.replace(
        kinds={**options.kinds, **{name: _agreed_kind(name, found[name]) for name in found}},
        roleless=frozenset(roleless),
        records_are_chunks=options.records_are_chunks or are_chunks,
    )
    kinds_differ = any(len(places) > 1 for places in found.values())
    return agreed, kinds_differ or bool(roleless & with_role) or are_chunks


def _agreed_kind(source: str, places: dict[str, str]) -> str:
    kind = kinds.agreed(places)
    if kind is None:
        seen = " and as ".join(f"{kind} in {place}" for kind, place in places.items())
        flags = [as_flags({"kinds": {source: kind}}) for kind in places if kinds.is_decided(kind)]
        raise DataError(
            f"The column '{source}' reads as {seen}. Say which it is, with {' or '.join(flags)} "
            "(kinds=)."
        )
    return kind


def _all_segments(
    slices: Sequence[FileSlice], parts: Sequence[SliceIndex], newest_first: bool
) -> tuple[Columns, Array]:
    """Takes the segments out of the parts, and numbers their labels, files and ids across all."""
    file_numbers: dict[str, int] = {}
    blocks: list[Columns] = []
    skips = labels = count = 0
    for file_slice, part in zip(slices, parts, strict=True):
        names = [(file_slice.file_of(label) or file_slice).name for label in part.labels]
        files = np.array([file_numbers.setdefault(n, len(file_numbers)) for n in names], np.int32)
        for block in part.segments:
            block["file"] = files[block["label"]]
            block["number"] = np.arange(count, count := count + len(block["row"]), dtype=np.int32)
            block["label"] += labels
            block["skips"] += skips
        blocks += part.segments
        part.segments = []
        skips += sum(warning.skipped for warning in part.warnings)
        labels += len(part.labels)
    if not blocks:
        return {}, np.empty(0)
    shared = [name for name in blocks[0] if all(name in block for block in blocks)]
    # If some ids are text, this makes the others text too.
    in_order = blocks[::-1] if newest_first else blocks
    segments = {name: np.concatenate([block.pop(name) for block in in_order]) for name in shared}
    ids, ranks = np.unique(segments.get("id", np.zeros(count, bool)), return_inverse=True)
    segments["id"] = ranks.astype(np.int32)
    if newest_first:
        segments = cols.take_all(segments, np.argsort(segments["file"], kind="stable"))
    return segments, ids


def all_stretches(part: SliceIndex) -> Array:
    return np.concatenate([np.empty(0, STRETCH), *part.stretches])


def _common_schema(parts: Iterable[SliceIndex]) -> tuple[Columns, dict[str, str]]:
    """The columns that all blocks have alike, and why each other extra column is left out."""
    schemas = {place: schema for part in parts for place, schema in part.schemas.items()}
    policies = sorted(set().union(*(part.policies for part in parts)))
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
            raise DataError(f"The data is not uniform: column '{name}' {problem}. {advice}")
        else:
            left_out[name] = f"it {problem}"
    return common, left_out


def _difference(name: str, schemas: dict[str, Columns]) -> str | None:
    types = {
        place: row_type(schema[name]) if name in schema else "absent"
        for place, schema in schemas.items()
    }
    first, *others = types
    for place in others:
        if types[place] != types[first]:
            return f"is {types[place]} at {place}, but {types[first]} at {first}"
    return None
