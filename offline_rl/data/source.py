"""A source of episodes: parts, and the engine that reads them. `Dataset` is its public face."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, warn
from offline_rl.core.specs import Array, Spaces, Spec
from offline_rl.data.blocks import (
    BadRecordError,
    FileSlice,
    ReadOptions,
    ReadWarning,
    skip_or_raise,
)
from offline_rl.data.layouts import atari
from offline_rl.data.stitching import partitions
from offline_rl.execution.engines import Engine

CORE = ("obs", "action", "reward")


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """What a job needs from reading. The fields are those of `ReadOptions`."""

    wanted: frozenset[str] | None = None
    block_bytes: int = ReadOptions.block_bytes


Partition = Callable[[ReadRequest], Iterator[Episodes | ReadWarning]]


@dataclasses.dataclass(frozen=True)
class Schema:
    """What all of a source's episodes have in common."""

    specs: Mapping[str, Spec]
    history: int = 0
    ordered: bool = True

    @staticmethod
    def of(episodes: Episodes) -> "Schema":
        return Schema(episodes.specs, episodes.history, episodes.ordered)

    def check(self, block: Episodes, request: ReadRequest) -> None:
        def refuse(problem: str) -> DataError:
            return DataError(
                f"{block.place('action', 0)}: {problem}, as in the first episode. "
                "Read unlike data separately."
            )

        if (block.history, block.ordered) != (self.history, self.ordered):
            raise refuse("expected " + ("whole episodes" if self.ordered else "single transitions"))
        for name in {*self.specs, *block.specs}:
            if request.wanted is not None and column_names.root(name) not in request.wanted:
                continue
            ours, theirs = self.specs.get(name), block.specs.get(name)
            if ours is None or theirs is None:
                fits = column_names.root(name) not in CORE
            else:
                fits = (ours.shape, ours.encoding) == (theirs.shape, theirs.encoding)
                fits = fits and (ours.is_float or np.can_cast(theirs.dtype, ours.dtype))
            if not fits and (column_names.root(name) in CORE or (ours and theirs)):
                raise refuse(
                    f"'{name}' is {theirs or 'absent'}; expected {ours or 'it to be absent'}"
                )


@dataclasses.dataclass(eq=False)
class Source:
    # Called once, on first use, since it may read an index of all the data.
    make_parts: Callable[[Engine], tuple[list[Partition], list[ReadWarning]]]
    engine: Engine
    description: str
    format: str
    # As stored.
    size: int
    spaces: Spaces = dataclasses.field(default_factory=dict)
    # Frees what was kept to make a second reading faster.
    release: Callable[[], None] = lambda: None
    notes: dict[str, ReadWarning] = dataclasses.field(default_factory=dict)
    # Whether the user left the engine to us.
    automatic: bool = False
    # What `read` opens it again with, where that can be saved.
    arguments: dict[str, Any] | None = None

    @functools.cached_property
    def parts(self) -> list[Partition]:
        parts, notes = self.make_parts(self.engine)
        for note in notes:
            self.record(note)
        return parts

    @functools.cached_property
    def sample(self) -> Episodes:
        """The first few episodes."""
        for part in self.parts:
            for block in part(ReadRequest(block_bytes=2**18)):
                if isinstance(block, Episodes):
                    return block
                self.record(block)
        skipped = f" {self.skipped} bad records were skipped." if self.skipped else ""
        raise DataError(
            f"{self.description} holds no steps.{skipped} Check the path, and --policy if given."
        )

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema.of(self.sample)

    @property
    def skipped(self) -> int:
        return sum(note.skipped for note in self.notes.values())

    def record(self, note: ReadWarning) -> None:
        if note.message not in self.notes:
            self.notes[note.message] = note
            if not note.skipped:
                warn(note.message)

    def map(
        self,
        function: Callable[[Episodes], Any] | None = None,
        request: ReadRequest = ReadRequest(),
    ) -> Iterator[Any]:
        """`function` of each block, in order. It runs where the block is read."""
        return (result for _, result in self.map_by_part(function, request))

    def map_by_part(
        self, function: Callable[[Episodes], Any] | None, request: ReadRequest
    ) -> Iterator[tuple[int, Any]]:
        tasks = [
            functools.partial(numbered, number, part, request, self.schema)
            for number, part in enumerate(self.parts)
        ]
        then = functools.partial(_apply, function) if function else None
        for number, result in self.engine.run(tasks, then):
            if isinstance(result, ReadWarning):
                self.record(result)
            else:
                yield number, result
        self.tell_skipped()

    def tell_skipped(self) -> None:
        if self.skipped > self._skips_told:
            self._skips_told = self.skipped
            first = next(note.message for note in self.notes.values() if note.skipped)
            warn(f"Skipped {self.skipped} bad records. The first: {first}.")

    _skips_told = 0

    def select(self, masks: Sequence[Array], what: str) -> "Source":
        """The episodes that each part's mask marks."""
        parts: list[Partition] = [
            functools.partial(_selected, part, mask)
            for part, mask in zip(self.parts, masks, strict=True)
            if mask.any()
        ]
        share = np.concatenate(masks).mean()
        return dataclasses.replace(
            self,
            make_parts=lambda engine: (parts, []),
            description=f"{what} of {self.description}",
            size=int(self.size * share),
            arguments=None,
        )


