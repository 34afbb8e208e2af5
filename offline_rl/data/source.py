"""`Source`: partitions of episodes, and the engine that reads them. Users get a `Dataset`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array, Spaces
from offline_rl.data.blocks import BlockReader, FileSlice, ReadWarning
from offline_rl.data.episode_options import apply_options
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading, check_same_order
from offline_rl.data.schema import Schema
from offline_rl.data.stitching.partitions import plan_partitions
from offline_rl.data.warning_log import WarningLog
from offline_rl.execution.engines import Engine

_SAMPLE_BYTES = 2**18


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """What one pass needs from reading. The fields are those of `ReadOptions`."""

    wanted: frozenset[str] | None = None
    block_bytes: int = ReadOptions.block_bytes


# A unit of reading that gives whole episodes, and can run in any process.
Partition = Callable[[ReadRequest], Iterator[Episodes | ReadWarning]]


class Contents(NamedTuple):
    """What is known of a dataset once it is indexed."""

    partitions: list[Partition]
    warnings: Sequence[ReadWarning] = ()
    # Frees what was kept to make a second reading faster.
    release: Callable[[], None] = lambda: None
    reading: Reading = Reading()


@dataclasses.dataclass(eq=False)
class Source:
    """Lazy: nothing is read until the partitions are first asked for."""

    # Called once, since it may read all the data.
    index: Callable[[], Contents]
    engine: Engine
    description: str
    format: str
    # As stored.
    size: int
    spaces: Spaces = dataclasses.field(default_factory=dict)
    warnings: WarningLog = dataclasses.field(default_factory=WarningLog)
    # Whether the user left the engine to us.
    automatic: bool = False
    # What a model gets in the place of an observation's missing values. None refuses them.
    fill: str | None = None
    # The options that it was read with, and what `read` opens it again with, if that can be saved.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    arguments: dict[str, Any] | None = None

    @staticmethod
    def of_slices(
        slices: Sequence[FileSlice], options: ReadOptions, engine: Engine, description: str
    ) -> "Source":
        def index() -> Contents:
            plan = plan_partitions(slices, options, engine)
            partitions: list[Partition] = [
                functools.partial(_read_partition, reader, options) for reader in plan.readers
            ]
            return Contents(partitions, plan.warnings, plan.release, plan.reading)

        formats = dict.fromkeys(each.format for each in slices if each.format)
        spaces = next((each.spaces for each in slices if each.spaces), {})
        size = sum(each.size for each in slices)
        return Source(
            index, engine, description, "+".join(formats), size, spaces, fill=options.fill
        )

    @functools.cached_property
    def _contents(self) -> Contents:
        contents = self.index()
        for warning in contents.warnings:
            self.warnings.record(warning)
        return contents

    @property
    def partitions(self) -> list[Partition]:
        return self._contents.partitions

    @property
    def reading(self) -> Reading:
        return self._contents.reading

    @functools.cached_property
    def sample(self) -> Episodes:
        """The first few episodes."""
        for partition in self.partitions:
            for block in partition(ReadRequest(block_bytes=_SAMPLE_BYTES)):
                if isinstance(block, Episodes):
                    return block
                self.warnings.record(block)
        skipped = self.warnings.skipped
        cause = f" {skipped} bad records were skipped." if skipped else ""
        raise DataError(
            f"{self.description} holds no steps.{cause} Check the path, and --policy if given."
        )

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema.of(self.sample)

    def release(self) -> None:
        self._contents.release()

    def map(
        self,
        function: Callable[[Episodes], Any] | None = None,
        request: ReadRequest = ReadRequest(),
    ) -> Iterator[Any]:
        """`function` of each block, in order. It runs where the block is read."""
        return (result for _, result in self.map_by_partition(function, request))

    def map_by_partition(
        self, function: Callable[[Episodes], Any] | None, request: ReadRequest
    ) -> Iterator[tuple[int, Any]]:
        """As `map`, with the number of each result's partition."""
        # This refuses data with no steps.
        schema = self.schema
        tasks = [
            functools.partial(_numbered_blocks, number, partition, request, schema)
            for number, partition in enumerate(self.partitions)
        ]
        transform = functools.partial(_apply, function) if function else None
        for number, result in self.engine.run(tasks, transform):
            if isinstance(result, ReadWarning):
                self.warnings.record(result)
            else:
                yield number, result
        self.warnings.report_skipped()

    def select(self, masks: Sequence[Array], what: str) -> "Source":
        """The episodes that each partition's mask marks."""
        partitions: list[Partition] = [
            functools.partial(_selected, partition, mask)
            for partition, mask in zip(self.partitions, masks, strict=True)
            if mask.any()
        ]
        return dataclasses.replace(
            self,
            index=lambda: self._contents._replace(partitions=partitions),
            description=f"{what} of {self.description}",
            size=int(self.size * np.concatenate(masks).mean()),
            arguments=None,
        )

    def transformed(self, function: Callable[[Episodes], Episodes]) -> "Source":
        """With `function` applied to each block, which always has its observations and actions."""

        def index() -> Contents:
            partitions: list[Partition] = [
                functools.partial(_transformed, each, function) for each in self.partitions
            ]
            return self._contents._replace(partitions=partitions)

        return dataclasses.replace(self, index=index)

    def join(self, other: "Source") -> "Source":
        """This source's episodes, and then the other's."""

        def release() -> None:
            self.release()
            other.release()

        def index() -> Contents:
            check_same_order(self.reading, other.reading)
            reading = Reading.merge([self.reading, other.reading])
            return Contents([*self.partitions, *other.partitions], (), release, reading)

        return Source(
            index,
            engine=other.engine if self.engine.in_process else self.engine,
            description=f"{self.description} + {other.description}",
            format="+".join(dict.fromkeys([self.format, other.format])),
            size=self.size + other.size,
            spaces=self.spaces or other.spaces,
            warnings=WarningLog(self.warnings, other.warnings),
            automatic=self.automatic,
            fill=self.fill or other.fill,
        )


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


def _transformed(
    partition: Partition, function: Callable[[Episodes], Episodes], request: ReadRequest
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
    options = options.replace(wanted=request.wanted, block_bytes=request.block_bytes)
    # Which episodes are bad must not depend on the columns that a pass happens to use.
    for block in read(options.replace(wanted=None) if options.skip_bad else options):
        if isinstance(block, Episodes):
            yield from apply_options(block, options)
        elif isinstance(block, ReadWarning):
            yield block
