"""`Dataset`: logged episodes, read when they are needed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pyarrow as pa

from offline_rl.core import columns as cols
from offline_rl.core import page
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import UserError, import_ray, warn
from offline_rl.core.specs import Array
from offline_rl.core.terminal import lines, printable
from offline_rl.data import editing, figures, frames, writing
from offline_rl.data.formats.arrow import native
from offline_rl.data.questions import EVERY_DOUBT, OF_EPISODES
from offline_rl.data.schema import Schema
from offline_rl.data.source import Partition, ReadRequest, Source, checked_blocks
from offline_rl.data.storage.store import PathLike

if TYPE_CHECKING:
    import pandas
    import ray.data

# Small blocks, so that indexing stops soon after its episode.
_INDEXING_BYTES = 2**20


class Dataset:
    """A sequence of episodes, which are read when they are needed. `a + b` joins two.

    Make one with `read`, `from_arrays`, `from_episodes` or `from_ray`.
    """

    def __init__(self, source: Source) -> None:
        if not isinstance(source, Source):
            raise UserError("Make a Dataset with read, from_arrays, from_episodes or from_ray.")
        self._source = source

    def __repr__(self) -> str:
        return printable(f"Dataset({self._source.description}, format={self._source.format})")

    def _repr_html_(self) -> str:
        """For notebooks. It reads only the first episodes, unless a table has to be indexed."""
        source = self._source
        facts = {"Dataset": source.description, "Format": source.format}
        if None not in self._counts:
            facts["Episodes"] = f"{len(self):,}"
        facts["Columns"] = lines(f"{name}: {spec}" for name, spec in source.schema.specs.items())
        if source.reading.questions:
            facts["Open question"] = lines(source.reading.questions[0].as_warning())
        return page.facts(facts).replace(
            "<td>", '<td style="text-align:left;white-space:pre-line">'
        )

    def __len__(self) -> int:
        """The number of episodes. Where no index or metadata tells it, they are read once."""
        self._source.stop_if_in_doubt(OF_EPISODES)
        if None in self._counts:
            self._counts = list(map(len, self._per_episode(lambda block: block.ids, frozenset())))
        return sum(filter(None, self._counts))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Episode]:
        return self.episodes()

    @overload
    def __getitem__(self, chosen: int) -> Episode: ...

    @overload
    def __getitem__(self, chosen: slice | Collection[Any]) -> "Dataset": ...

    def __getitem__(self, chosen: Any) -> "Episode | Dataset":
        """One episode; or for a slice, positions or a mask, those episodes in their own order."""
        if isinstance(chosen, int | np.integer):
            self._source.stop_if_in_doubt(OF_EPISODES)
            return next(iter(self._block_of(int(chosen))))
        positions = np.arange(len(self))
        try:
            positions = positions[chosen if isinstance(chosen, slice) else np.asarray(chosen)]
        except IndexError as error:
            raise UserError(
                f"A dataset of {len(self):,} episodes takes a position, a slice, a list of "
                f"positions, or one true or false for each ({error})."
            ) from error
        if (np.diff(positions) <= 0).any():
            raise UserError("A selection keeps the order. For another, use from_episodes.")
        return self._select(self._counts, np.isin(np.arange(len(self)), positions), "a selection")

    @functools.cached_property
    def _counts(self) -> list[Any]:
        """The number of episodes in each partition, or None where that is not known yet."""
        return self._source.known_counts

    def _block_of(self, position: int) -> Episodes:
        """The episode at `position`, as a block of one.

        An earlier partition is read only if its number of episodes is not yet known.
        """
        source = self._source
        left = position + len(self) if position < 0 else position
        for number, partition in enumerate(source.partitions if left >= 0 else ()):
            if self._counts[number] is None or left < self._counts[number]:
                seen = 0
                request = dataclasses.replace(source.request(), block_bytes=_INDEXING_BYTES)
                for block in checked_blocks(partition, request, source.schema):
                    if isinstance(block, Episodes) and left < (seen := seen + len(block)):
                        own = left - seen + len(block)
                        return block.select(slice(own, own + 1))
                self._counts[number] = seen
            left -= self._counts[number]
        raise IndexError(f"There is no episode {position}, in a dataset of {len(self):,}.")

    def map(self, function: editing.Edit) -> "Dataset":
        """What `function` gives for each episode: an `Episode`, a list of them, or None.

        It runs whenever the data is read, on Ray if the data is large, and has to give the same
        result each time.
        """
        return Dataset(editing.mapped(self._source, function))

    def to_pandas(self) -> "pandas.DataFrame":
        """One row a step. A vector has a column for each number, and a picture is an array."""
        import pandas

        source = self._source
        source.stop_if_in_doubt(OF_EPISODES)
        tables = source.map(functools.partial(frames.steps_of, reading=source.reading))
        return pandas.concat(map(pandas.DataFrame, tables), ignore_index=True)

    def summary(self) -> "pandas.DataFrame":
        """One row an episode, with its length, return, other figures, and why it `stands_out`."""
        import pandas

        self._source.stop_if_in_doubt(OF_EPISODES)
        return pandas.DataFrame(figures.of_episodes(self._source))

    def episodes(self) -> Iterator[Episode]:
        """Each episode, with its images decoded."""
        self._source.stop_if_in_doubt(OF_EPISODES)
        for block in self._source.map():
            yield from block

    def filter(self, keep: Callable[[Episode], bool]) -> "Dataset":
        """The episodes for which `keep` is true."""
        kept = self._per_episode(lambda block: np.array([bool(keep(each)) for each in block]))
        return self._select(list(map(len, kept)), np.concatenate(kept), "a selection")

    def top(self, fraction: float) -> "Dataset":
        """This share of the episodes, rounded up: those with the highest returns."""
        _check_fraction(fraction)
        schema = self._source.schema
        if "reward" not in schema.specs or not schema.ordered:
            raise UserError("Ranking by return needs whole episodes with rewards.")
        returns = self._per_episode(lambda block: block.returns)
        best_first = np.argsort(-np.concatenate(returns), kind="stable")
        # Rounding first keeps 0.1 * 30 from becoming 4.
        count = math.ceil(round(fraction * len(best_first), 6))
        ranks = np.argsort(best_first)
        return self._select(list(map(len, returns)), ranks < count, f"the top {fraction:.0%}")

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """This share of the episodes, chosen at random, and the rest."""
        _check_fraction(fraction)
        ids = self._per_episode(lambda block: block.ids)
        if self._source.schema.ordered:
            episode = np.arange(sum(map(len, ids)))
        else:
            # The single transitions of one episode stay together.
            _, episode = np.unique(np.concatenate(ids), return_inverse=True)
        count = int(episode.max()) + 1
        first_count = min(count - 1, max(1, round(fraction * count)))
        ranks = np.random.default_rng(seed).permutation(count)
        first = ranks[episode] < first_count
        counts = list(map(len, ids))
        return self._select(counts, first, "one side"), self._select(
            counts, ~first, "the other side"
        )

    def __add__(self, other: "Dataset") -> "Dataset":
        return Dataset(self._source.join(source_of(other)))

    def write(
        self,
        path: PathLike,
        format: str = "parquet",
        *,
        layout: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes a new folder of `parquet` (our own layout), `json`, `tfrecord` or `lerobot`.

        `format` may also be one of yours. `layout` is `episodes` or `transitions`, for Atari
        TFRecord shards.
        """
        source = self._source
        # Our Parquet files store an open question about ends, so it need not be answered to write.
        source.stop_if_in_doubt((*OF_EPISODES, "rewards") if format == "parquet" else EVERY_DOUBT)
        if source.shares:
            warn("Files hold no weights, so each episode of the mix is written once.")
        writing.write(
            source.map(),
            path,
            format=format,
            layout=layout,
            spaces=source.spaces,
            reading=source.reading,
            overwrite=overwrite,
        )

    def to_ray(self) -> "ray.data.Dataset":
        """One row an episode, with the columns of our Parquet layout."""
        import_ray()
        from offline_rl.execution.ray_engine import RayEngine

        source = self._source
        source.stop_if_in_doubt(OF_EPISODES)
        tasks = [functools.partial(_tables, each, source.schema) for each in source.partitions]
        engine = source.reading_engine
        ray_engine = RayEngine(ray_options=engine.ray_options, reads_here=engine.reads_here)
        return ray_engine.dataset(tasks)

    def _per_episode(
        self, function: Callable[[Episodes], Array], wanted: frozenset[str] | None = None
    ) -> list[Array]:
        """For each partition, an array with one value for each of its episodes."""
        self._source.stop_if_in_doubt(OF_EPISODES)
        blocks: list[list[Array]] = [[] for _ in self._source.partitions]
        for partition, values in self._source.map_by_partition(
            function, self._source.request(wanted)
        ):
            blocks[partition].append(values)
        # So that a partition with no episodes gets the dtype of the others.
        empty = next(values for partition in blocks for values in partition)[:0]
        return [np.concatenate([empty, *partition]) for partition in blocks]

    def _select(self, counts: list[int], kept: Array, what: str) -> "Dataset":
        """The episodes that the mask `kept` marks. `counts` is the number in each partition."""
        if not kept.any():
            raise UserError(f"No episode is left in {what} of {self._source.description}.")
        bounds = cols.offsets_of(np.array(counts))
        return Dataset(self._source.select(np.split(kept, bounds[1:-1]), what))


def source_of(data: Any) -> Source:
    if not isinstance(data, Dataset):
        raise UserError(
            f"Expected a Dataset, but found a {type(data).__name__}. "
            "Make one with read, from_arrays, from_episodes or from_ray."
        )
    return data._source


def _tables(partition: Partition, schema: Schema) -> Iterator[pa.Table]:
    for block in checked_blocks(partition, ReadRequest(), schema):
        if isinstance(block, Episodes):
            yield native.to_table(block.without_video())


def _check_fraction(fraction: float) -> None:
    if not 0 < fraction <= 1:
        raise UserError(f"The fraction must be above 0 and at most 1, but is {fraction}.")
