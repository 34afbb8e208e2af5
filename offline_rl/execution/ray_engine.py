"""The engine that runs tasks as a ray.data datasource. It uses only Ray's public API."""

import contextlib
import dataclasses
import functools
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from offline_rl.core import heap, user_code
from offline_rl.core.errors import UserError, WorkerLostError
from offline_rl.execution import ray_runtime
from offline_rl.execution.engines import Engine, Task, Transform
from offline_rl.execution.ray_transport import pack_item, unpack_items

# `ray_remote_args` is the only way to bound a read task's retries. Only our calls are filtered.
warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated", module=__name__)

_TASK_RETRIES = 3
# Enough that workers finish together, and few enough that small files share a task's cost.
_TASKS_PER_WORKER = 16
# Blocks are sized so that this many fit the queue.
_BLOCKS_HELD = 24
_LARGEST_BLOCK = 2**22
# Ray says this whenever the data is smaller than the pool, which is no fault.
warnings.filterwarnings("ignore", "The maximum number of concurrent tasks")


class TaskSource(ray.data.Datasource):
    """A datasource whose read tasks are functions that yield Arrow tables."""

    def __init__(self, tasks: Sequence[Callable[[], Iterator[pa.Table]]]) -> None:
        super().__init__()
        self._tasks = [user_code.dumps(task, ray.cloudpickle) for task in tasks]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *unused: Any, **also_unused: Any) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(_read_function(task), unknown) for task in self._tasks]


def _read_function(task: bytes) -> Callable[[], Iterator[pa.Table]]:
    def read() -> Iterator[pa.Table]:
        yield from pickle.loads(task)()

    return read


def _pack_all(tasks: Sequence[Task], transform: Transform | None) -> Iterator[pa.Table]:
    """Packs the tasks' items. A `UserError` is sent as an item, so Ray cannot wrap it."""
    try:
        for task in tasks:
            for item in task():
                yield pack_item(transform(item) if transform else item)
    except UserError as error:
        yield pack_item(error)
    heap.release_freed_memory()


def _transform_items(table: pa.Table, transform: bytes) -> Iterator[pa.Table]:
    function = _load_transform(transform)
    for item in unpack_items(table):
        try:
            yield pack_item(item if isinstance(item, UserError) else function(item))
        except UserError as error:
            yield pack_item(error)


# A worker unpickles a transform once, not for each block.
_load_transform = functools.lru_cache(maxsize=2)(pickle.loads)


