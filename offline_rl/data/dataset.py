"""`Dataset`: logged episodes, read when they are needed."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import UserError, import_ray, warn
from offline_rl.core.specs import Array
from offline_rl.data import writing
from offline_rl.data.formats.arrow import native
from offline_rl.data.questions import EVERY_DOUBT, Doubt
from offline_rl.data.schema import Schema
from offline_rl.data.source import Partition, ReadRequest, Source, checked_blocks
from offline_rl.data.storage.store import PathLike

if TYPE_CHECKING:
    import ray.data

# With one of these doubts open, it is not known what the episodes are.
_OF_EPISODES: tuple[Doubt, ...] = ("steps", "order")


class Dataset:
    """Logged episodes. Make one with `read`, `from_arrays` or `from_ray`; `a + b` joins two."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"Dataset({self._source.description}, format={self._source.format})"

    def episodes(self) -> Iterator[Episode]:
        """Each episode, with its images decoded."""
        self._source.stop_if_in_doubt(_OF_EPISODES)
        for block in self._source.map():
            yield from block

    def filter(self, keep: Callable[[Episode], bool]) -> "Dataset":
        """The episodes for which `keep` is true."""
        kept = self._per_episode(lambda block: np.array([bool(keep(each)) for each in block]))
        return self._select(kept, np.concatenate(kept), "a selection")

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
        return self._select(returns, ranks < count, f"the top {fraction:.0%}")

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
        return self._select(ids, first, "one side"), self._select(ids, ~first, "the other side")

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
        # Our own files keep a question about ends for the jobs that it affects.
        source.stop_if_in_doubt((*_OF_EPISODES, "rewards") if format == "parquet" else EVERY_DOUBT)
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
        source.stop_if_in_doubt(_OF_EPISODES)
        tasks = [functools.partial(_tables, each, source.schema) for each in source.partitions]
        engine = source.reading_engine
        ray_engine = RayEngine(ray_options=engine.ray_options, reads_here=engine.reads_here)
        return ray_engine.dataset(tasks)

    def _per_episode(self, function: Callable[[Episodes], Array]) -> list[Array]:
        """For each partition, an array with one value for each of its episodes."""
        self._source.stop_if_in_doubt(_OF_EPISODES)
        blocks: list[list[Array]] = [[] for _ in self._source.partitions]
        for partition, values in self._source.map_by_partition(function, self._source.request()):
            blocks[partition].append(values)
        # So that a partition with no episodes gets the dtype of the others.
        empty = next(values for partition in blocks for values in partition)[:0]
        return [np.concatenate([empty, *partition]) for partition in blocks]

    def _select(self, by_partition: list[Array], kept: Array, what: str) -> "Dataset":
        """`kept` marks the episodes of all partitions, and `by_partition` gives their counts."""
        if not kept.any():
            raise UserError(f"No episode is left in {what} of {self._source.description}.")
        bounds = cols.offsets_of(np.array([len(values) for values in by_partition]))
        return Dataset(self._source.select(np.split(kept, bounds[1:-1]), what))


def source_of(data: Any) -> Source:
    if not isinstance(data, Dataset):
        raise UserError(
            f"Expected a Dataset, but found a {type(data).__name__}. "
            "Make one with read, from_arrays or from_ray."
        )
    return data._source


def _tables(partition: Partition, schema: Schema) -> Iterator[pa.Table]:
    for block in checked_blocks(partition, ReadRequest(), schema):
        if isinstance(block, Episodes):
            yield native.to_table(block)


def _check_fraction(fraction: float) -> None:
    if not 0 < fraction <= 1:
        raise UserError(f"The fraction must be above 0 and at most 1, but is {fraction}.")
