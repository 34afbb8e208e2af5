"""Turns pieces into parts: units of work that each give whole episodes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import Block, FileSlice, ReadWarning, merge_small, row_type
from offline_rl.data.options import ReadOptions
from offline_rl.data.stitching.gathering import EPISODE, EpisodeGatherer, TaggedSlice
from offline_rl.data.stitching.linking import Linker, Links, RepeatedStepsError
from offline_rl.data.stitching.segments import SliceIndex, index_piece
from offline_rl.data.tables import roles
from offline_rl.execution.engines import Engine, Task

Partition = Callable[[ReadOptions], Iterator[Block]]

# Small tables are kept from the indexing pass, so that they are parsed once.
_KEPT_BYTES = 256 * 2**20
# Rows count as scattered once reading part by part would read the data this many times.
_MOST_REREADING = 3
_SHUFFLE_BUCKET_BYTES = 64 * 2**20


class _KeptBlocks:
    """A piece's reader that serves the blocks of its first reading, until they are released."""

    def __init__(self, read: Partition) -> None:
        self.read = read
        self.blocks: list[Block] | None = None

    def __call__(self, options: ReadOptions) -> Iterator[Block]:
        return self.read(options) if self.blocks is None else iter(self.blocks)

    def __reduce__(self) -> tuple[type, tuple[Partition]]:
        return _KeptBlocks, (self.read,)


@dataclasses.dataclass
class PartitionPlan:
    readers: list[Partition] = dataclasses.field(default_factory=list)
    warnings: list[ReadWarning] = dataclasses.field(default_factory=list)
    kept: list[_KeptBlocks] = dataclasses.field(default_factory=list)

    def release(self) -> None:
        for reader in self.kept:
            reader.blocks = None


def plan_partitions(
    pieces: Sequence[FileSlice], options: ReadOptions, engine: Engine
) -> PartitionPlan:
    result = PartitionPlan()
    tables = [piece for piece in pieces if not piece.whole_episodes]
    if tables:
        _plan_tables(tables, options, engine, result)
    result.readers += [functools.partial(_blocks, p.read) for p in pieces if p.whole_episodes]
    return result


def _blocks(read: Partition, options: ReadOptions) -> Iterator[Block]:
    return merge_small(skipping(read(options), options), options.block_bytes)


def _plan_tables(
    pieces: list[FileSlice], options: ReadOptions, engine: Engine, result: PartitionPlan
) -> None:
    result.kept = [_KeptBlocks(piece.read) for piece in pieces]
    pieces = [
        dataclasses.replace(p, read=read) for p, read in zip(pieces, result.kept, strict=True)
    ]
    room = _KEPT_BYTES if engine.in_process else 0

    def index(reader: _KeptBlocks, row_by_row: bool) -> Iterator[SliceIndex]:
        def keeping() -> Iterator[Block]:
            nonlocal room
            blocks: list[Block] = []
            for block in _blocks(reader, options):
                room -= (
                    cols.nbytes(block) if isinstance(block, dict) and reader.blocks is None else 0
                )
                blocks.append(block)
                if room <= 0:
                    blocks.clear()
                yield block
            reader.blocks = blocks if room > 0 else reader.blocks

        by_record = options.to_steps is None and options.episode_ids != "global"
        yield index_piece(keeping(), row_by_row, by_record)

    for row_by_row in (False, True):
        indices = list(engine.run([functools.partial(index, r, row_by_row) for r in result.kept]))
        runs = _all_runs(pieces, indices)
        result.warnings = [note for found in indices for note in found.notes]
        if not len(runs):
            return
        schema = _common_form(indices, result.warnings)
        per_file = options.episode_ids == "auto" and all(p.self_contained for p in pieces)
        labels = [found.label for found in indices]
        mode = "per_file" if per_file else options.episode_ids
        try:
            links = Linker(
                runs, labels, mode, "episode_id" in schema, "t" in schema, row_by_row
            ).link()
            break
        except RepeatedStepsError:
            continue
    result.warnings += links.notes
    unmarked = (
        not {"episode_id", "t"} & set(schema) and not (runs["ended"] | runs["has_next"]).any()
    )
    if unmarked and options.episode_ids == "auto" and pieces[0].format != "arrays":
        result.warnings.append(
            ReadWarning(
                f"{pieces[0].name}: no id, step index or end flag marks the episodes, so a file "
                "is read as one. If a column does, name it with --column episode_id=SOURCE or "
                "done=SOURCE."
            )
        )
    bounds = cols.offsets_of(np.array([len(found.runs) for found in indices]))
    tagged = [
        TaggedSlice(
            piece,
            cols.offsets_of(runs["length"][a:b]),
            links.episode[a:b],
            links.position[a:b],
            schema,
        )
        for piece, a, b in zip(pieces, bounds[:-1], bounds[1:], strict=True)
    ]
    everything = EpisodeGatherer(tagged, 0, links.lengths, links.first_step, links.ordered)
    nbytes = sum(found.nbytes for found in indices)
    buckets = -(-nbytes // _SHUFFLE_BUCKET_BYTES)
    result.readers = _local_parts(everything, runs, links)
    if not result.readers:
        result.readers = (
            [everything] if engine.in_process else _shuffled(everything, buckets, options, engine)
        )


def _shuffled(
    everything: EpisodeGatherer, buckets: int, options: ReadOptions, engine: Engine
) -> list[Partition]:
    """Sends each row to its episode's bucket."""
    rows_before = cols.offsets_of(everything.lengths)
    bucket_of = rows_before[:-1] * buckets // rows_before[-1]
    starts = np.append(np.flatnonzero(np.diff(bucket_of, prepend=-1)), len(bucket_of))
    scatter = [functools.partial(_scatter, p, starts, options) for p in everything.pieces]
    skeleton = dataclasses.replace(everything, pieces=())

    def gather(bucket: int, blocks: list[Columns]) -> Block:
        return skeleton.finish(cols.concat_all(blocks), starts[bucket], starts[bucket + 1])

    return [functools.partial(_fetch, task) for task in engine.group_by_key(scatter, gather)]


def _scatter(
    piece: TaggedSlice, starts: Array, options: ReadOptions
) -> Iterator[tuple[int, Columns]]:
    for steps in piece.read(options):
        bucket = np.asarray(np.searchsorted(starts, steps[EPISODE], "right")) - 1
        order = np.argsort(bucket, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(bucket[order])) + 1):
            if bucket[rows[0]] >= 0:
                yield int(bucket[rows[0]]), cols.take_all(steps, rows)


