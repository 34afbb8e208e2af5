"""The engine that runs tasks as a ray.data datasource, and transforms in `map_batches`."""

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

from offline_rl.core import heap, user_code
from offline_rl.core.errors import UserError, WorkerLostError
from offline_rl.execution import ray_pacing, ray_runtime
from offline_rl.execution.engines import Engine, Task, Transform
from offline_rl.execution.ray_transport import pack_item, unpack_items

_TASK_RETRIES = 3
_BLOCKS_HELD = 24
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
        return [ray.data.ReadTask(_loading(task), unknown) for task in self._tasks]


def _loading(task: bytes) -> Callable[[], Iterator[pa.Table]]:
    def read() -> Iterator[pa.Table]:
        yield from pickle.loads(task)()

    return read


def _pack_all(tasks: Sequence[Task]) -> Iterator[pa.Table]:
    """A user's error travels as an item, so that it arrives as one message."""
    try:
        for task in tasks:
            yield from map(pack_item, task())
    except UserError as error:
        yield pack_item(error)
    heap.release_freed_memory()


def _transform_items(table: pa.Table, transform: bytes) -> Iterator[pa.Table]:
    function = _loaded(transform)
    for item in unpack_items(table):
        try:
            yield pack_item(item if isinstance(item, UserError) else function(item))
        except UserError as error:
            yield pack_item(error)


_loaded = functools.lru_cache(maxsize=2)(pickle.loads)


@dataclasses.dataclass(frozen=True)
class RayEngine(Engine):
    """Runs tasks on the Ray that the user started, or else on a private one."""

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
        self, tasks: Sequence[Task], transform: Transform | None = None, readers: int | None = None
    ) -> Generator[Any, None, None]:
        if not tasks:
            return
        groups = np.array_split(np.arange(len(tasks)), min(len(tasks), 4 * self.parallel_tasks))
        reads = [functools.partial(_pack_all, [tasks[i] for i in group]) for group in groups]
        dataset = self.dataset(reads, readers)
        # A task decodes one item, whose size follows the memory budget. Others travel together.
        dataset.context.target_max_block_size = (
            2**16 if transform else self.queue_bytes // _BLOCKS_HELD
        )
        limits = ray.data.ExecutionResources.for_limits(object_store_memory=self.queue_bytes)
        dataset.context.execution_options.resource_limits = limits
        ray_pacing.pace(dataset.context, 2 * self.workers, readers)
        if transform is not None:
            with warnings.catch_warnings(action="ignore"):
                dataset = dataset.map_batches(
                    _transform_items,  # type: ignore[arg-type]
                    fn_kwargs={"transform": user_code.dumps(transform, ray.cloudpickle)},
                    **self._decode_options(),
                    batch_format="pyarrow",
                )
        options: dict[str, Any] = {"batch_size": None, "prefetch_batches": 0}
        options |= self.ray_options.get("iter_batches_kwargs", {})
        try:
            for table in dataset.iter_batches(**options, batch_format="pyarrow"):
                for item in unpack_items(table):
                    if isinstance(item, UserError):
                        raise item
                    yield item
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise WorkerLostError(
                f"A data worker died again and again ({type(error).__name__})"
            ) from error

    def group_by_key(
        self, tasks: Sequence[Task], combine: Callable[[int, list[Any]], Any]
    ) -> list[Task]:
        """Ray spills to disk what does not fit in memory."""

        def combine_group(group: pa.Table) -> pa.Table:
            key = group["key"][0].as_py()
            return pack_item(combine(key, list(unpack_items(group))))

        keyed = self.dataset([functools.partial(_pack_with_keys, task) for task in tasks])
        grouped = keyed.groupby("key").map_groups(combine_group, batch_format="pyarrow")
        grouped.context.target_max_block_size = 2**26
        return [functools.partial(_stored_items, block) for block in materialize(grouped)]


@dataclasses.dataclass(frozen=True)
class StoredBlock:
    """One block of a ray.data dataset, in Ray's object store."""

    ref: Any
    rows: int
    nbytes: int

    def table(self) -> pa.Table:
        return BlockAccessor.for_block(ray.get(self.ref)).to_arrow()


def materialize(dataset: ray.data.Dataset) -> list[StoredBlock]:
    """Runs the dataset, and gives its blocks that have rows, in order."""
    dataset = dataset.copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    blocks = []
    for bundle in dataset.materialize().iter_internal_ref_bundles():
        for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            if metadata.num_rows:
                blocks.append(StoredBlock(ref, metadata.num_rows, metadata.size_bytes or 0))
    return blocks


def _pack_with_keys(task: Task) -> Iterator[pa.Table]:
    for key, item in task():
        yield pack_item(item, key=key)


def _stored_items(block: StoredBlock) -> Iterator[Any]:
    return unpack_items(block.table())


def _quiet_context() -> ray.data.DataContext:
    if ray_runtime.is_private():
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    return context