@dataclasses.dataclass(frozen=True)
class RayEngine(Engine):
    """Runs tasks on the Ray that the user started, or else on a private one."""

    # Set when learners reserve CPUs for the whole run. Tasks then reserve none, or might never run.
    beside_learners: bool = False
    # With `reads_here`, the id of the node that has the files. None means this process's node.
    node: str | None = None

    in_process = False

    @property
    def workers(self) -> int:
        ray_runtime.init_ray()
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    @property
    def transforms_elsewhere(self) -> bool:
        ray_runtime.init_ray()
        return ray_runtime.has_other_nodes() or "map_batches_kwargs" in self.ray_options

    def start(self) -> None:
        # Ray's processes die with the thread that started them.
        ray_runtime.init_ray()

    def dataset(self, tasks: Sequence[Any], **defaults: Any) -> ray.data.Dataset:
        """A read of `tasks`, which has its own copy of the user's `DataContext`."""
        ray_runtime.init_ray()
        remote_arguments: dict[str, Any] = {"max_retries": _TASK_RETRIES}
        if self.reads_here:
            remote_arguments["scheduling_strategy"] = ray_runtime.on_node(self.node)
        options = {"ray_remote_args": remote_arguments, **defaults}
        options |= self.ray_options.get("read_kwargs", {})
        return ray.data.read_datasource(
            TaskSource(tasks), override_num_blocks=len(tasks), **options
        )

    def run(
        self, tasks: Sequence[Task], transform: Transform | None = None, ordered: bool = True
    ) -> Generator[Any, None, None]:
        if not tasks:
            return
        options: dict[str, Any] = {"batch_size": None, "prefetch_batches": 0}
        options |= self.ray_options.get("iter_batches_kwargs", {})
        ray_runtime.init_ray()
        with ray_runtime.quiet("ray.data"), _reporting_lost_workers():
            dataset = self._pipeline(tasks, transform, ordered)
            for table in dataset.iter_batches(**options, batch_format="pyarrow"):
                for item in unpack_items(table):
                    if isinstance(item, UserError):
                        raise item
                    yield item

    def _pipeline(
        self, tasks: Sequence[Task], transform: Transform | None, ordered: bool
    ) -> ray.data.Dataset:
        """The ray.data pipeline that runs the tasks and transforms their items.

        A read task also transforms, unless that would leave CPUs idle or the user gave
        `map_batches_kwargs`. The transform is then a `map_batches` step of its own.
        """
        workers = self.workers
        on_gpus = self.wants_gpu and ray.available_resources().get("GPU", 0) >= 1
        is_asked = on_gpus or "map_batches_kwargs" in self.ray_options
        transforms_separately = transform is not None and (
            len(tasks) < workers or self.reads_here or is_asked
        )
        groups = np.array_split(np.arange(len(tasks)), min(len(tasks), _TASKS_PER_WORKER * workers))
        fused_transform = None if transforms_separately else transform
        reads = [
            functools.partial(_pack_all, [tasks[i] for i in group], fused_transform)
            for group in groups
        ]
        # Tasks that reserve no CPU are limited by their number instead.
        unreserved = {"num_cpus": 0, "compute": ray.data.TaskPoolStrategy(size=workers)}
        reserved = unreserved if self.beside_learners else {"num_cpus": 1}
        if transforms_separately:
            # A reader waits for its consumer, and must not hold a CPU meanwhile. Asking for a
            # different `memory` than the transform keeps Ray from fusing the two.
            cpus = ray_runtime.cpus_of_this_node() if self.reads_here else workers
            pool = ray.data.TaskPoolStrategy(size=min(len(reads), cpus))
            dataset = self.dataset(reads, num_cpus=0, compute=pool, memory=1)
        else:
            dataset = self.dataset(reads, **(unreserved if self.reads_here else reserved))
        self._configure(dataset.context, ordered)
        if not transforms_separately:
            return dataset
        options: dict[str, Any] = {"batch_size": None, "max_retries": _TASK_RETRIES, **reserved}
        if on_gpus:
            # Without `max_calls=0`, Ray ends the worker, and so unloads the model, after each GPU
            # task. It also needs a batch size, which is 1 since each row is a whole block of ours.
            options |= {"num_gpus": 1, "max_calls": 0, "batch_size": 1}
        options |= self.ray_options.get("map_batches_kwargs", {})
        return dataset.map_batches(
            _transform_items,  # type: ignore[arg-type]
            fn_kwargs={"transform": user_code.dumps(transform, ray.cloudpickle)},
            batch_format="pyarrow",
            **options,
        )

    def _configure(self, context: ray.data.DataContext, ordered: bool) -> None:
        context.enable_progress_bars = context.print_on_execution_start = False
        # A dropped task would leave whole files out, and nobody would know.
        context.max_errored_blocks = 0
        # No timeout: a stream makes no progress while the learner trains on a full pool.
        context.execution_no_progress_timeout_s = -1
        context.target_max_block_size = min(
            _LARGEST_BLOCK, max(1, self.queue_bytes // _BLOCKS_HELD)
        )
        context.execution_options.preserve_order = ordered
        limits = ray.data.ExecutionResources.for_limits(object_store_memory=self.queue_bytes)
        context.execution_options.resource_limits = limits


@contextlib.contextmanager
def _reporting_lost_workers() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise WorkerLostError(
            f"A data worker died again and again ({type(error).__name__})"
        ) from error


@dataclasses.dataclass(frozen=True)
class StoredBlock:
    """One block of a ray.data dataset, in Ray's object store."""

    ref: Any
    rows: int
    nbytes: int

    def table(self) -> pa.Table:
        return ray.get(self.ref)


def materialize(dataset: ray.data.Dataset) -> list[StoredBlock]:
    """Runs the dataset, and gives its blocks that have rows, in order."""
    options = dataset.context.execution_options
    was_ordered = options.preserve_order
    options.preserve_order = True
    try:
        refs = dataset.materialize().to_arrow_refs()
    finally:
        options.preserve_order = was_ordered
    measure = ray.remote(_rows_and_bytes)
    sizes = ray.get([measure.remote(ref) for ref in refs])
    blocks = [StoredBlock(ref, *size) for ref, size in zip(refs, sizes, strict=True)]
    return [block for block in blocks if block.rows]


def _rows_and_bytes(table: pa.Table) -> tuple[int, int]:
    return table.num_rows, table.nbytes
