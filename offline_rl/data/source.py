"""`Source`: partitions of episodes, and the engine that reads them. Users get a `Dataset`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.memory import Budget, block_bytes, budget_bytes
from offline_rl.core.specs import Array, Spaces
from offline_rl.data.bad_records import WarningLog
from offline_rl.data.blocks import BlockReader, FileSlice, ReadWarning
from offline_rl.data.episode_options import apply_options
from offline_rl.data.options import Packing, ReadOptions
from offline_rl.data.prepared.folder import PreparedFolder, as_one
from offline_rl.data.prepared.manifest import key_of
from offline_rl.data.questions import Doubt, stop_at_first
from offline_rl.data.reading import PICTURE, Reading, check_same_order
from offline_rl.data.schema import CORE_COLUMNS, Schema
from offline_rl.data.stats import DataSize
from offline_rl.data.stitching.partitions import plan_partitions
from offline_rl.data.storage import files
from offline_rl.data.storage.files import File
from offline_rl.execution.engines import Engine

_SAMPLE_BYTES = 2**18
_EXAMPLE_STEPS = 8


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """What one pass needs from reading. The fields are those of `ReadOptions`."""

    wanted: frozenset[str] | None = None
    block_bytes: int = ReadOptions.block_bytes
    budget: int | None = None
    packing: Packing | None = None


# A unit of reading that gives whole episodes, and can run in any process.
Partition = Callable[[ReadRequest], Iterator[Episodes | ReadWarning]]


class Contents(NamedTuple):
    """What is known of a dataset once it is indexed."""

    partitions: list[Partition]
    # How much of the data each partition stands for: its episodes where indexing has counted them,
    # and otherwise 1, for a slice of whole episodes. A prepared folder saves these, to check that
    # its parts cover the data with no gap or overlap.
    extents: list[int]
    warnings: Sequence[ReadWarning] = ()
    # Frees what was kept to make a second reading faster.
    release: Callable[[], None] = lambda: None
    reading: Reading = Reading()
    # Whether the partitions use files that only this node has.
    reads_here: bool = False
    # The number of episodes in each partition, where known without reading it. Empty if none is.
    counts: Sequence[int | None] = ()

    @staticmethod
    def of_slices(
        slices: Sequence[FileSlice], options: ReadOptions, engine: Engine, budget: Budget
    ) -> "Contents":
        plan = plan_partitions(slices, options, engine, budget)
        partitions: list[Partition] = [
            functools.partial(_read_partition, reader, own)
            for reader, own in zip(plan.readers, plan.options, strict=True)
        ]
        return Contents(
            partitions,
            plan.extents,
            plan.warnings,
            plan.release,
            plan.reading,
            plan.reads_here,
            plan.counts,
        )


@dataclasses.dataclass(eq=False)
class Source:
    """A dataset's partitions and metadata. Nothing is read until the partitions are asked for."""

    # Called once, since it may read all the data.
    index: Callable[[Budget], Contents]
    engine: Engine
    description: str
    format: str
    # In bytes, as stored.
    size: int
    spaces: Spaces = dataclasses.field(default_factory=dict)
    warnings: WarningLog = dataclasses.field(default_factory=WarningLog)
    # What a model gets in the place of an observation's missing values. None refuses them.
    fill: str | None = None
    # The options that it was read with.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The keywords with which `read` opens it again. None if it did not come straight from files.
    arguments: dict[str, Any] | None = None
    files: Sequence[File] = ()
    # The cache key, from the files and options. None if the data also depends on something else.
    key: str | None = None
    is_in_memory: bool = False
    # For a mixture: each part's share of the samples.
    shares: tuple[float, ...] = ()
    # The folders, if all of the data is prepared shards with one schema.
    prepared: tuple[PreparedFolder, ...] = ()
    # Set where they are known without reading the data, for example from the cache.
    known_example: Episodes | None = None
    known_reading: Reading | None = None
    known_size: DataSize | None = None
    # The `baked` stages of every block, for prepared data that keeps the schema of its source.
    baked: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # See `limit_to`.
    budget: Budget = dataclasses.field(default_factory=lambda: Budget(budget_bytes(None)))
    _sizes: dict[frozenset[str], DataSize] = dataclasses.field(default_factory=dict, init=False)

    @staticmethod
    def of_slices(
        slices: Sequence[FileSlice], options: ReadOptions, engine: Engine, description: str
    ) -> "Source":
        return Source(
            functools.partial(Contents.of_slices, slices, options, engine),
            engine,
            description,
            format="+".join(dict.fromkeys(each.format for each in slices if each.format)),
            size=sum(each.size for each in slices),
            spaces=next((each.spaces for each in slices if each.spaces), {}),
            fill=options.fill,
        )

    @functools.cached_property
    def _contents(self) -> Contents:
        contents = self.index(self.budget)
        for warning in contents.warnings:
            self.warnings.record(warning)
        return contents

    def contents_within(self, budget: Budget) -> Contents:
        self.budget = budget
        return self._contents

    @property
    def partitions(self) -> list[Partition]:
        return self._contents.partitions

    @property
    def known_counts(self) -> list[int | None]:
        """The number of episodes in each partition, or None where it has to be read to tell."""
        return list(self._contents.counts) or [None] * len(self.partitions)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where each partition starts and stops in the data, in the units of `Contents.extents`."""
        return list(itertools.pairwise(itertools.accumulate(self._contents.extents, initial=0)))

    @property
    def reading(self) -> Reading:
        return self.known_reading or self._contents.reading

    @property
    def content_key(self) -> str | None:
        """The cache key, or None if the tables name picture files, which the key does not cover."""
        names_pictures = PICTURE in self.reading.kinds.values() and not self.prepared
        return None if names_pictures else self.key

    def stop_if_in_doubt(self, doubts: Collection[Doubt]) -> None:
        """Raises a `DataError` if the data has an open question with one of these doubts."""
        stop_at_first(self.reading.questions, doubts)

    @property
    def index_warnings(self) -> Sequence[ReadWarning]:
        return self._contents.warnings

    @property
    def kinds(self) -> Mapping[str, str]:
        """The column kinds that the user chose, now or when the data was prepared."""
        chosen = self.options.get("kinds")
        return chosen or (self.prepared[0].manifest.kinds if self.prepared else {})

    @property
    def reading_engine(self) -> Engine:
        """The engine, restricted to this node if the partitions use files that only it has."""
        return self.engine.replace(reads_here=self.engine.reads_here or self._contents.reads_here)

    def limit_to(self, budget: Budget, may_use_disk: bool = False) -> None:
        """Sets the memory budget. Call it before anything is read, even the schema."""
        self.budget = budget._replace(may_spill=may_use_disk and not self.is_in_memory)

    def request(self, wanted: frozenset[str] | None = None) -> ReadRequest:
        """A request for the `wanted` columns, in blocks that keep within the memory budget."""
        budget = self.budget.nbytes
        return ReadRequest(wanted, block_bytes(budget, Engine().threads), budget)

    @functools.cached_property
    def sample(self) -> Episodes:
        """The first few episodes."""
        for partition in self.partitions:
            for block in partition(ReadRequest(None, _SAMPLE_BYTES, self.budget.nbytes)):
                if isinstance(block, Episodes):
                    return block
                self.warnings.record(block)
        skipped = self.warnings.skipped
        cause = f" {skipped} bad records were skipped." if skipped else ""
        raise DataError(
            f"{self.description} holds no steps.{cause} Check the path, and --policy if given."
        )

    @functools.cached_property
    def example(self) -> Episodes:
        """The first few steps, which give the schema and serve to try connectors on."""
        return self.known_example or self.sample.first_steps(_EXAMPLE_STEPS)

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema.of(self.example)

    def release(self) -> None:
        """Frees what was kept from indexing."""
        if "_contents" in vars(self):
            self._contents.release()

    def check_files(self) -> None:
        """Refuses files that have changed since they were listed."""
        files.check_unchanged(self.files)

    def measure(self, wanted: frozenset[str]) -> DataSize:
        if self.known_size is not None:
            return self.known_size
        if wanted not in self._sizes:
            sizes = self.map(DataSize.of, self.request(wanted))
            self._sizes[wanted] = functools.reduce(DataSize.plus, sizes)
        return self._sizes[wanted]

    def map(
        self, function: Callable[[Episodes], Any] | None = None, request: ReadRequest | None = None
    ) -> Iterator[Any]:
        """`function` of each block, in order. It runs where the block is read."""
        return (result for _, result in self.map_by_partition(function, request or self.request()))

    def map_by_partition(
        self, function: Callable[[Episodes], Any] | None, request: ReadRequest
    ) -> Iterator[tuple[int, Any]]:
        """As `map`, with the number of each result's partition."""
        # Getting the schema raises if the data has no steps.
        schema = self.schema
        tasks = [
            functools.partial(_numbered_blocks, number, partition, request, schema)
            for number, partition in enumerate(self.partitions)
        ]
        transform = functools.partial(_apply, function) if function else None
        for number, result in self.reading_engine.run(tasks, transform):
            if isinstance(result, ReadWarning):
                self.warnings.record(result)
            else:
                yield number, result
        if not self.engine.in_process:
            # Workers on other nodes notice only a change of size, so check the files here too.
            self.check_files()
        self.warnings.report_skipped()

    def with_partitions(self, partitions: list[Partition], **changes: Any) -> "Source":
        """A copy that reads these partitions, and keeps no reference to the old ones."""
        contents = Contents(partitions, [1] * len(partitions), reading=self.reading)
        index = functools.partial(_given, contents)
        known: dict[str, Any] = {"known_example": self.example, "known_reading": self.reading}
        return dataclasses.replace(self, index=index, **(known | changes))

    def detached(self) -> "Source":
        """A copy to send to another process: it has the partitions, but not the cached sample."""
        copy = self.with_partitions(self.partitions)
        copy.engine = self.reading_engine
        return copy

    def select(self, masks: Sequence[Array], what: str) -> "Source":
        """The episodes that each partition's mask marks."""
        partitions: list[Partition] = [
            functools.partial(_selected, partition, mask)
            for partition, mask in zip(self.partitions, masks, strict=True)
            if mask.any()
        ]
        extents = [int(mask.sum()) for mask in masks if mask.any()]
        return dataclasses.replace(
            self,
            index=lambda budget: self._contents._replace(
                partitions=partitions, extents=extents, counts=extents
            ),
            description=f"{what} of {self.description}",
            size=int(self.size * np.concatenate(masks).mean()),
            arguments=None,
            key=self.key and key_of(self.key, np.packbits(np.concatenate(masks)).tobytes().hex()),
        )

    def transformed(
        self, function: Callable[[Episodes], Episodes], example: Episodes | None = None
    ) -> "Source":
        """With `function` applied to each block, which always has its observations and actions.

        Give the new `example` if the function changes the schema.
        """
        wrap = functools.partial(_transformed, function)
        return self.wrapped(wrap, known_example=example or self.example, key=None)

    def wrapped(self, wrap: Callable[..., Iterator[Any]], **changes: Any) -> "Source":
        """A copy whose partitions are read by calling `wrap(partition, request)`."""

        def index(budget: Budget) -> Contents:
            contents = self.contents_within(budget)
            wrapped: list[Partition] = [functools.partial(wrap, each) for each in self.partitions]
            return contents._replace(partitions=wrapped, counts=())

        return dataclasses.replace(self, index=index, **changes)

    def join(self, other: "Source") -> "Source":
        """This source's episodes, and then the other's."""
        if self.shares or other.shares:
            raise UserError("Joining a mix would lose its weights. Give mix all of the datasets.")

        def release() -> None:
            self.release()
            other.release()

        def index(budget: Budget) -> Contents:
            first = self.contents_within(budget)
            second = other.contents_within(budget)
            check_same_order(first.reading, second.reading)
            reading = Reading.merge([first.reading, second.reading])
            reads_here = self.reading_engine.reads_here or other.reading_engine.reads_here
            partitions = [*first.partitions, *second.partitions]
            # The first rows give the schema, so their types must hold the other's values too.
            if wider := _wider_types(self, other):
                widened = functools.partial(_transformed, functools.partial(_with_types, wider))
                partitions = [functools.partial(widened, each) for each in partitions]
            return Contents(
                partitions,
                first.extents + second.extents,
                (),
                release,
                reading,
                reads_here,
                self.known_counts + other.known_counts,
            )

        has_other_data = not (self.prepared and other.prepared)
        return Source(
            index,
            engine=other.engine if self.engine.in_process else self.engine,
            description=f"{self.description} + {other.description}",
            format="+".join(dict.fromkeys([self.format, other.format])),
            size=self.size + other.size,
            spaces=self.spaces or other.spaces,
            warnings=WarningLog(self.warnings, other.warnings),
            fill=self.fill or other.fill,
            files=[*self.files, *other.files],
            key=self.key and other.key and key_of(self.key, other.key),
            is_in_memory=self.is_in_memory and other.is_in_memory,
            prepared=as_one(self.prepared + other.prepared, has_other_data),
            known_example=self.known_example,
            known_reading=self._known_joint_reading(other),
        )

    def _known_joint_reading(self, other: "Source") -> Reading | None:
        if self.known_reading is None or other.known_reading is None:
            return None
        check_same_order(self.known_reading, other.known_reading)
        return Reading.merge([self.known_reading, other.known_reading])


