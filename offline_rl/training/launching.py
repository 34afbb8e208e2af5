"""Starts a run's learners: in this process, or on Ray with restarts."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

from offline_rl.core.errors import TrainingError, UserError, WorkerLostError, import_ray, warn
from offline_rl.core.memory import budget_bytes
from offline_rl.distributed.group import LearnerGroup
from offline_rl.distributed.scaling import Scaling
from offline_rl.loader.memory_plan import Room
from offline_rl.training import devices
from offline_rl.training.loop import learn
from offline_rl.training.monitor import RunMonitor
from offline_rl.training.settings import Settings
from offline_rl.training.setup import RunSetup
from offline_rl.training.task import LearnerData

if TYPE_CHECKING:
    from offline_rl.distributed.resources import ResourceRequest

_FIRST_WAIT_SECONDS, _REPLACEMENT_SECONDS = 10, 120


def resources_for(settings: Settings) -> "ResourceRequest | None":
    """What to ask of Ray, or None for one learner in this process."""
    if settings.num_learners == 1 and settings.scaling is None:
        return None
    devices.refuse_index(settings.device)
    import_ray()
    from offline_rl.distributed.resources import ResourceRequest

    use_gpus = None if settings.device == "auto" else settings.device != "cpu"
    return ResourceRequest.of(settings.num_learners, settings.scaling or Scaling(), use_gpus)


def room_for(
    settings: Settings, group: LearnerGroup | None, resources: "ResourceRequest | None"
) -> Room:
    """The memory that the data may take, on the smallest node that a learner may be on."""
    budget = budget_bytes(settings.memory_budget)
    if group:
        return Room(budget, group.world, shared_bytes=math.inf)
    if resources is None:
        return Room(budget)
    if settings.memory_budget is None:
        budget = int(min(budget, resources.smallest("memory", "object_store_memory") / 2))
    return Room(budget, resources.learners, resources.smallest("object_store_memory"))


def run_here(setup: RunSetup, monitor: RunMonitor) -> None:
    """One learner, in this process. Its data workers may still be Ray's, and may die."""
    device = devices.local_device(setup.task.settings.device)
    restarts = Scaling().max_restarts
    for attempt in range(restarts + 1):
        task = dataclasses.replace(setup.task, start=monitor.state)
        try:
            with devices.using(device):
                learn(task, setup.arrays, LearnerGroup(device), monitor)
            return
        except WorkerLostError as error:
            if not _prepare_restart(monitor, error, attempt, restarts):
                return


def run_on_ray(setup: RunSetup, monitor: RunMonitor, resources: "ResourceRequest") -> None:
    """The learners as Ray Train workers. After a death, all start again from the checkpoint."""
    from offline_rl.distributed import ray_train

    shared_arrays = ray_train.share(setup.arrays)
    # The object store has a copy now.
    setup.arrays = None
    task = dataclasses.replace(setup.task, data=_reached_from_any_node(setup.task.data))
    restarts = resources.scaling.max_restarts
    for attempt in range(restarts + 1):
        if shortage := resources.wait(_REPLACEMENT_SECONDS if attempt else _FIRST_WAIT_SECONDS):
            raise TrainingError(shortage) if attempt else UserError(shortage)
        work = functools.partial(learn, dataclasses.replace(task, start=monitor.state))
        try:
            ray_train.launch(work, shared_arrays, resources, monitor)
            return
        except WorkerLostError as error:
            if not _prepare_restart(monitor, error, attempt, restarts):
                return


def _prepare_restart(
    monitor: RunMonitor, error: WorkerLostError, attempt: int, restarts: int
) -> bool:
    """Whether to start again. Raises once the restarts are used up."""
    if monitor.signal:
        return False
    step = monitor.state.step
    if attempt == restarts:
        raise TrainingError(
            f"{error}. Gave up after {restarts} restarts. --resume goes on from step {step}."
        ) from error
    warn(f"{error}. Starting again from step {step} (restart {attempt + 1} of {restarts}).")
    monitor.rewind()
    return True


def _reached_from_any_node(data: LearnerData) -> LearnerData:
    """Learners may be on nodes that lack the driver's cache and its downloads."""
    from offline_rl.execution import ray_runtime
    from offline_rl.execution.ray_engine import RayEngine

    source = data.source
    if source is not None and data.memory.mode == "streamed":
        engine = source.engine
        if not engine.in_process or (engine.reads_here and ray_runtime.has_other_nodes()):
            engine = RayEngine(
                ray_options=engine.ray_options,
                reads_here=engine.reads_here,
                beside_learners=True,
                node=ray_runtime.this_node(),
            )
        source = dataclasses.replace(source, engine=engine)
    return data._replace(source=source, fetch=ray_runtime.file_fetcher())