def numbered(
    number: int, part: Partition, request: ReadRequest, schema: Schema
) -> Iterator[tuple[int, Episodes | ReadWarning]]:
    """A part's blocks, each checked against the rest of the data."""
    for block in part(request):
        if isinstance(block, Episodes):
            schema.check(block, request)
        yield number, block


def _apply(function: Callable[[Episodes], Any], item: tuple[int, Any]) -> tuple[int, Any]:
    return item if isinstance(item[1], ReadWarning) else (item[0], function(item[1]))


def _selected(
    part: Partition, mask: Array, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    done = 0
    for block in part(request):
        if isinstance(block, ReadWarning):
            yield block
        elif (chosen := mask[done : (done := done + len(block))]).any():
            yield block.select(np.flatnonzero(chosen))


def from_pieces(
    pieces: Sequence[FileSlice], options: ReadOptions, engine: Engine, description: str
) -> Source:
    plans: list[partitions.PartitionPlan] = []

    def make_parts(engine: Engine) -> tuple[list[Partition], list[ReadWarning]]:
        plans.append(partitions.plan(pieces, options, engine))
        parts: list[Partition] = [
            functools.partial(_finished, part, options) for part in plans[-1].parts
        ]
        return parts, plans[-1].notes

    def release() -> None:
        for plan in plans:
            plan.release()

    formats = "+".join(dict.fromkeys(piece.format for piece in pieces if piece.format))
    spaces = next((piece.spaces for piece in pieces if piece.spaces), {})
    size = sum(piece.size for piece in pieces)
    return Source(make_parts, engine, description, formats, size, spaces, release)


def _finished(
    part: partitions.Partition, options: ReadOptions, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    """Applies the options that hold for every format."""
    options = dataclasses.replace(options, wanted=request.wanted, block_bytes=request.block_bytes)
    # Which episodes are bad must not depend on the columns that a job happens to use.
    for block in part(dataclasses.replace(options, wanted=None) if options.skip_bad else options):
        if isinstance(block, ReadWarning):
            yield block
            continue
        assert isinstance(block, Episodes)
        if not block.lengths.all():
            yield ReadWarning("Records that hold no step, only an observation, are left out.")
            block = block.select(np.flatnonzero(block.lengths))
        if options.skip_bad and len(block):
            faults = _faults(block)
            yield from (skip_or_raise(BadRecordError(f), options) for f in faults.values())
            block = block.select(np.setdiff1d(np.arange(len(block)), list(faults)))
        if not len(block):
            continue
        kept = {
            n: c
            for n, c in block.columns.items()
            if column_names.root(n) in CORE or n[0] == "@" or options.wants(n)
        }
        block = block.replace(columns=kept)
        if options.shift_rewards:
            if not block.ordered:
                raise DataError(
                    f"{block.place('action', 0)}: single transitions have no next step to move a "
                    "reward to. Leave out --shift-rewards."
                )
            block = atari.shift_rewards(block)
        if options.time_limit is not None:
            at_limit = block.first_step + block.lengths == options.time_limit
            at_limit &= block.ordered
            block = block.replace(
                terminated=block.terminated & ~at_limit, truncated=block.truncated | at_limit
            )
        yield block


def _faults(block: Episodes) -> dict[int, str]:
    """By episode: its first broken image, or value that is not finite."""
    faults: dict[int, str] = {}
    for name, column in block.columns.items():
        if name.startswith("@"):
            continue
        if not isinstance(column, np.ndarray):
            for index in range(len(block)):
                try:
                    block.select(slice(index, index + 1)).decoded(name)
                except DataError as error:
                    faults.setdefault(index, str(error).partition(". Repair")[0])
        elif column_names.root(name) in CORE:
            rows = np.flatnonzero(cols.not_finite(column))
            episodes, first = np.unique(
                np.searchsorted(block.offsets_for(name), rows, "right") - 1, return_index=True
            )
            for index, row in zip(episodes, rows[first], strict=True):
                faults.setdefault(int(index), f"{block.place(name, row)}: '{name}' is not finite")
    return faults
