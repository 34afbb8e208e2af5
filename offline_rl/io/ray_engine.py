"""Reading on ray.data: a datasource over our tasks, and `map_batches` for decoding."""

import dataclasses
import functools
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.context import ShuffleStrategy

from offline_rl import columns as cols
from offline_rl import user_code
from offline_rl.errors import UserError, WorkerLostError
from offline_rl.io import ray_runtime, tables
from offline_rl.io.assembly import EPISODE, Assembly, TaggedPiece
from offline_rl.io.engines import Engine, Task
from offline_rl.io.pieces import Block, Piece, ReadOptions
from offline_rl.specs import Array

_TASK_RETRIES = 3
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


def _boxed(item: Any, **keys: int) -> pa.Table:
    """One row that carries an item between our own processes. Arrays ride as plain buffers."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    sizes = [part.nbytes for part in parts]
    # Padding to 64 bytes keeps every array aligned.
    padded = b"".join(piece for part in parts for piece in (part, bytes(-part.nbytes % 64)))
    bounds = pa.py_buffer(np.array([0, len(padded)]))
    data = pa.Array.from_buffers(pa.large_binary(), 1, [None, bounds, pa.py_buffer(padded)])
    return pa.table({"data": data, "sizes": [sizes], **{name: [key] for name, key in keys.items()}})


def _unboxed(table: pa.Table) -> Iterator[Any]:
    for data, sizes in zip(table["data"], table["sizes"].to_pylist(), strict=True):
        starts = cols.offsets_of(-(-np.array(sizes) // 64) * 64)
        head, *buffers = (data.as_buffer().slice(a, n) for a, n in zip(starts, sizes, strict=False))
        yield pickle.loads(head, buffers=buffers)


def _box_all(tasks: Sequence[Task]) -> Iterator[pa.Table]:
    """A user's error travels as an item, so that it arrives as one message."""
    try:
        for task in tasks:
            yield from map(_boxed, task())
    except UserError as error:
        yield _boxed(error)


def _decode(table: pa.Table, then: bytes) -> Iterator[pa.Table]:
    function = _loaded(then)
    for item in _unboxed(table):
        try:
            yield _boxed(item if isinstance(item, UserError) else function(item))
        except UserError as error:
            yield _boxed(error)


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

    def dataset(self, tasks: Sequence[Any], ordered: bool = True) -> ray.data.Dataset:
        ray_runtime.init_ray()
        context = _quiet_context()
        context.execution_options.preserve_order = ordered
        context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
        # `ray_remote_args` is deprecated, but is the only way to bound a read task's retries.
        with ray.data.DataContext.current(context), warnings.catch_warnings(action="ignore"):
            return ray.data.read_datasource(
                TaskSource(tasks),
                override_num_blocks=len(tasks),
                **self._task_options("read_kwargs", len(tasks)),
            )

    def _task_options(self, name: str, most: int = 2**20) -> dict[str, Any]:
        # A read task waits for its consumer while holding what it reserved, so it reserves no CPU.
        # That also keeps Ray from fusing it with decoding, which would then run on one core.
        cpus = 0 if name == "read_kwargs" else min(1, self.cpus or 1)
        pool = ray.data.TaskPoolStrategy(size=min(most, self.parallel_tasks))
        share = {"num_cpus": cpus, "compute": pool}
        retries = {"max_retries": _TASK_RETRIES}
        defaults = {"ray_remote_args": retries} if name == "read_kwargs" else retries
        return {**share, **defaults, **self.ray_options.get(name, {})}

    def run(
        self, tasks: Sequence[Task], then: Callable[[Any], Any] | None = None, ordered: bool = True
    ) -> Iterator[Any]:
        if not tasks:
            return
        groups = np.array_split(np.arange(len(tasks)), min(len(tasks), 4 * self.parallel_tasks))
        reads = [functools.partial(_box_all, [tasks[i] for i in group]) for group in groups]
        dataset = self.dataset(reads, ordered)
        # One item a block: the items already have the size that the memory budget calls for.
        dataset.context.target_max_block_size = 2**16
        limits = ray.data.ExecutionResources.for_limits(object_store_memory=self.queue_bytes)
        dataset.context.execution_options.resource_limits = limits
        whole_blocks: dict[str, Any] = {"batch_size": None}
        if then is not None:
            with warnings.catch_warnings(action="ignore"):
                dataset = dataset.map_batches(
                    _decode,  # type: ignore[arg-type]
                    fn_kwargs={"then": user_code.dumps(then, ray.cloudpickle)},
                    **whole_blocks | self._task_options("map_batches_kwargs"),
                    batch_format="pyarrow",
                )
        options = whole_blocks | dict(self.ray_options.get("iter_batches_kwargs", {}))
        try:
            for table in dataset.iter_batches(**options, batch_format="pyarrow"):
                for item in _unboxed(table):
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
            return _boxed(skeleton.finish(cols.concat_all(list(_unboxed(group))), start, stop))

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
                yield _boxed(cols.take_all(steps, rows), bucket=int(bucket[rows[0]]))


def _fetch(ref: ray.ObjectRef[Any], options: ReadOptions) -> Iterator[Block]:
    return _unboxed(ray.get(ref))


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
            layout = tables.layout(_table(ref).schema, name, options)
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
        yield from tables.read_table(table.slice(start, rows), label, row + start, options)
