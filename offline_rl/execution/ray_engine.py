"""Reading on ray.data: a datasource over our tasks, and `map_batches` for decoding."""

import dataclasses
import functools
import logging
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.context import ShuffleStrategy

from offline_rl.core import columns as cols
from offline_rl.core import heap, user_code
from offline_rl.core.errors import UserError, WorkerLostError
from offline_rl.core.specs import Array
from offline_rl.data.blocks import Block, Piece, ReadOptions
from offline_rl.data.layouts import arrow_tables
from offline_rl.data.stitching.gathering import EPISODE, Assembly, TaggedPiece
from offline_rl.execution import ray_pacing, ray_runtime
from offline_rl.execution.engines import Engine, Task, Then
from offline_rl.execution.ray_transport import boxed, unboxed

_TASK_RETRIES = 3
_BLOCKS_HELD = 24
# Ray says this whenever the data is smaller than the pool, which is no fault.
warnings.filterwarnings("ignore", "The maximum number of concurrent tasks")


class TaskSource(ray.data.Datasource):
    """Each task yields Arrow tables."""

    def __init__(self, tasks: Sequence[Callable[[], Iterator[pa.Table]]]) -> None:
        super().__init__()
        self._tasks = [user_code.dumps(task, ray.cloudpickle) for task in tasks]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *unused: Any, **also_unused: Any) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(_loading(task), unknown) for task in self._tasks]


def _loading(task: bytes) -> Callable[[], Iterator[pa.Table]]:
    def read() -> Iterator[pa.Table]:
        yield from pickle.loads(task)()

    return read


def _box_all(tasks: Sequence[Task]) -> Iterator[pa.Table]:
    """A user's error travels as an item, so that it arrives as one message."""
    try:
        for task in tasks:
            yield from map(boxed, task())
    except UserError as error:
        yield boxed(error)
    heap.release_freed_memory()


def _decode(table: pa.Table, then: bytes) -> Iterator[pa.Table]:
    function = _loaded(then)
    for item in unboxed(table):
        try:
            yield boxed(item if isinstance(item, UserError) else function(item))
        except UserError as error:
            yield boxed(error)


_loaded = functools.lru_cache(maxsize=2)(pickle.loads)


@dataclasses.dataclass(frozen=True)
class RayEngine(Engine):
    in_process = False

    @property
    def parallel_tasks(self) -> int:
        ray_runtime.init_ray()
        return max(1, int(self.cpus or ray.cluster_resources().get("CPU", 1)))

    @property
    def workers(self) -> int:
        return self.parallel_tasks

    @property
    def decodes_elsewhere(self) -> bool:
        ray_runtime.init_ray()
        has_other_nodes = sum(node["Alive"] for node in ray.nodes()) > 1
        return has_other_nodes or "map_batches_kwargs" in self.ray_options

    def dataset(self, tasks: Sequence[Any], readers: int | None = None) -> ray.data.Dataset:
        ray_runtime.init_ray()
        context = _quiet_context()
        context.execution_options.preserve_order = readers in (None, 1)
        context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
        # `ray_remote_args` is deprecated, but is the only way to bound a read task's retries.
        with ray.data.DataContext.current(context), warnings.catch_warnings(action="ignore"):
            return ray.data.read_datasource(
                TaskSource(tasks),
                override_num_blocks=len(tasks),
                **self._read_options(readers or len(tasks)),
            )

    def _read_options(self, most: int) -> dict[str, Any]:
        # A read task waits for its consumer while holding what it reserved, so it reserves no CPU.
        # That also keeps Ray from fusing it with decoding, which would then run on one core.
        return {
            "num_cpus": 0,
            "compute": ray.data.TaskPoolStrategy(size=min(most, self.parallel_tasks)),
            "ray_remote_args": {"max_retries": _TASK_RETRIES},
            **self.ray_options.get("read_kwargs", {}),
        }

    def _decode_options(self) -> dict[str, Any]:
        cpus = min(1, self.cpus or 1)
        # A second task waits for each whole CPU, so that none idles until the scheduler's turn.
        tasks = self.parallel_tasks * (2 if cpus == 1 else 1)
        return {
            "batch_size": None,
            "num_cpus": cpus,
            "compute": ray.data.TaskPoolStrategy(size=tasks),
            "max_retries": _TASK_RETRIES,
            **self.ray_options.get("map_batches_kwargs", {}),
        }

    def run(
        self, tasks: Sequence[Task], then: Then = None, readers: int | None = None
    ) -> Generator[Any, None, None]:
        if not tasks:
            return
        groups = np.array_split(np.arange(len(tasks)), min(len(tasks), 4 * self.parallel_tasks))
        reads = [functools.partial(_box_all, [tasks[i] for i in group]) for group in groups]
        dataset = self.dataset(reads, readers)
        # A task decodes one item, whose size follows the memory budget. Others travel together.
        dataset.context.target_max_block_size = 2**16 if then else self.queue_bytes // _BLOCKS_HELD
        limits = ray.data.ExecutionResources.for_limits(object_store_memory=self.queue_bytes)
        dataset.context.execution_options.resource_limits = limits
        ray_pacing.pace(dataset.context, 2 * self.workers, readers)
        if then is not None:
            with warnings.catch_warnings(action="ignore"):
                dataset = dataset.map_batches(
                    _decode,  # type: ignore[arg-type]
                    fn_kwargs={"then": user_code.dumps(then, ray.cloudpickle)},
                    **self._decode_options(),
                    batch_format="pyarrow",
                )
        options: dict[str, Any] = {"batch_size": None, "prefetch_batches": 0}
        options |= self.ray_options.get("iter_batches_kwargs", {})
        try:
            for table in dataset.iter_batches(**options, batch_format="pyarrow"):
                for item in unboxed(table):
                    if isinstance(item, UserError):
                        raise item
                    yield item
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise WorkerLostError(
                f"A data worker died again and again ({type(error).__name__})"
            ) from error

    def shuffle(
        self, everything: Assembly, buckets: int, options: ReadOptions
    ) -> list[Callable[[ReadOptions], Iterator[Block]]]:
        """Sends each row to its episode's bucket. Ray spills to disk what does not fit."""
        rows_before = cols.offsets_of(everything.lengths)
        bucket_of = rows_before[:-1] * buckets // rows_before[-1]
        starts = np.append(np.flatnonzero(np.diff(bucket_of, prepend=-1)), len(bucket_of))
        scatter = [functools.partial(_scatter, p, starts, options) for p in everything.pieces]
        skeleton = dataclasses.replace(everything, pieces=())

        def gather(group: pa.Table) -> pa.Table:
            start, stop = starts[group["bucket"][0].as_py() :][:2]
            return boxed(skeleton.finish(cols.concat_all(list(unboxed(group))), start, stop))

        grouped = self.dataset(scatter).groupby("bucket").map_groups(gather, batch_format="pyarrow")
        grouped.context.target_max_block_size = 2**26
        return [functools.partial(_fetch, ref) for ref, _ in _blocks_of(grouped)]


