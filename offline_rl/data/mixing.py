"""`mix`: several datasets that are sampled by weight."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, warn
from offline_rl.core.memory import Budget
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.prepared.manifest import key_of
from offline_rl.data.source import Contents, Partition, ReadRequest, Source

_MOST_PARTS = 1024


def mix(datasets: Sequence[Dataset], weights: Sequence[float] | None = None) -> Dataset:
    """A dataset whose batches come from each of these in proportion to its weight.

    The default is equal shares, whatever their sizes. `a + b` samples by size instead.
    """
    if not isinstance(datasets, Sequence) or not 1 <= len(datasets) <= _MOST_PARTS:
        raise UserError(f"mix takes a list of 1 to {_MOST_PARTS} datasets, as in mix([a, b]).")
    sources = [source_of(each) for each in datasets]
    given = [1.0] * len(sources) if weights is None else np.ravel(weights).astype(float).tolist()
    is_sound = all(0 <= each < math.inf for each in given) and any(given)
    if len(given) != len(sources) or not is_sound:
        raise UserError(
            f"mix needs {len(sources)} weights, of 0 or more and not all 0, but got {given}."
        )
    parts = []
    shares: list[float] = []
    for source, weight in zip(sources, given, strict=True):
        if weight:
            parts.append(_numbered(source, first=len(shares)))
            # A source that is itself a mix splits its share among its own parts.
            share = weight / sum(given)
            shares += [share * inner for inner in source.shares or [1]]
    arguments = [source.arguments for source in sources]
    joined = functools.reduce(Source.join, parts)
    mixed = dataclasses.replace(
        joined,
        index=functools.partial(_index_uniform, joined, parts),
        known_example=joined.known_example if joined.prepared else None,
        description=f"a mix of {', '.join(source.description for source in sources)}",
        shares=tuple(shares),
        arguments={"mix": arguments, "weights": given} if all(arguments) else None,
    )
    return Dataset(mixed)


def _index_uniform(joined: Source, parts: list[Source], budget: Budget) -> Contents:
    """Gives the parts one schema: drops rewards that some lack, and decodes images to match."""
    contents = joined.index(budget)
    specs = [part.schema.specs for part in parts]
    drops_rewards = len({"reward" in each for each in specs}) > 1
    if drops_rewards:
        warn("Only some datasets of the mix have rewards, so the mix has none.")
    to_decode = [
        name
        for name in specs[0]
        if {each[name].encoding for each in specs if name in each} == {"image", None}
    ]
    partitions: list[Partition] = [
        functools.partial(_read_uniform, drops_rewards, to_decode, partition)
        for partition in contents.partitions
    ]
    return contents._replace(partitions=partitions)


def _read_uniform(
    drops_rewards: bool, to_decode: list[str], partition: Partition, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    for block in partition(request):
        if isinstance(block, Episodes):
            decoded = {name: block.decoded(name) for name in to_decode if name in block.columns}
            columns = block.columns | decoded
            if drops_rewards:
                columns.pop("reward", None)
            block = block.replace(columns=columns)
        yield block


def _numbered(source: Source, first: int) -> Source:
    """Adds a column with the index of each step's dataset in the mix. Prepared shards keep it."""
    wrap = functools.partial(_with_part, first)
    return source.wrapped(wrap, key=source.key and key_of(source.key, "part", first), shares=())


def _with_part(
    first: int, partition: Partition, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    for block in partition(request):
        if isinstance(block, Episodes):
            # A mixture's own parts are already numbered from 0.
            inner = block.columns.get(column_names.PART, np.zeros(block.steps, np.int32))
            block = block.replace(columns=block.columns | {column_names.PART: first + inner})
        yield block


def by_part(block: Episodes) -> Iterator[tuple[int, Episodes]]:
    """A block's episodes from each dataset of a mix, with its number. Other data is all part 0."""
    if column_names.PART not in block.columns:
        yield 0, block
        return
    parts = block.columns[column_names.PART][block.offsets[:-1]]
    for part in np.unique(parts).tolist():
        yield part, block.select(np.flatnonzero(parts == part))