def _fetch(task: Task, options: ReadOptions) -> Iterator[Block]:
    return task()


def _all_runs(pieces: list[FileSlice], indices: list[SliceIndex]) -> Array:
    files = {name: number for number, name in enumerate(dict.fromkeys(p.name for p in pieces))}
    skips = 0
    for number, (piece, index) in enumerate(zip(pieces, indices, strict=True)):
        index.runs = index.runs.copy()
        index.runs["piece"], index.runs["file"] = number, files[piece.name]
        index.runs["skips"] += skips
        skips += sum(note.skipped for note in index.notes)
    return np.concatenate([index.runs for index in indices])


def _common_form(indices: list[SliceIndex], notes: list[ReadWarning]) -> Columns:
    forms = {place: schema for index in indices for place, schema in index.forms.items()}
    policies = sorted(set().union(*(index.policies for index in indices)))
    common = {}
    for name in dict.fromkeys(name for schema in forms.values() for name in schema):
        found = {
            place: row_type(schema[name]) if name in schema else "absent"
            for place, schema in forms.items()
        }
        first, *others = found
        odd = next((place for place in others if found[place] != found[first]), None)
        if odd is None:
            common[name] = cols.concat([schema[name] for schema in forms.values()])
            continue
        problem = f"column '{name}' is {found[odd]} at {odd}, but {found[first]} at {first}"
        if column_names.root(name) in set(roles.USUAL_NAMES) - {
            "action_prob",
            "action_logp",
            "discount",
        }:
            advice = (
                f"Choose one of {policies} with --policy (policy=)."
                if len(policies) > 1
                else "Repair the data, or read the files separately."
            )
            raise DataError(f"The data is not uniform: {problem}. {advice}")
        if column_names.root(name) not in ("info", "infos"):
            notes.append(ReadWarning(f"An extra column is left out: {problem}."))
    if len(policies) > 1:
        notes.append(
            ReadWarning(f"The data mixes the policies {policies}. --policy (policy=) chooses one.")
        )
    return common


def _local_parts(everything: EpisodeGatherer, runs: Array, links: Links) -> list[Partition]:
    """A part for the episodes that start in each piece, or nothing if the rows are scattered."""
    kept = links.episode >= 0
    home = np.full(len(links.lengths), len(everything.pieces))
    np.minimum.at(home, links.episode[kept], runs["piece"][kept])
    starts = np.flatnonzero(np.diff(home, prepend=-1))
    if len(starts) > len(everything.pieces):
        return []
    part_of_run = np.searchsorted(starts, links.episode[kept], "right") - 1
    needs = np.unique(part_of_run * len(everything.pieces) + runs["piece"][kept])
    part, piece = np.divmod(needs, len(everything.pieces))
    rows = np.array([tagged.offsets[-1] for tagged in everything.pieces])
    if rows[piece].sum() > _MOST_REREADING * rows.sum():
        return []
    pieces_of = np.split(piece, np.flatnonzero(np.diff(part)) + 1)
    return [
        EpisodeGatherer(
            [everything.pieces[p] for p in needed],
            int(a),
            links.lengths[a:b],
            links.first_step[a:b],
            links.ordered,
        )
        for needed, a, b in zip(pieces_of, starts, [*starts[1:], len(home)], strict=True)
    ]