def _quiet_context() -> ray.data.DataContext:
    if ray_runtime.is_private():
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    return context


def _scatter(piece: TaggedPiece, starts: Array, options: ReadOptions) -> Iterator[pa.Table]:
    for steps in piece.read(options):
        bucket: Any = np.searchsorted(starts, steps[EPISODE], "right") - 1
        order = np.argsort(bucket, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(bucket[order])) + 1):
            if bucket[rows[0]] >= 0:
                yield boxed(cols.take_all(steps, rows), bucket=int(bucket[rows[0]]))


def _fetch(ref: ray.ObjectRef[Any], options: ReadOptions) -> Iterator[Block]:
    return unboxed(ray.get(ref))


def _blocks_of(dataset: ray.data.Dataset) -> list[tuple[Any, BlockMetadata]]:
    dataset = dataset.copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    bundles = dataset.materialize().iter_internal_ref_bundles()
    pairs = (zip(bundle.block_refs, bundle.metadata, strict=True) for bundle in bundles)
    return [(ref, metadata) for pair in pairs for ref, metadata in pair if metadata.num_rows]


def pieces_of(dataset: ray.data.Dataset, options: ReadOptions) -> list[Piece]:
    """A user's dataset is run once, and its blocks stay in Ray's object store."""
    name, row = "the ray.data dataset", 1
    pieces: list[Piece] = []
    for ref, metadata in _blocks_of(dataset):
        if not pieces:
            layout = arrow_tables.layout(_table(ref).schema, name, options)
        read = functools.partial(_read_block, ref, f"{name}, row", row)
        whole = layout in ("native", "transitions")
        pieces.append(Piece(name, "ray", metadata.size_bytes or 0, read, whole))
        row += metadata.num_rows or 0
    return pieces


def _table(ref: ray.ObjectRef[Any]) -> pa.Table:
    return BlockAccessor.for_block(ray.get(ref)).to_arrow()


def _read_block(
    ref: ray.ObjectRef[Any], label: str, row: int, options: ReadOptions
) -> Iterator[Block]:
    table = _table(ref)
    rows = max(1, options.block_bytes * table.num_rows // max(1, table.nbytes))
    for start in range(0, table.num_rows, rows):
        yield from arrow_tables.read_table(table.slice(start, rows), label, row + start, options)