def _wider_types(first: Source, second: Source) -> dict[str, Any]:
    """A type that holds both, for each column of whole numbers that `second` has as wider ones."""
    try:
        own, others = first.schema.specs, second.schema.specs
    except DataError:
        # One may have no steps. Any other fault shows again when it is read.
        return {}
    wider = {}
    for name in own.keys() & others.keys():
        spec, other = own[name], others[name]
        if column_names.root(name) not in CORE_COLUMNS:
            continue
        if not (spec.is_float or spec.encoding or other.encoding or spec.is_picture):
            wider[name] = np.result_type(spec.dtype, other.dtype)
    return {name: dtype for name, dtype in wider.items() if dtype != own[name].dtype}


def _with_types(types: Mapping[str, Any], block: Episodes) -> Episodes:
    cast = {n: block.columns[n].astype(types[n].name) for n in types if n in block.columns}
    return block.replace(columns=block.columns | cast)


def _given(contents: Contents, budget: Budget) -> Contents:
    return contents


def checked_blocks(
    partition: Partition, request: ReadRequest, schema: Schema
) -> Iterator[Episodes | ReadWarning]:
    """A partition's blocks, each checked against the rest of the data."""
    for block in partition(request):
        if isinstance(block, Episodes):
            schema.check(block, request.wanted)
        yield block


def _numbered_blocks(
    number: int, partition: Partition, request: ReadRequest, schema: Schema
) -> Iterator[tuple[int, Episodes | ReadWarning]]:
    return ((number, block) for block in checked_blocks(partition, request, schema))


def _apply(function: Callable[[Episodes], Any], item: tuple[int, Any]) -> tuple[int, Any]:
    number, block = item
    return number, block if isinstance(block, ReadWarning) else function(block)


def _selected(
    partition: Partition, mask: Array, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    seen = 0
    for block in partition(request):
        if isinstance(block, ReadWarning):
            yield block
            continue
        chosen = np.flatnonzero(mask[seen : seen + len(block)])
        seen += len(block)
        if len(chosen):
            yield block.select(chosen)
        if not mask[seen:].any():
            return


def _transformed(
    function: Callable[[Episodes], Episodes], partition: Partition, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    if request.wanted is not None:
        request = dataclasses.replace(request, wanted=request.wanted | {"obs", "action"})
    for block in partition(request):
        result = function(block) if isinstance(block, Episodes) else block
        if isinstance(result, ReadWarning) or len(result):
            yield result


def _read_partition(
    read: BlockReader, options: ReadOptions, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    options = options.replace(**vars(request))
    # Which episodes are bad must not depend on the columns that a pass happens to use.
    for block in read(options.replace(wanted=None) if options.skip_bad else options):
        if isinstance(block, Episodes):
            yield from apply_options(block, options)
        elif isinstance(block, ReadWarning):
            yield block
